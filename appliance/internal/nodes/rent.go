//go:build linux

package nodes

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/kube"
)

// bidTimeout is short, so that a size which no bidder has room for soon gives way to a smaller one.
const bidTimeout = 5 * time.Minute

var errNoRequester = errors.New("there is no requester to rent nodes")

// isLocal goes by the namespace that a local market gives each of its apps.
func isLocal(requester api.RequesterRef) bool { return strings.Contains(requester.Namespace, "--") }

// bootTimeout allows for emulation on a local market.
func (p *pass) bootTimeout(requester api.RequesterRef) time.Duration {
	if isLocal(requester) {
		return cmp.Or(time.Duration(p.cfg.BootTimeout), 10*time.Minute)
	}
	return cmp.Or(time.Duration(p.cfg.BootTimeout), 2*time.Minute)
}

// requester returns the one that the cluster names. For the operator's cluster it is otherwise a local market's, or else the configured one.
func (p *pass) requester(ctx context.Context) (*api.MarketRequester, error) {
	named := p.terms.Nodes.Requester
	if p.terms.Blocked != nil {
		return nil, fmt.Errorf("%w: %w", errNoRequester, p.terms.Blocked)
	}
	if named.Name == "" && !p.cluster.MadeByOperator() {
		return nil, fmt.Errorf("%w for this account: its cluster names none in spec.nodes.requester", errNoRequester)
	}
	var list api.MarketRequesterList
	if err := p.Objects.List(ctx, &list, client.InNamespace(named.Namespace)); err != nil {
		return nil, fmt.Errorf("list the requesters: %w", err)
	}
	rank := func(r api.MarketRequester) int {
		switch ref := (api.RequesterRef{Namespace: r.Namespace, Name: r.Name}); {
		case r.Name == "" || r.DeletionTimestamp != nil || (named.Name != "" || r.Labels[api.GatewayLabel] != "") && ref != named:
			return 0
		case r.Spec.Suspend || r.Spec.Stopped:
			return 1
		case ref == named || isLocal(ref):
			return 3
		case r.Namespace == api.OperatorNamespace:
			return 2
		}
		return 0
	}
	// The empty one ranks lowest, and stands in when there is none.
	switch best := slices.MaxFunc(append(list.Items, api.MarketRequester{}), func(a, b api.MarketRequester) int { return rank(a) - rank(b) }); {
	case rank(best) == 1:
		return nil, fmt.Errorf("%w: %s/%s is suspended or stopped", errNoRequester, best.Namespace, best.Name)
	case rank(best) > 1:
		return &best, nil
	case p.terms.NeedsGrant:
		return nil, fmt.Errorf("%w: they are rented with the owner's grant, so sign in to the gateway once, in a browser or with `berth login`", errNoRequester)
	case named.Name != "":
		return nil, fmt.Errorf("%w: %s/%s, which the cluster or its gateway names, does not exist", errNoRequester, named.Namespace, named.Name)
	}
	return nil, fmt.Errorf("%w: run `berth market up`, configure market.requester, or add a machine with `berth node token %s`", errNoRequester, p.key.Name)
}

// contractOf returns nil if the claim has none.
func (p *pass) contractOf(ctx context.Context, claim *api.NodeClaim) (*api.ComputeContract, error) {
	return p.contract(ctx, claim.Status.Infra.Requester.Namespace, claim.Status.Infra.Contract)
}

func (m *Manager) contract(ctx context.Context, namespace, name string) (*api.ComputeContract, error) {
	if namespace == "" {
		return nil, nil
	}
	contract := new(api.ComputeContract)
	if err := m.Objects.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, contract); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return contract, nil
}

// denied returns the bidders that a claim leaves out now.
func (p *pass) denied(claim *api.NodeClaim) []string {
	dids := slices.Clone(claim.Spec.DenyBidderDIDs)
	for _, other := range p.claims {
		if did := claimstate.Blamed(other); did != "" && other.DeletionTimestamp == nil {
			dids = append(dids, did)
		}
		if at := other.Status.ReplacedAt; at != nil && p.now.Sub(at.Time) < time.Duration(p.cfg.BidderPause) && other.Status.Contract.Winner != "" {
			dids = append(dids, other.Status.Contract.Winner)
		}
	}
	slices.Sort(dids)
	return slices.Compact(dids)
}

func (p *pass) newContract(infra api.Infra, node string) *api.ComputeContract {
	return &api.ComputeContract{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: infra.Requester.Namespace, Name: infra.Contract,
			Labels: map[string]string{api.GroupLabel: infra.Group, api.EntryLabel: infra.Entry}, Annotations: map[string]string{clusterAnnotation: p.key.String()},
		},
		Spec: api.ComputeContractSpec{Requester: infra.Requester.Name, VMName: node, OwnerDID: p.cluster.Spec.Account},
	}
}

// request makes a Pending claim's contract, once all that its guest will need is there.
func (p *pass) request(ctx context.Context, claim *api.NodeClaim) error {
	if claim.Spec.AdoptJoinedNode {
		return p.requestAdoption(ctx, claim)
	}
	status := &claim.Status
	requester, err := p.requester(ctx)
	switch {
	case errors.Is(err, errNoRequester):
		status.Message, p.waiting = err.Error(), err
	case err != nil:
		return err
	case p.tenant != nil && p.tenant.full():
		// The guest could not make its Node, and its bidder would be blamed.
		p.wait(claim, fmt.Errorf("%w: the cluster has no room to store a Node, so delete some objects", quota.ErrExceeded))
	case p.link.Phase != api.LinkListening:
		status.Message = "waiting for the cluster's link: " + p.link.Message
	case requester.Status.Phase != api.AppReady:
		status.Message = "waiting for the requester: " + requester.Status.Message
	case requester.Status.Endpoint == "":
		status.Message = fmt.Sprintf("waiting for the requester %s to have an endpoint, where the guest fetches its agent and its bundle: give it one", requester.Name)
	default:
		return p.publish(ctx, claim, requester)
	}
	return nil
}

