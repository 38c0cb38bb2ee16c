// Package quota turns a gateway's spec into the limits and settings of its clusters and contracts.
//
// They are looked up when they are needed and never copied into a cluster's spec, since any change there wakes the cluster.
package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
)

// Limits is an api.GatewayQuota with its defaults filled in. No limit is math.MaxInt64.
type Limits struct {
	Accounts, ClustersPerAccount, StoredBytesPerAccount, VolumeBytesPerAccount, ClaimsPerCluster, Contracts, ContractsPerRequester int64
	LoadBalancerPortsPerAccount                                                                                                    int64
}

// LimitsOf returns the limits that apply.
func LimitsOf(q api.GatewayQuota) Limits {
	return Limits{
		Accounts: q.Accounts.Or(1024), ClustersPerAccount: q.ClustersPerAccount.Or(5), StoredBytesPerAccount: q.StoredBytesPerAccount.Or(1 << 30),
		VolumeBytesPerAccount: q.VolumeBytesPerAccount.Or(50 << 30), LoadBalancerPortsPerAccount: q.LoadBalancerPortsPerAccount.Or(0),
		ClaimsPerCluster: q.ClaimsPerCluster.Or(api.MaxClaims), Contracts: q.Contracts.Or(1024), ContractsPerRequester: q.ContractsPerRequester.Or(64),
	}
}

// ForStatus returns a limit as a status shows it, with -1 for no limit.
func ForStatus(limit int64) int64 {
	if limit == math.MaxInt64 {
		return -1
	}
	return limit
}

// Settings are what a gateway's spec means for one account.
type Settings struct {
	// Gateway is empty for a cluster that has none.
	Gateway types.UID
	Limits  Limits
	Options Options
	// Nodes has the requester that rents for the account.
	Nodes api.NodeSettings
	// NeedsGrant is true if that requester exists only once the account has signed in.
	NeedsGrant bool
	// GatewayMissing is true if the cluster names a gateway that does not exist.
	GatewayMissing bool
	// Blocked says why nothing new may be rented, or is nil.
	Blocked error
}

// ForAccount returns an account's settings. The empty account is the operator.
func ForAccount(g *api.Gateway, account string) Settings {
	s := Settings{Gateway: g.UID, Limits: LimitsOf(g.Spec.Quota)}
	var errOptions, errProvider error
	s.Options, errOptions = ParseOptions(g.Spec.Options)
	s.Nodes, errProvider = ParseProvider(g.Spec.ClusterProvider)
	switch own := g.Spec.Identity != nil; {
	case g.Spec.Profile == api.ProfileRequester:
		s.Nodes.Requester = api.RequesterRef{Namespace: g.Namespace, Name: cmp.Or(g.Spec.RequesterRef, new(api.ObjectRef)).Name}
	case own && (account == "" || account == g.Status.DID || g.Spec.Profile == api.NetworkProfile):
		// A local market's PDS gives no grants.
		s.Nodes.Requester = OwnRequester(g)
	case account != "":
		s.Nodes.Requester, s.NeedsGrant = AccountRequester(g, account), true
	}
	switch {
	case g.DeletionTimestamp != nil:
		s.Blocked = errors.New("the gateway is being deleted")
	case g.Spec.Suspend || g.Spec.Stopped:
		s.Blocked = errors.New("the gateway is suspended")
	case errOptions != nil || errProvider != nil || g.Status.Phase == api.GatewayFailed:
		s.Blocked = errors.New("the gateway has failed: its operator must correct it")
	}
	return s
}

// OwnRequester names the requester of a gateway's own account.
func OwnRequester(g *api.Gateway) api.RequesterRef {
	return api.RequesterRef{Namespace: g.Namespace, Name: g.Name}
}

// AccountRequester names the requester that rents with an account's grant.
func AccountRequester(g *api.Gateway, account string) api.RequesterRef {
	return api.RequesterRef{Namespace: api.Namespace(account), Name: fmt.Sprintf("gateway-%.8s", g.UID)}
}

