//go:build linux

package autoscaler

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
)

// ownStartLimit is how long an own machine whose link is up counts as capacity without being ready.
const ownStartLimit = 5 * time.Minute

// observe returns the demand for nodes, and the nodes that count as capacity.
func observe(s *inventory.Snapshot) scaling.Facts {
	facts := scaling.Facts{Settings: settings(s.Quota.Nodes, s.Config), Now: s.Now, Workloads: s.View.Workloads, Pods: s.View.Pods, Overhead: s.View.Overhead}
	for _, claim := range s.Claims {
		status, listed := claim.Status, s.View.Nodes[claim.Name]
		node := scaling.Node{
			Name: claim.Name, Created: claim.CreationTimestamp.Time, Own: claim.Spec.OwnMachine, Joining: status.ReadyAt == nil, Draining: status.Draining,
			Closed: listed.Cordoned || listed.Tainted, Capacity: listed.Capacity, Volumes: status.VolumeCount > 0,
		}
		if listed.Ready {
			node.ReadySince = s.Memory.Timers.Since(inventory.Ready, claim.Name, s.Now)
		}
		node.Outdated = !node.Own && listed.Reported && listed.Version != s.Cluster.Status.Version && predatesVersion(s, claim)
		if !node.Own && status.ExpiresAt != nil {
			node.Expires = status.ExpiresAt.Time
		}
		if claim.Live() && status.ReplacedAt == nil && (!node.Own || listed.Ready || worthWaitingFor(s, claim)) {
			facts.Nodes = append(facts.Nodes, node)
		}
	}
	// A node that may yet be adopted is not rented again, unless it stays silent. Until then it cannot be released either.
	for name := range s.Records {
		if s.Claim(name) == nil && s.Joined(name) && s.Lasted(inventory.Unclaimed, name) < claimstate.NotReadyLimit {
			facts.Nodes = append(facts.Nodes, scaling.Node{Name: name, Own: true, Joining: true})
		}
	}
	return facts
}

// settings fills in what the cluster leaves out from the appliance's configuration.
func settings(own api.NodeSettings, cfg config.Nodes) scaling.Settings {
	return scaling.Settings{
		Min: int(own.Min), Max: int(ptr.Deref(own.Max, int32(cfg.Max))), PodsPerNode: int(ptr.Deref(own.PodsPerNode, int32(cfg.PodsPerNode))),
		Hold:     ptr.Deref(own.Hold, metav1.Duration{Duration: time.Duration(cfg.Hold)}).Duration,
		Smallest: inventory.SizeOf(cfg.Smallest), Shared: inventory.SizeOf(cfg.Shared), Lead: min(30*time.Minute, time.Duration(cfg.Lifetime)/3),
	}
}

// predatesVersion reports whether a node was rented before the last upgrade or restore. A later one is as new as any successor would be.
func predatesVersion(s *inventory.Snapshot, claim *api.NodeClaim) bool {
	swapped := s.Cluster.Status.Upgrade.SwappedAt
	return swapped != nil && !claim.CreationTimestamp.After(swapped.Time) || claim.Status.Infra.Group != claimstate.Group(claim.Namespace, s.Instance)
}

// worthWaitingFor reports whether pods should wait for an own machine that is not ready.
func worthWaitingFor(s *inventory.Snapshot, claim *api.NodeClaim) bool {
	if claim.Phase() == api.ClaimPending {
		return false
	}
	waited := s.Lasted(inventory.Away, claim.Name)
	return waited < claimstate.NotReadyLimit || claim.Status.LinkUp && waited < ownStartLimit
}
