//go:build linux

package nodes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

// tend takes one claim as far as it goes now.
func (p *pass) tend(ctx context.Context, claim *api.NodeClaim) error {
	if claim.DeletionTimestamp == nil && p.unwanted(claim) {
		if err := p.drop(ctx, claim); err != nil {
			return err
		}
	}
	contract, err := p.contractOf(ctx, claim)
	if err != nil {
		return err
	}
	if claim.Live() {
		if err := p.advance(ctx, claim, contract); err != nil {
			return err
		}
	}
	// A node that is only kept for its volumes has no time limit running.
	kept := claim.HoldsVolumes() && (p.stopped || claim.Status.ReplacedAt != nil)
	p.busy = p.busy || !kept && (!claim.Status.Ready && !claim.Spec.OwnMachine || claim.Status.Draining != "")
	if claim.Live() {
		return nil
	}
	// The end is stored before anything is given back, so that a crash cannot revive the claim.
	if err := p.save(ctx, claim); err != nil {
		return err
	}
	if err := p.giveBack(ctx, claim, contract); err != nil || claim.DeletionTimestamp == nil {
		return err
	}
	return p.settle(ctx, claim, contract)
}

// unwanted reports whether a claim is to be deleted. An ended one stays for as long as it keeps its bidder out.
func (p *pass) unwanted(claim *api.NodeClaim) bool {
	switch ended := claim.Status.EndedAt; {
	case p.cluster == nil || cmp.Or(claim.Status.Instance, p.instance) != p.instance:
		return true
	case p.stopped && claim.HoldsVolumes():
		return false
	case p.releasing && (!claim.Spec.OwnMachine || p.cluster.DeletionTimestamp != nil):
		return true
	default:
		return ended != nil && p.now.Sub(ended.Time) >= time.Duration(p.cfg.BidderPause)
	}
}

// drop deletes a claim.
func (p *pass) drop(ctx context.Context, claim *api.NodeClaim) error {
	if err := p.Objects.Delete(ctx, claim.DeepCopy(), client.Preconditions{UID: &claim.UID}); client.IgnoreNotFound(err) != nil {
		return err
	}
	claim.DeletionTimestamp, p.busy = new(metav1.NewTime(p.now)), true
	return nil
}

// save writes a claim's status if that has changed.
func (p *pass) save(ctx context.Context, claim *api.NodeClaim) error {
	status, saved := &claim.Status, p.saved[claim.Name]
	if status.Infra.Entry != "" {
		status.Infra.State = claimstate.Entry(claim)
	}
	if saved == nil || equality.Semantic.DeepEqual(status, saved) {
		return nil
	}
	before := claim.DeepCopy()
	before.Status = *saved
	if err := p.Objects.Status().Patch(ctx, claim.DeepCopy(), client.MergeFrom(before)); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("write the status of claim %s: %w", claim.Name, err)
	}
	if status.Phase != saved.Phase || status.Phase == api.ClaimPending && status.Message != saved.Message {
		p.log.Info("a node's claim changed", "node", claim.Name, "phase", status.Phase, "message", status.Message)
	}
	switch {
	case status.ReadyAt != nil && saved.ReadyAt == nil:
		p.memory.Join()
	case status.Phase.Ended() && !saved.Phase.Ended() && status.ReadyAt == nil && claim.DeletionTimestamp == nil && !claim.Spec.OwnMachine && p.memory.FailedAt != p.now:
		p.memory.Fail(p.now)
		p.lastFailure = status.Message
	}
	p.saved[claim.Name] = status.DeepCopy()
	return nil
}

func (p *pass) fail(claim *api.NodeClaim, format string, args ...any) {
	claimstate.End(&claim.Status, api.ClaimFailed, fmt.Sprintf(format, args...), p.now)
}

func (p *pass) advance(ctx context.Context, claim *api.NodeClaim, contract *api.ComputeContract) error {
	if err := p.enrol(ctx, claim); err != nil || !claim.Live() {
		return err
	}
	switch {
	case claim.Spec.OwnMachine:
		p.awaitMachine(claim)
	case claim.Phase() == api.ClaimPending && contract == nil:
		return p.request(ctx, claim)
	case contract == nil:
		claimstate.End(&claim.Status, api.ClaimReleased, "its contract was deleted", p.now)
	default:
		if claim.Phase() == api.ClaimPending {
			claimstate.Requested(claim)
		}
		claimstate.Follow(claim, contract.Status, p.now)
		if err := p.keepContract(ctx, claim, contract); err != nil {
			return err
		}
	}
	return p.observe(ctx, claim, contract)
}

// enrol gives a new claim its finalizer, its record and its names, before anything is rented.
func (p *pass) enrol(ctx context.Context, claim *api.NodeClaim) error {
	if before := claim.DeepCopy(); controllerutil.AddFinalizer(claim, finalizer) {
		if err := p.Objects.Patch(ctx, claim, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{})); err != nil {
			return err
		}
	}
	status := &claim.Status
	node, recorded := p.known[claim.Name]
	if status.Instance != "" {
		if !recorded {
			claimstate.End(status, api.ClaimReleased, "its record is gone", p.now)
		}
		return nil
	}
	status.Phase, status.Instance = api.ClaimPending, p.instance
	switch {
	case slices.Index(p.claims, claim) >= p.maxClaims():
		p.fail(claim, "a cluster has at most %d claims: delete one", p.maxClaims())
	case claim.Spec.OwnMachine != (node.TokenSum != nil):
		p.fail(claim, "the claim of your own machine is made by `berth node token`")
	case claim.Spec.AdoptJoinedNode && node.LinkKey == nil:
		p.fail(claim, "no node of this name has joined, so there is none to adopt")
	case !claim.Spec.AdoptJoinedNode && node.Contract != "":
		p.fail(claim, "a machine is rented under this name already: choose another, or set adoptJoinedNode")
	}
	if !claim.Live() {
		return nil
	}
	if !recorded {
		var err error
		if node, err = p.record(ctx, records.Node{Name: claim.Name}); err != nil {
			status.Instance = ""
			return err
		}
	}
	if status.PodRange = kube.NodeRange(node.PodRange).String(); !claim.Spec.OwnMachine {
		status.Infra = claimstate.Place(claim, p.instance)
	}
	if node.ExpiresAt != nil {
		status.ExpiresAt = new(metav1.NewTime(*node.ExpiresAt))
	}
	return p.save(ctx, claim)
}

