//go:build linux

// Package autoscaler creates NodeClaims for pods that have no node, and drains and deletes the claims that are no longer needed.
//
// Package scaling makes the decisions, and package nodeclaim takes each new claim from there.
package autoscaler

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	policy "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/components/volume/store"
)

// Controller scales one cluster at a time.
type Controller struct{ Store *inventory.Store }

// Reconcile scales a cluster whose snapshot has a view, and returns the plan that it followed.
func (c *Controller) Reconcile(ctx context.Context, s *inventory.Snapshot) (scaling.Plan, error) {
	if s.Release != inventory.ReleaseNone || !s.Cluster.IsRunning() || s.Cluster.DeletionTimestamp != nil {
		return scaling.Plan{}, nil
	}
	facts := observe(s)
	plan := scaling.Decide(facts, &s.Memory.Scaling)
	s.Busy = s.Busy || unsettled(facts, plan)

	failures := c.createClaims(ctx, s, plan)
	// Package node cordons the Node of each claim that is draining.
	for name, why := range plan.Cordon {
		status := &s.Claim(name).Status
		status.Draining = why
		if why == api.DrainExpiry && status.ReadyAt == nil {
			s.Memory.Scaling.Fail(s.Now, "its contract was about to end before the node was ready: raise nodes.lifetime")
		}
	}
	for _, name := range plan.Keep {
		s.Claim(name).Status.Draining = ""
	}
	for _, pod := range plan.Evict {
		failures = errors.Join(failures, c.evict(ctx, s, pod))
	}
	for _, name := range plan.Release {
		failures = errors.Join(failures, c.release(ctx, s, s.Claim(name)))
	}
	return plan, failures
}

// ownStartLimit is how long an own machine whose link is up counts as capacity without being ready.
const ownStartLimit = 5 * time.Minute

// observe returns the demand for nodes, and the nodes that count as capacity.
func observe(s *inventory.Snapshot) scaling.Facts {
	facts := scaling.Facts{Settings: settings(s.Quota.Nodes, s.Config), Now: s.Now, Workloads: s.View.Workloads, Pods: s.View.Pods, Overhead: s.View.Overhead}
	for _, claim := range s.Claims {
		status, listed := claim.Status, s.View.Nodes[claim.Name]
		node := scaling.Node{
			Name: claim.Name, Created: claim.CreationTimestamp.Time, Own: claim.Spec.OwnMachine, Joining: status.ReadyAt == nil, Draining: status.Draining,
			Closed: listed.Cordoned || listed.Tainted, Capacity: listed.Capacity, Volumes: status.VolumeCount > 0, CannotMount: !listed.MountsVolumes,
		}
		if listed.Ready {
			node.ReadySince = s.Memory.Timers.Since(inventory.Ready, claim.Name, s.Now)
		}
		node.Outdated = !node.Own && listed.Reported && listed.Version != s.Cluster.Status.Version && predatesVersion(s, claim)
		node.Outdated = node.Outdated || !node.Own && predatesVolumes(s, claim)
		node.Attached = slices.ContainsFunc(s.Volumes, func(v store.Status) bool { return v.Node == claim.Name && v.Connected })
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
	// A local node has the whole host, so nothing is rented beside it while the pods fit.
	if own.Local > 0 {
		cfg.PodsPerNode = 110
	}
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

// predatesVolumes reports whether a node's agent is too old for the cluster's volumes, and was rented by an earlier daemon.
func predatesVolumes(s *inventory.Snapshot, claim *api.NodeClaim) bool {
	report := s.Reports[claim.Name]
	return len(s.View.Volumes) > 0 && report.LinkUp && report.Mounter == "" && claim.CreationTimestamp.Time.Before(s.Memory.Since)
}

// worthWaitingFor reports whether pods should wait for an own machine that is not ready.
func worthWaitingFor(s *inventory.Snapshot, claim *api.NodeClaim) bool {
	if claim.Phase() == api.ClaimPending {
		return false
	}
	waited := s.Lasted(inventory.Away, claim.Name)
	return waited < claimstate.NotReadyLimit || claim.Status.LinkUp && waited < ownStartLimit
}

// unsettled reports whether the passing of time alone may change the plan soon.
func unsettled(facts scaling.Facts, plan scaling.Plan) bool {
	rented := slices.ContainsFunc(facts.Nodes, func(n scaling.Node) bool { return !n.Own })
	return plan.Missing > 0 || rented && len(facts.Nodes) > plan.Target || slices.ContainsFunc(facts.Pods, func(pod scaling.Pod) bool { return pod.Refused })
}

func (c *Controller) createClaims(ctx context.Context, s *inventory.Snapshot, plan scaling.Plan) error {
	if plan.Missing == 0 {
		return nil
	}
	if requester, err := c.Store.Requester(ctx, s); requester == nil {
		return err
	}
	room := max(s.MaxClaims()-len(s.Claims), 0)
	for _, size := range plan.Add[:min(len(plan.Add), room)] {
		name, err := c.Store.NextName(ctx, s)
		if err != nil {
			return err
		}
		claim := s.NewClaim(name)
		claim.Spec.Size = size
		if err := c.Store.CreateClaim(ctx, s, claim); err != nil {
			return err
		}
	}
	return nil
}

// evict waits until the cordon is seen to be in place. A disruption budget that refuses calls a scale-in off, and only delays an expiry.
func (c *Controller) evict(ctx context.Context, s *inventory.Snapshot, pod scaling.Pod) error {
	claim := s.Claim(pod.Node)
	if claim.Status.Draining == "" || !s.View.Nodes[pod.Node].Cordoned {
		return nil
	}
	err := s.Tenant.Write(ctx, "evict the pod "+pod.Name, func(ctx context.Context) error {
		eviction := &policy.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}, DeleteOptions: metav1.NewPreconditionDeleteOptions(pod.UID)}
		return s.Tenant.Client.PolicyV1().RESTClient().Post().AbsPath("/api/v1").Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
			SubResource("eviction").Body(eviction).MaxRetries(0).Do(ctx).Error()
	})
	if err != nil && claim.Status.Draining == api.DrainScaleIn {
		c.Store.Log.Info("keeping a node, since a pod cannot leave it", "cluster", s.Key.String(), "node", claim.Name, "err", err)
		claim.Status.Draining = ""
		s.Memory.Scaling.Refuse(s.Now)
	}
	if apierrors.IsTooManyRequests(err) {
		return nil
	}
	return err
}

// release deletes the claim of a drained node. It first asks the apiserver for the node's pods, because the view may lag.
func (c *Controller) release(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim) error {
	if node, listed := s.View.Nodes[claim.Name]; listed && (claim.Status.ExpiresAt == nil || s.Now.Before(claim.Status.ExpiresAt.Time)) {
		if !node.Cordoned {
			return nil
		}
		pods, err := s.Tenant.Client.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", claim.Name).String()})
		if err != nil {
			return fmt.Errorf("list the pods of %s: %w", claim.Name, err)
		}
		for i := range pods.Items {
			if pod, ok := view.Unfinished(&pods.Items[i]); ok && pod.Holds(s.Now) {
				return nil
			}
		}
	}
	c.Store.Log.Info("releasing a node", "cluster", s.Key.String(), "node", claim.Name, "why", claim.Status.Draining)
	return c.Store.DeleteClaim(ctx, s, claim)
}
