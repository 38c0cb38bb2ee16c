//go:build linux

package nodes

import (
	"context"
	"errors"
	"fmt"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
)

// This file has what happens to a node that is of no use now, and is kept all the same.

// workedAfter is how long a node must look well to have worked. Its Node may still say Ready from before a restart.
const workedAfter = 10 * time.Second

// hasWorked reports whether a node has worked since this daemon first saw its cluster's instance.
func (p *pass) hasWorked(name string, well bool) bool {
	if well && p.now.Sub(p.since.held("well "+name, p.now)) >= workedAfter {
		p.worked[name] = true
	}
	return p.worked[name]
}

func explainStop(claim *api.NodeClaim) {
	var held api.RentedVolumes
	held.Add(claim)
	claim.Status.Message = "kept for its volumes while the cluster is stopped"
	claim.Status.Warning = fmt.Sprintf("node %s stays rented until %s, and its volumes end with it: start the cluster before then to copy off %s", claim.Name, contractEnd(claim), held)
}

// evacuate deletes the pods that a replaced node's kubelet cannot: those that their controllers can make again elsewhere,
// and those that are being deleted. A pod that came later tolerates the node's state, and would only come back.
func (p *pass) evacuate(ctx context.Context, claim *api.NodeClaim) (failures error) {
	for _, pod := range p.view.Pods {
		movable := pod.Workload != "" && !pod.Resident && !pod.Particular && !pod.Created.After(claim.Status.ReplacedAt.Time)
		if pod.Node == claim.Name && (movable || !pod.LeavesBy.IsZero() && p.now.After(pod.LeavesBy)) {
			failures = errors.Join(failures, p.deletePod(ctx, pod))
		}
	}
	return failures
}

// setOrphansAside takes the claims out of the pass whose instance has lost its Cluster or moved to another appliance, and may
// yet come back. Each stays as long as its record, which goes with the instance's data.
func (p *pass) setOrphansAside(ctx context.Context) error {
	var rest []*api.NodeClaim
	for _, claim := range p.claims {
		if kept, err := p.keepsOrphan(ctx, claim); err != nil {
			return err
		} else if !kept {
			rest = append(rest, claim)
			continue
		}
		status := &claim.Status
		if other, ok := p.clusterOf(status.Instance); ok && other != p.key {
			if err := p.leaveForAdoption(ctx, claim); err != nil {
				return fmt.Errorf("leave the node %s to cluster %s: %w", claim.Name, other.Name, err)
			}
			continue
		}
		status.Ready, status.LinkUp, status.Warning = false, false, ""
		status.Message = "kept in case its cluster comes back, which is gone or runs on another appliance"
		if err := p.save(ctx, claim); err != nil {
			return err
		}
		p.orphans++
	}
	p.claims = rest
	return nil
}

// leaveForAdoption removes a claim without releasing its node. A cluster that was recovered under another name then adopts the node.
func (p *pass) leaveForAdoption(ctx context.Context, claim *api.NodeClaim) error {
	controllerutil.RemoveFinalizer(claim, finalizer)
	if err := p.Objects.Update(ctx, claim); err != nil {
		return err
	}
	return p.drop(ctx, claim)
}

func (p *pass) keepsOrphan(ctx context.Context, claim *api.NodeClaim) (bool, error) {
	status := claim.Status
	switch {
	case !claim.Live() || status.Instance == "" || status.Instance == p.instance:
		return false, nil
	case claim.Spec.OwnMachine:
		// It can join the other appliance only once this one has let it go.
		if p.elsewhere {
			return false, nil
		}
	case !claim.HoldsVolumes() || status.ExpiresAt == nil || p.now.After(status.ExpiresAt.Time):
		return false, nil
	default:
		if contract, err := p.contractOf(ctx, claim); err != nil || contract == nil || contract.Status.Phase.Finished() {
			return false, err
		}
	}
	_, err := p.Records.Node(ctx, status.Instance, claim.Name)
	if errors.Is(err, records.ErrNoNode) {
		return false, nil
	}
	return err == nil, err
}