// record gives a new node a free pod range, and stores it.
func (p *pass) record(ctx context.Context, node records.Node) (records.Node, error) {
	taken := map[int]bool{}
	for _, other := range p.known {
		taken[other.PodRange] = true
	}
	for node.Instance = p.instance; taken[node.PodRange]; {
		node.PodRange++
	}
	if node.PodRange >= kube.PodRanges {
		return node, errors.New("every pod range is taken")
	}
	return node, p.putRecord(ctx, node)
}

func (p *pass) putRecord(ctx context.Context, node records.Node) error {
	err := p.Records.PutNode(ctx, node)
	if err == nil {
		p.known[node.Name] = node
	}
	return err
}

// awaitMachine follows the claim of someone's own machine until its token is used.
func (p *pass) awaitMachine(claim *api.NodeClaim) {
	switch status := &claim.Status; {
	case status.Phase != api.ClaimPending:
	case p.known[claim.Name].LinkKey != nil:
		status.Phase, status.ExpiresAt = api.ClaimJoining, nil
	case status.ExpiresAt != nil && p.now.After(status.ExpiresAt.Time):
		p.fail(claim, "its join token expired unused")
	default:
		status.Message = "waiting for `berth node join` on the machine"
	}
}

// observe adds what the node's link and the cluster say of it.
func (p *pass) observe(ctx context.Context, claim *api.NodeClaim, contract *api.ComputeContract) error {
	status := &claim.Status
	if !claim.Live() {
		return nil
	}
	report, up := p.hub.Report(p.instance, claim.Name)
	if status.LinkUp = up; p.view == nil {
		if status.Ready = status.Ready && p.tenant != nil; p.stopped && claim.HoldsVolumes() {
			explainStop(claim)
		}
		return nil
	}
	p.noteVolumes(claim)
	listed, exists := p.view.Nodes[claim.Name]
	node := claimstate.Node{Listed: exists, Reported: listed.Reported, Ready: listed.Ready}
	if !exists && status.Phase == api.ClaimRunning {
		if _, err := p.tenant.client.CoreV1().Nodes().Get(ctx, claim.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return err
		}
	}
	if joining := status.Phase == api.ClaimJoining || status.Phase == api.ClaimRunning; joining {
		status.Message, node.Returning = p.step(claim, report, listed), !p.hasWorked(claim.Name, node.Ready && up && report.Step == "")
		if !node.Ready && p.pathOpen && (up || contract == nil || p.online(ctx, contract)) {
			node.Waited = p.now.Sub(p.since.held("silent "+claim.Name, p.now))
		}
	}
	err := claimstate.Observe(claim, node, 2*p.bootTimeout(status.Infra.Requester), p.now)
	if claim.Live() {
		status.Warning = p.warning(claim, report)
	}
	return err
}

// giveBack ends a claim's contract and its right to join. The pass then cuts its link and removes its Node.
func (p *pass) giveBack(ctx context.Context, claim *api.NodeClaim, contract *api.ComputeContract) error {
	if contract != nil && !contract.Spec.Release && !contract.Status.Phase.Finished() {
		before := contract.DeepCopy()
		contract.Spec.Release = true
		if err := p.Objects.Patch(ctx, contract, client.MergeFrom(before)); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("release the contract: %w", err)
		}
	}
	// A claim that was refused at once has no record, though a node of its name may.
	instance := claim.Status.Instance
	if _, recorded := p.known[claim.Name]; claim.Status.PodRange == "" || !recorded && instance == p.instance {
		return nil
	}
	if instance == p.instance {
		delete(p.known, claim.Name)
		delete(p.worked, claim.Name)
	}
	return p.Records.DropNode(ctx, instance, claim.Name)
}

// settle lets a deleted claim go once its contract has finished, or has been waited for long enough.
func (p *pass) settle(ctx context.Context, claim *api.NodeClaim, contract *api.ComputeContract) error {
	status, outcome := &claim.Status, claimstate.Settle(claim, contract, p.now)
	if status.Ready, status.LinkUp, status.Warning = false, false, ""; !outcome.Done {
		if !status.Phase.Ended() {
			status.Message = outcome.Message
		}
		return nil
	}
	if outcome.Phase == api.ClaimFailed {
		p.log.Warn("a node's claim goes before its guest", "node", claim.Name, "message", outcome.Message)
		status.Message = outcome.Message
	}
	claimstate.End(status, outcome.Phase, outcome.Message, p.now)
	if err := p.save(ctx, claim); err != nil {
		return err
	}
	if contract != nil {
		if err := p.Objects.Delete(ctx, contract, client.Preconditions{UID: &contract.UID}); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("delete the contract: %w", err)
		}
	}
	before := claim.DeepCopy()
	controllerutil.RemoveFinalizer(claim, finalizer)
	if err := p.Objects.Patch(ctx, claim.DeepCopy(), client.MergeFrom(before)); client.IgnoreNotFound(err) != nil {
		return err
	}
	delete(p.saved, claim.Name)
	return nil
}