// wait leaves a claim Pending until a quota has room.
func (p *pass) wait(claim *api.NodeClaim, why error) {
	claim.Status.Message, p.busy = why.Error(), true
}

func (p *pass) publish(ctx context.Context, claim *api.NodeClaim, requester *api.MarketRequester) error {
	status, node := &claim.Status, p.known[claim.Name]
	agent, err := p.Downloads.AgentIn(p.terms.Options.DownloadsDir)
	if err != nil {
		p.fail(claim, "%v", err)
		return nil
	}
	agent.Base = cmp.Or(p.terms.Options.DownloadBase, agent.Base)
	infra := status.Infra
	infra.Requester = api.RequesterRef{Namespace: requester.Namespace, Name: requester.Name}
	contract, wanted, least := p.newContract(infra, claim.Name), claim.Spec.Size, sizeOf(p.cfg.Smallest)
	if p.terms.Gateway != "" {
		p.renting.Lock()
		defer p.renting.Unlock()
	}
	if err := p.terms.Admit(ctx, p.Objects, contract); errors.Is(err, quota.ErrExceeded) {
		p.wait(claim, err)
		return nil
	} else if err != nil {
		return err
	}

	// Where the contract will be is stored first, so that a restart finds it.
	expires := time.Now().Add(time.Duration(p.cfg.Lifetime)).Truncate(time.Second)
	status.Infra, status.ExpiresAt = infra, new(metav1.NewTime(expires))
	node.RequesterNamespace, node.Requester, node.Contract, node.ExpiresAt = requester.Namespace, requester.Name, status.Infra.Contract, &expires
	if err := errors.Join(p.putRecord(ctx, node), p.save(ctx, claim)); err != nil {
		return err
	}

	spec := &contract.Spec
	spec.CPUs = cmp.Or(wanted.CPUs, least.CPUs)
	spec.Memory, spec.Disk = fmt.Sprint(cmp.Or(wanted.MemoryMiB, least.MemoryMiB), "M"), fmt.Sprint(cmp.Or(wanted.DiskMiB, least.DiskMiB), "M")
	spec.UserData, spec.Secrets, spec.NodeJoin = p.cfg.UserData, true, &api.NodeJoin{ClusterRef: claim.Spec.ClusterRef, NodeAgent: agent}
	spec.ExpiresAt, spec.DenyBidderDIDs = status.ExpiresAt, p.denied(claim)
	spec.BidTimeoutSec, spec.VMReadyTimeoutSec = int64(bidTimeout.Seconds()), int64(p.bootTimeout(status.Infra.Requester).Seconds())
	spec.Policy, spec.PolicyArgs = p.policy(requester)
	err = p.Market.StoreBundle(ctx, client.ObjectKeyFromObject(contract), p.bundle(claim))
	if err == nil {
		err = p.Objects.Create(ctx, contract)
	}
	if client.IgnoreAlreadyExists(err) != nil {
		p.fail(claim, "prepare the request: %v", err)
	} else {
		claimstate.Requested(claim)
	}
	return nil
}

// policy is the gateway's, or else the appliance's, or else the requester's.
func (p *pass) policy(requester *api.MarketRequester) (string, map[string]string) {
	switch options := p.terms.Options; {
	case options.Policy != "":
		return options.Policy, options.PolicyArgs
	case p.cfg.Policy != "":
		return p.cfg.Policy, p.cfg.PolicyArgs
	}
	return cmp.Or(requester.Spec.Policy, "requester-tangled-vouch"), requester.Spec.PolicyArgs
}

func sizeOf(size config.NodeSize) api.NodeSize {
	return api.NodeSize{CPUs: int64(size.CPUs), MemoryMiB: int64(size.Memory) >> 20, DiskMiB: int64(size.Disk) >> 20}
}

// bundle tells the winning guest where its cluster is. It holds no credential.
func (p *pass) bundle(claim *api.NodeClaim) []api.SecretFile {
	env := fmt.Sprintf("NODE_NAME=%s\nADVERTISE_ADDRESS=%s\nAPISERVER_PORT=%d\nAPISERVER_TICKET=%s\n", claim.Name, kube.AdvertiseAddress, p.cluster.Status.Front.Port, p.link.Ticket)
	text, _ := json.Marshal(wire.Claim{Node: claim.Name, Cluster: p.instance, Role: claim.Name, Audience: claimstate.Audience(p.instance, claim.Name)}) // nothing in it can fail
	return []api.SecretFile{{Path: path.Join(wire.BundleDir, wire.EnvFile), Value: env}, {Path: path.Join(wire.BundleDir, wire.ClaimFile), Value: string(text)}}
}

// keepContract records the receipt, and keeps an open request's list of denied bidders current.
func (p *pass) keepContract(ctx context.Context, claim *api.NodeClaim, contract *api.ComputeContract) error {
	node, receipt := p.known[claim.Name], contract.Status.Contract.Receipt.URI
	if receipt != "" && node.Receipt != receipt {
		node.Receipt = receipt
		return p.putRecord(ctx, node)
	}
	if denied := p.denied(claim); claim.Phase() == api.ClaimBidding && !slices.Equal(denied, contract.Spec.DenyBidderDIDs) {
		before := contract.DeepCopy()
		contract.Spec.DenyBidderDIDs = denied
		return client.IgnoreNotFound(p.Objects.Patch(ctx, contract, client.MergeFrom(before)))
	}
	return nil
}
