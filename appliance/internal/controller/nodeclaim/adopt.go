//go:build linux

package nodeclaim

import (
	"context"
	"errors"
	"fmt"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/records"
)

// keepOrphans keeps the claims whose cluster may come back. If it has come back under another name, the claim is deleted
// without releasing its node, and that cluster adopts the node.
func (c *Controller) keepOrphans(ctx context.Context, s *inventory.Snapshot) (failures error) {
	for _, claim := range s.Orphans {
		status := &claim.Status
		if other, ok := c.Clusters.Of(status.Instance); !ok || other == s.Key {
			status.Ready, status.LinkUp, status.Warning = false, false, ""
			status.Message = "kept in case its cluster comes back, which is gone or runs on another appliance"
			failures = errors.Join(failures, c.Store.SaveClaim(ctx, s, claim))
		} else if err := controller.RemoveFinalizer(ctx, c.Store.Objects, claim, inventory.Finalizer); err != nil {
			failures = errors.Join(failures, fmt.Errorf("leave the node %s to cluster %s: %w", claim.Name, other.Name, err))
		} else {
			failures = errors.Join(failures, c.Store.DeleteClaim(ctx, s, claim))
		}
	}
	return failures
}

// recoverUnclaimed deals with the nodes whose claims went without a release, as when someone removed a finalizer.
func (c *Controller) recoverUnclaimed(ctx context.Context, s *inventory.Snapshot) (failures error) {
	for name, node := range s.Records {
		// Package localnode makes the claim of a local node again.
		if s.Claim(name) != nil || s.IsLocal(name) && s.Release == inventory.ReleaseNone && !s.Parked {
			continue
		}
		switch adopt, release := decideUnclaimed(s, node); {
		case adopt:
			claim := s.NewClaim(name)
			claim.Spec.AdoptJoinedNode, claim.Spec.OwnMachine = true, node.TokenSum != nil
			failures = errors.Join(failures, c.Store.CreateClaim(ctx, s, claim))
		case release:
			failures = errors.Join(failures, c.releaseUnclaimed(ctx, s, node))
		}
	}
	return failures
}

// adopt takes over the node's contract. If that is gone too, a new contract has the requester find the guest by its receipt.
func (c *Controller) adopt(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim) error {
	node, infra := s.Records[claim.Name], &claim.Status.Infra
	infra.Requester = api.RequesterRef{Namespace: node.RequesterNamespace, Name: node.Requester}
	contract, err := c.Store.Contract(ctx, node.RequesterNamespace, node.Contract)
	if err != nil {
		return err
	}
	if contract == nil {
		contract = newContract(s, *infra, claim.Name)
		contract.Spec.Adopt, contract.Spec.ExpiresAt = node.Receipt, claim.Status.ExpiresAt
		if err := c.saveContractName(ctx, s, claim, node, contract); err != nil {
			return err
		}
		if err := c.Store.Objects.Create(ctx, contract); client.IgnoreAlreadyExists(err) != nil {
			return fmt.Errorf("adopt the guest: %w", err)
		}
	}
	infra.Contract = contract.Name
	claimstate.Requested(claim)
	c.Clusters.Enqueue(s.Key)
	return nil
}

// releaseUnclaimed releases a machine exactly once: its record is deleted when a contract has taken the release over.
func (c *Controller) releaseUnclaimed(ctx context.Context, s *inventory.Snapshot, node records.Node) error {
	contract, err := c.Store.Contract(ctx, node.RequesterNamespace, node.Contract)
	switch {
	case err != nil:
	case contract != nil && !contract.Spec.Release:
		err = client.IgnoreNotFound(c.Store.Objects.Delete(ctx, contract))
	case contract == nil && node.Receipt != "":
		infra := claimstate.Place(s.NewClaim(node.Name), s.Instance)
		infra.Contract, infra.Requester = node.Contract, api.RequesterRef{Namespace: node.RequesterNamespace, Name: node.Requester}
		contract = newContract(s, infra, node.Name)
		contract.Spec.Adopt, contract.Spec.Release, contract.Spec.TTLSecondsAfterFinished = node.Receipt, true, new(int64(0))
		err = c.Store.Objects.Create(ctx, contract)
	}
	if err != nil {
		return fmt.Errorf("release %s, which has no claim: %w", node.Name, err)
	}
	c.Store.Log.Warn("released a node that has no claim", "cluster", s.Key.String(), "node", node.Name)
	return c.Store.DeleteRecord(ctx, s, s.Instance, node.Name)
}
