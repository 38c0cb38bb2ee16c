//go:build linux

// Package nodeclaim takes each NodeClaim through its life: a record, a contract, a joined node, and the release of them all.
//
// decide.go chooses each step, and package claimstate computes the status. Each step is stored before the side effect that
// depends on it, so that a crash neither rents a machine twice nor loses one.
package nodeclaim

import (
	"context"
	"errors"
	"fmt"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

// Market is what claims need of the appliance's requesters.
type Market interface {
	StoreBundle(ctx context.Context, contract types.NamespacedName, files []api.SecretFile) error
	Online(ctx context.Context, c *api.ComputeContract) bool
}

// Downloads says where a guest gets the node agent.
type Downloads interface {
	AgentIn(dir string) (api.Download, error)
	// Busy reports whether the appliance is sending programs to some machine.
	Busy() bool
}

// Clusters is the appliance's clusters.
type Clusters interface {
	// Of returns the cluster that has an instance.
	Of(instance string) (types.NamespacedName, bool)
	// Enqueue asks for another reconcile.
	Enqueue(cluster types.NamespacedName)
}

// Controller reconciles the claims of one cluster at a time.
type Controller struct {
	Store     *inventory.Store
	Market    Market
	Downloads Downloads
	Clusters  Clusters
	// Renting is locked from the check of a gateway's quota until the contract exists.
	Renting sync.Locker
}

// Reconcile takes each claim as far as it can go now. It goes on after a failure, so that one claim delays no other.
// The caller saves the statuses once the other controllers have added to them.
func (c *Controller) Reconcile(ctx context.Context, s *inventory.Snapshot) error {
	failures := errors.Join(c.keepOrphans(ctx, s), c.recoverUnclaimed(ctx, s))
	for _, claim := range s.Claims {
		if err := c.reconcile(ctx, s, claim); err != nil {
			failures = errors.Join(failures, fmt.Errorf("claim %s: %w", claim.Name, err))
		}
	}
	return failures
}

func (c *Controller) reconcile(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim) error {
	if claim.DeletionTimestamp == nil && unwanted(s, claim) {
		if err := c.Store.DeleteClaim(ctx, s, claim); err != nil {
			return err
		}
	}
	contract, err := c.Store.Contract(ctx, claim.Status.Infra.Requester.Namespace, claim.Status.Infra.Contract)
	if err != nil {
		return err
	}
	if claim.Live() {
		if err := c.advance(ctx, s, claim, contract); err != nil {
			return err
		}
	}
	s.Busy = s.Busy || inProgress(s, claim)
	if claim.Live() {
		return nil
	}
	// The end is stored before anything is released, so that a crash cannot revive the claim.
	if err := c.Store.SaveClaim(ctx, s, claim); err != nil {
		return err
	}
	if err := c.release(ctx, s, claim, contract); err != nil || claim.DeletionTimestamp == nil {
		return err
	}
	return c.finishDeletion(ctx, s, claim, contract)
}

// advance takes the next step of a live claim.
func (c *Controller) advance(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim, contract *api.ComputeContract) error {
	if err := controller.AddFinalizer(ctx, c.Store.Objects, claim, inventory.Finalizer); err != nil {
		return err
	}
	if claim.Status.Instance == "" {
		if err := c.admit(ctx, s, claim); err != nil || !claim.Live() {
			return err
		}
	}
	switch nextStep(s, claim, contract) {
	case rentMachine:
		return c.rent(ctx, s, claim)
	case adoptMachine:
		return c.adopt(ctx, s, claim)
	case awaitOwnMachine:
		claimstate.AwaitOwnMachine(claim, s.Joined(claim.Name), s.Now)
	case followContract:
		status := contract.Status
		if !s.Cluster.MadeByOperator() {
			status = claimstate.ForTenant(status)
		}
		claimstate.Follow(claim, status, s.Now)
		if err := c.updateContract(ctx, s, claim, contract); err != nil {
			return err
		}
	case endWithoutRecord:
		claimstate.End(&claim.Status, api.ClaimReleased, "its record is gone", s.Now)
	case endWithoutContract:
		claimstate.End(&claim.Status, api.ClaimReleased, "its contract was deleted", s.Now)
	}
	if !claim.Live() {
		return nil
	}
	return c.observeNode(ctx, s, claim, contract)
}

// admit gives a new claim its record, its pod range and the name of its contract, before anything is rented.
func (c *Controller) admit(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim) error {
	status := &claim.Status
	status.Phase = api.ClaimPending
	if reason := whyInvalid(s, claim); reason != "" {
		status.Instance = s.Instance
		claimstate.End(status, api.ClaimFailed, reason, s.Now)
		return nil
	}
	if _, recorded := s.Records[claim.Name]; !recorded {
		if err := c.Store.CreateRecord(ctx, s, records.Node{Name: claim.Name}); err != nil {
			return err
		}
	}
	node := s.Records[claim.Name]
	status.Instance, status.PodRange = s.Instance, kube.NodeRange(node.PodRange).String()
	if !claim.Spec.OwnMachine {
		status.Infra = claimstate.Place(claim, s.Instance)
	}
	if node.ExpiresAt != nil {
		status.ExpiresAt = new(metav1.NewTime(*node.ExpiresAt))
	}
	return c.Store.SaveClaim(ctx, s, claim)
}

// release ends a claim's contract and its right to join. Package clusterlink then disconnects the node, and package node deletes its Node.
func (c *Controller) release(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim, contract *api.ComputeContract) error {
	if contract != nil && !contract.Spec.Release && !contract.Status.Phase.Finished() {
		before := contract.DeepCopy()
		contract.Spec.Release = true
		if err := c.Store.Objects.Patch(ctx, contract, client.MergeFrom(before)); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("release the contract: %w", err)
		}
	}
	// A claim that was never admitted has no record, though a node of its name may have one.
	if _, recorded := s.Records[claim.Name]; claim.Status.PodRange == "" || !recorded && claim.Status.Instance == s.Instance {
		return nil
	}
	return c.Store.DeleteRecord(ctx, s, claim.Status.Instance, claim.Name)
}

// finishDeletion removes a deleted claim once its contract has finished, or has been waited for long enough.
func (c *Controller) finishDeletion(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim, contract *api.ComputeContract) error {
	status, outcome := &claim.Status, claimstate.Settle(claim, contract, s.Now)
	status.Ready, status.LinkUp, status.Warning = false, false, ""
	if !outcome.Done {
		if !status.Phase.Ended() {
			status.Message = outcome.Message
		}
		return nil
	}
	if outcome.Phase == api.ClaimFailed {
		c.Store.Log.Warn("removing a claim whose guest may still run", "cluster", s.Key.String(), "node", claim.Name, "message", outcome.Message)
		status.Message = outcome.Message
	}
	claimstate.End(status, outcome.Phase, outcome.Message, s.Now)
	if err := c.Store.SaveClaim(ctx, s, claim); err != nil {
		return err
	}
	if contract != nil {
		if err := c.Store.Objects.Delete(ctx, contract, client.Preconditions{UID: &contract.UID}); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("delete the contract: %w", err)
		}
	}
	return c.Store.RemoveClaim(ctx, s, claim)
}
