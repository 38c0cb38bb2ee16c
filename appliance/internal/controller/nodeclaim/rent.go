//go:build linux

package nodeclaim

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

const (
	// ClusterAnnotation leads from a contract to its cluster, which may be in another namespace.
	ClusterAnnotation = api.Group + "/cluster"
	// bidTimeout is short, so that a size which no bidder has room for soon gives way to a smaller one.
	bidTimeout = 5 * time.Minute
)

// rent creates a Pending claim's contract, once all that its guest will need is there.
func (c *Controller) rent(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim) error {
	requester, err := c.Store.Requester(ctx, s)
	if err != nil {
		return err
	}
	if reason := whyWait(s, requester); reason != "" {
		claim.Status.Message = reason
		return nil
	}
	agent, err := c.Downloads.AgentIn(s.Quota.Options.DownloadsDir)
	if err != nil {
		claimstate.End(&claim.Status, api.ClaimFailed, err.Error(), s.Now)
		return nil
	}
	infra := claim.Status.Infra
	infra.Requester = api.RequesterRef{Namespace: requester.Namespace, Name: requester.Name}
	bootTimeout, err := c.Store.BootTimeout(ctx, s, infra.Requester)
	if err != nil {
		return err
	}
	contract := newContract(s, infra, claim.Name)
	describeGuest(&contract.Spec, s, claim, agent, bootTimeout)
	contract.Spec.Policy, contract.Spec.PolicyArgs = policy(s, requester)
	return c.createContract(ctx, s, claim, contract)
}

func (c *Controller) createContract(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim, contract *api.ComputeContract) error {
	if s.Quota.Gateway != "" {
		c.Renting.Lock()
		defer c.Renting.Unlock()
	}
	if err := s.Quota.Admit(ctx, c.Store.Objects, contract); errors.Is(err, quota.ErrExceeded) {
		claim.Status.Message = err.Error()
		return nil
	} else if err != nil {
		return err
	}
	// The bidder ends the guest by its wall clock, so this is not the snapshot's time, which ignores a jump.
	expires := time.Now().Add(time.Duration(s.Config.Lifetime)).Truncate(time.Second)
	claim.Status.ExpiresAt, contract.Spec.ExpiresAt = new(metav1.NewTime(expires)), new(metav1.NewTime(expires))
	node := s.Records[claim.Name]
	node.ExpiresAt = &expires
	if err := c.saveContractName(ctx, s, claim, node, contract); err != nil {
		return err
	}
	err := c.Market.StoreBundle(ctx, client.ObjectKeyFromObject(contract), bundle(s, claim.Name))
	if err == nil {
		err = c.Store.Objects.Create(ctx, contract)
	}
	if client.IgnoreAlreadyExists(err) != nil {
		claimstate.End(&claim.Status, api.ClaimFailed, fmt.Sprintf("prepare the request: %v", err), s.Now)
	} else {
		claimstate.Requested(claim)
	}
	return nil
}

// saveContractName stores where a contract will be before it is created, so that the next daemon finds it after a crash.
func (c *Controller) saveContractName(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim, node records.Node, contract *api.ComputeContract) error {
	claim.Status.Infra.Requester = api.RequesterRef{Namespace: contract.Namespace, Name: contract.Spec.Requester}
	node.RequesterNamespace, node.Requester, node.Contract = contract.Namespace, contract.Spec.Requester, contract.Name
	return errors.Join(c.Store.SaveRecord(ctx, s, node), c.Store.SaveClaim(ctx, s, claim))
}

// updateContract records the receipt, and keeps an open request's list of denied bidders current.
func (c *Controller) updateContract(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim, contract *api.ComputeContract) error {
	node, receipt := s.Records[claim.Name], contract.Status.Contract.Receipt.URI
	if receipt != "" && node.Receipt != receipt {
		node.Receipt = receipt
		return c.Store.SaveRecord(ctx, s, node)
	}
	if denied := deniedBidders(s, claim); claim.Phase() == api.ClaimBidding && !slices.Equal(denied, contract.Spec.DenyBidderDIDs) {
		before := contract.DeepCopy()
		contract.Spec.DenyBidderDIDs = denied
		return client.IgnoreNotFound(c.Store.Objects.Patch(ctx, contract, client.MergeFrom(before)))
	}
	return nil
}

func newContract(s *inventory.Snapshot, infra api.Infra, node string) *api.ComputeContract {
	return &api.ComputeContract{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: infra.Requester.Namespace, Name: infra.Contract,
			Labels: map[string]string{api.GroupLabel: infra.Group, api.EntryLabel: infra.Entry}, Annotations: map[string]string{ClusterAnnotation: s.Key.String()},
		},
		Spec: api.ComputeContractSpec{Requester: infra.Requester.Name, VMName: node, OwnerDID: s.Cluster.Spec.Account},
	}
}

// describeGuest fills in the machine that a contract asks for.
func describeGuest(spec *api.ComputeContractSpec, s *inventory.Snapshot, claim *api.NodeClaim, agent api.Download, bootTimeout time.Duration) {
	wanted, least := claim.Spec.Size, inventory.SizeOf(s.Config.Smallest)
	agent.Base = cmp.Or(s.Quota.Options.DownloadBase, agent.Base)
	spec.CPUs = cmp.Or(wanted.CPUs, least.CPUs)
	spec.Memory, spec.Disk = fmt.Sprint(cmp.Or(wanted.MemoryMiB, least.MemoryMiB), "M"), fmt.Sprint(cmp.Or(wanted.DiskMiB, least.DiskMiB), "M")
	spec.UserData, spec.Secrets = s.Config.UserData, true
	spec.NodeJoin = &api.NodeJoin{ClusterRef: claim.Spec.ClusterRef, NodeAgent: agent, Audience: claimstate.Audience(s.Instance, claim.Name)}
	spec.DenyBidderDIDs = deniedBidders(s, claim)
	spec.BidTimeoutSec, spec.VMReadyTimeoutSec = int64(bidTimeout.Seconds()), int64(bootTimeout.Seconds())
}

// policy is the gateway's, or else the appliance's, or else the requester's.
func policy(s *inventory.Snapshot, requester *api.MarketRequester) (string, map[string]string) {
	switch options := s.Quota.Options; {
	case options.Policy != "":
		return options.Policy, options.PolicyArgs
	case s.Config.Policy != "":
		return s.Config.Policy, s.Config.PolicyArgs
	}
	return cmp.Or(requester.Spec.Policy, "requester-tangled-vouch"), requester.Spec.PolicyArgs
}

// bundle tells the winning guest where its cluster is. It contains no credential.
func bundle(s *inventory.Snapshot, node string) []api.SecretFile {
	env := fmt.Sprintf("NODE_NAME=%s\nADVERTISE_ADDRESS=%s\nAPISERVER_PORT=%d\nAPISERVER_TICKET=%s\n", node, kube.AdvertiseAddress, s.Cluster.Status.Front.Port, s.Link.Ticket)
	text, _ := json.Marshal(wire.Claim{Node: node, Cluster: s.Instance, Role: node, Audience: claimstate.Audience(s.Instance, node)}) // nothing in it can fail
	return []api.SecretFile{{Path: path.Join(wire.BundleDir, wire.EnvFile), Value: env}, {Path: path.Join(wire.BundleDir, wire.ClaimFile), Value: string(text)}}
}
