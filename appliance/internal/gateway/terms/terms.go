// Package terms says what a gateway's spec means for its clusters and contracts.
//
// Terms are looked up when they are needed and never copied into a cluster's spec, since any change there wakes the cluster.
package terms

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
)

// Quota is an api.GatewayQuota with its defaults filled in. A lifted bound is math.MaxInt64.
type Quota struct {
	Accounts, ClustersPerAccount, StoredBytesPerAccount, ClaimsPerCluster, Contracts, ContractsPerRequester int64
}

// QuotaOf returns the bounds that are in force.
func QuotaOf(q api.GatewayQuota) Quota {
	return Quota{
		Accounts: q.Accounts.Or(1024), ClustersPerAccount: q.ClustersPerAccount.Or(5), StoredBytesPerAccount: q.StoredBytesPerAccount.Or(1 << 30),
		ClaimsPerCluster: q.ClaimsPerCluster.Or(api.MaxClaims), Contracts: q.Contracts.Or(1024), ContractsPerRequester: q.ContractsPerRequester.Or(64),
	}
}

// Shown returns a bound as a status gives it, with -1 for one that is lifted.
func Shown(bound int64) int64 {
	if bound == math.MaxInt64 {
		return -1
	}
	return bound
}

// Terms are what one account has at one gateway.
type Terms struct {
	// Gateway is empty for a cluster that has none.
	Gateway types.UID
	Quota   Quota
	Options Options
	// Nodes has the requester that rents for the account.
	Nodes api.NodeSettings
	// Grant is true if that requester exists only once the account has signed in.
	Grant bool
	// GatewayMissing is true if the cluster names a gateway that does not exist.
	GatewayMissing bool
	// Halted says why nothing new may be rented, or is nil.
	Halted error
}

// For returns an account's terms. The empty account is the operator.
func For(g *api.Gateway, account string) Terms {
	t := Terms{Gateway: g.UID, Quota: QuotaOf(g.Spec.Quota)}
	var errOptions, errProvider error
	t.Options, errOptions = ParseOptions(g.Spec.Options)
	t.Nodes, errProvider = ParseProvider(g.Spec.ClusterProvider)
	switch own := g.Spec.Identity != nil; {
	case g.Spec.Profile == api.ProfileRequester:
		t.Nodes.Requester = api.RequesterRef{Namespace: g.Namespace, Name: cmp.Or(g.Spec.RequesterRef, new(api.ObjectRef)).Name}
	case own && (account == "" || account == g.Status.DID || g.Spec.Profile == api.NetworkProfile):
		// A local market's PDS gives no grants.
		t.Nodes.Requester = OwnRequester(g)
	case account != "":
		t.Nodes.Requester, t.Grant = AccountRequester(g, account), true
	}
	switch {
	case g.DeletionTimestamp != nil:
		t.Halted = errors.New("the gateway is being deleted")
	case g.Spec.Suspend || g.Spec.Stopped:
		t.Halted = errors.New("the gateway is suspended")
	case errOptions != nil || errProvider != nil || g.Status.Phase == api.GatewayFailed:
		t.Halted = errors.New("the gateway has failed: its operator must correct it")
	}
	return t
}

// OwnRequester names the requester of a gateway's own account.
func OwnRequester(g *api.Gateway) api.RequesterRef {
	return api.RequesterRef{Namespace: g.Namespace, Name: g.Name}
}

// AccountRequester names the requester that rents with an account's grant.
func AccountRequester(g *api.Gateway, account string) api.RequesterRef {
	return api.RequesterRef{Namespace: api.Namespace(account), Name: fmt.Sprintf("gateway-%.8s", g.UID)}
}

// Of returns a cluster's terms, with its own node settings over its gateway's. objects may be a cache.
func Of(ctx context.Context, objects client.Reader, cluster *api.Cluster) (Terms, error) {
	t := Terms{Quota: Quota{StoredBytesPerAccount: math.MaxInt64, ClaimsPerCluster: api.MaxClaims}}
	if ref := cluster.Spec.Gateway; ref.Name != "" {
		g := new(api.Gateway)
		switch err := objects.Get(ctx, client.ObjectKey(ref), g); {
		case client.IgnoreNotFound(err) != nil:
			return t, fmt.Errorf("read the cluster's gateway: %w", err)
		case err != nil:
			// The cluster's status has the last quota that was in force. Before there was one, the default applies.
			t.Quota, t.GatewayMissing = QuotaOf(api.GatewayQuota{StoredBytesPerAccount: api.Cap(cluster.Status.AccountQuota)}), true
			t.Halted = fmt.Errorf("its gateway %s/%s does not exist", ref.Namespace, ref.Name)
		default:
			t = For(g, cluster.Spec.Account)
		}
	}
	own, given := cluster.Spec.Nodes, t.Nodes
	t.Grant = t.Grant && own.Requester.Name == ""
	t.Nodes = api.NodeSettings{
		Min: own.Min, Max: cmp.Or(own.Max, given.Max), PodsPerNode: cmp.Or(own.PodsPerNode, given.PodsPerNode),
		Hold: cmp.Or(own.Hold, given.Hold), Requester: cmp.Or(own.Requester, given.Requester),
	}
	return t, nil
}

// ErrQuota marks a refusal by a quota.
var ErrQuota = errors.New("a quota is used up")

// Open counts a gateway's contracts that have not finished, by requester.
func Open(ctx context.Context, objects client.Reader, gateway types.UID) (each map[api.RequesterRef]int64, all int64, err error) {
	var list api.ComputeContractList
	if err := objects.List(ctx, &list, client.MatchingLabels{api.GatewayLabel: string(gateway)}); err != nil {
		return nil, 0, fmt.Errorf("list the gateway's contracts: %w", err)
	}
	each = map[api.RequesterRef]int64{}
	for _, c := range list.Items {
		if !c.Status.Phase.Finished() {
			each[api.RequesterRef{Namespace: c.Namespace, Name: c.Spec.Requester}]++
			all++
		}
	}
	return each, all, nil
}

// Admit marks a contract that is yet to be made as the gateway's, or returns ErrQuota. Calls must not overlap with
// each other, nor with the making of such a contract.
func (t Terms) Admit(ctx context.Context, objects client.Reader, c *api.ComputeContract) error {
	if t.Gateway == "" {
		return nil
	}
	switch each, all, err := Open(ctx, objects, t.Gateway); {
	case err != nil:
		return err
	case each[api.RequesterRef{Namespace: c.Namespace, Name: c.Spec.Requester}] >= t.Quota.ContractsPerRequester:
		return fmt.Errorf("%w: one account holds at most %d VMs here, so release one", ErrQuota, t.Quota.ContractsPerRequester)
	case all >= t.Quota.Contracts:
		return fmt.Errorf("%w: this gateway holds at most %d VMs, so try again later", ErrQuota, t.Quota.Contracts)
	}
	metav1.SetMetaDataLabel(&c.ObjectMeta, api.GatewayLabel, string(t.Gateway))
	return nil
}