// ForCluster returns a cluster's settings. Its own node settings override its gateway's. objects may be a cache.
func ForCluster(ctx context.Context, objects client.Reader, cluster *api.Cluster) (Settings, error) {
	s := Settings{Limits: Limits{StoredBytesPerAccount: math.MaxInt64, VolumeBytesPerAccount: math.MaxInt64, ClaimsPerCluster: api.MaxClaims}}
	if ref := cluster.Spec.Gateway; ref.Name != "" {
		g := new(api.Gateway)
		switch err := objects.Get(ctx, client.ObjectKey(ref), g); {
		case client.IgnoreNotFound(err) != nil:
			return s, fmt.Errorf("read the cluster's gateway: %w", err)
		case err != nil:
			// The cluster's status has the last quota that was in force. Before there was one, the default applies.
			s.Limits, s.GatewayMissing = LimitsOf(api.GatewayQuota{StoredBytesPerAccount: api.Cap(cluster.Status.AccountQuota)}), true
			// Its quota for volumes is unknown, so they stay as they are.
			s.Limits.VolumeBytesPerAccount = 0
			s.Blocked = fmt.Errorf("its gateway %s/%s does not exist", ref.Namespace, ref.Name)
		default:
			s = ForAccount(g, cluster.Spec.Account)
		}
	}
	own, given := cluster.Spec.Nodes, s.Nodes
	s.NeedsGrant = s.NeedsGrant && own.Requester.Name == ""
	s.Nodes = api.NodeSettings{
		Local: own.Local, Min: own.Min, Max: cmp.Or(own.Max, given.Max), PodsPerNode: cmp.Or(own.PodsPerNode, given.PodsPerNode),
		Hold: cmp.Or(own.Hold, given.Hold), Requester: cmp.Or(own.Requester, given.Requester),
	}
	return s, nil
}

// Owns reports whether a cluster is a gateway's. In the profile requester, so is any cluster of its DID that names no gateway.
func Owns(g *api.Gateway, c *api.Cluster) bool {
	if c.Spec.Gateway.Name != "" {
		return types.NamespacedName(c.Spec.Gateway) == client.ObjectKeyFromObject(g)
	}
	return g.Spec.Profile == api.ProfileRequester && g.Status.DID != "" && c.Spec.Account == g.Status.DID
}

// ClustersOf lists the clusters that a gateway owns. Those from a cache are shared, and must not be changed.
func ClustersOf(ctx context.Context, from client.Reader, g *api.Gateway) ([]api.Cluster, error) {
	var all api.ClusterList
	if err := from.List(ctx, &all, client.UnsafeDisableDeepCopy); err != nil {
		return nil, fmt.Errorf("list the clusters: %w", err)
	}
	return slices.DeleteFunc(all.Items, func(c api.Cluster) bool { return !Owns(g, &c) }), nil
}

// ErrExceeded marks a refusal by a quota.
var ErrExceeded = errors.New("a quota is used up")

// OpenContracts counts a gateway's contracts that have not finished, by requester.
func OpenContracts(ctx context.Context, objects client.Reader, gateway types.UID) (each map[api.RequesterRef]int64, all int64, err error) {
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

// Admit labels a new contract as the gateway's, or returns ErrExceeded. It counts the existing contracts, so callers must
// hold one lock from this call until they have created the contract.
func (s Settings) Admit(ctx context.Context, objects client.Reader, c *api.ComputeContract) error {
	if s.Gateway == "" {
		return nil
	}
	switch each, all, err := OpenContracts(ctx, objects, s.Gateway); {
	case err != nil:
		return err
	case each[api.RequesterRef{Namespace: c.Namespace, Name: c.Spec.Requester}] >= s.Limits.ContractsPerRequester:
		return fmt.Errorf("%w: one account may rent at most %d VMs here, so release one", ErrExceeded, s.Limits.ContractsPerRequester)
	case all >= s.Limits.Contracts:
		return fmt.Errorf("%w: this gateway rents at most %d VMs, so try again later", ErrExceeded, s.Limits.Contracts)
	}
	metav1.SetMetaDataLabel(&c.ObjectMeta, api.GatewayLabel, string(s.Gateway))
	return nil
}
