//go:build linux

package nodes

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/records"
)

// unclaimedLimit is how long a machine whose claim is lost may take to show that it still works.
const unclaimedLimit = 10 * time.Minute

func (p *pass) newClaim(name string) *api.NodeClaim {
	return &api.NodeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: p.key.Namespace, Name: name, Finalizers: []string{finalizer}},
		Spec:       api.NodeClaimSpec{ClusterRef: api.ClusterRef{Name: p.key.Name}, OwnerDID: p.cluster.Spec.Account},
	}
}

// add makes a claim, which the rest of the pass then knows.
func (p *pass) add(ctx context.Context, claim *api.NodeClaim) error {
	if err := p.Objects.Create(ctx, claim); err != nil {
		return fmt.Errorf("make the claim %s: %w", claim.Name, err)
	}
	p.claims, p.saved[claim.Name], p.busy = append(p.claims, claim), new(api.NodeClaimStatus), true
	return nil
}

// recover deals with the nodes whose claims went without a release, as when someone removed a finalizer.
func (p *pass) recover(ctx context.Context) (failures error) {
	for name, node := range p.known {
		switch own := node.TokenSum != nil; {
		case p.claim(name) != nil:
		case node.LinkKey != nil && !p.releasing && p.view != nil && (p.view.Nodes[name].Ready || !own && len(p.volumesHeld(name)) > 0):
			claim := p.newClaim(name)
			claim.Spec.AdoptJoinedNode, claim.Spec.OwnMachine = true, own
			failures = errors.Join(failures, p.add(ctx, claim))
		case p.releasing && (!own || p.cluster.DeletionTimestamp != nil),
			p.view != nil && p.now.Sub(p.since.held("unclaimed "+name, p.now)) >= unclaimedLimit:
			failures = errors.Join(failures, p.releaseUnclaimed(ctx, node))
		}
	}
	return failures
}

// requestAdoption takes over the node's contract or, if that is gone too, has the requester find the guest by its receipt.
func (p *pass) requestAdoption(ctx context.Context, claim *api.NodeClaim) error {
	node, infra := p.known[claim.Name], &claim.Status.Infra
	infra.Requester = api.RequesterRef{Namespace: node.RequesterNamespace, Name: node.Requester}
	held, err := p.contract(ctx, node.RequesterNamespace, node.Contract)
	if err != nil {
		return err
	}
	if held != nil {
		infra.Contract = held.Name
	} else {
		contract := p.newContract(*infra, claim.Name)
		contract.Spec.Adopt, contract.Spec.ExpiresAt, node.Contract = node.Receipt, claim.Status.ExpiresAt, infra.Contract
		if err := errors.Join(p.putRecord(ctx, node), p.save(ctx, claim)); err != nil {
			return err
		}
		if err := p.Objects.Create(ctx, contract); client.IgnoreAlreadyExists(err) != nil {
			return fmt.Errorf("adopt the guest: %w", err)
		}
	}
	claimstate.Requested(claim)
	p.poke(p.key)
	return nil
}

// releaseUnclaimed gives a machine back, once: its record goes when a contract has taken the release over.
func (p *pass) releaseUnclaimed(ctx context.Context, node records.Node) error {
	contract, err := p.contract(ctx, node.RequesterNamespace, node.Contract)
	switch {
	case err != nil:
	case contract != nil && !contract.Spec.Release:
		err = client.IgnoreNotFound(p.Objects.Delete(ctx, contract))
	case contract == nil && node.Receipt != "":
		infra := claimstate.Place(p.newClaim(node.Name), p.instance)
		infra.Contract, infra.Requester = node.Contract, api.RequesterRef{Namespace: node.RequesterNamespace, Name: node.Requester}
		contract = p.newContract(infra, node.Name)
		contract.Spec.Adopt, contract.Spec.Release, contract.Spec.TTLSecondsAfterFinished = node.Receipt, true, new(int64(0))
		err = p.Objects.Create(ctx, contract)
	}
	if err != nil {
		return fmt.Errorf("release %s, which nothing claims: %w", node.Name, err)
	}
	p.log.Warn("released a node that nothing claims", "node", node.Name)
	delete(p.known, node.Name)
	return p.Records.DropNode(ctx, p.instance, node.Name)
}
