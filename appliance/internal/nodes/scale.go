//go:build linux

package nodes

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
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
)

// ownStartLimit is how long an own machine that is linked counts without being ready.
const ownStartLimit = 5 * time.Minute

func (p *pass) settings() scaling.Settings {
	own := p.terms.Nodes
	return scaling.Settings{
		Min: int(own.Min), Max: int(ptr.Deref(own.Max, int32(p.cfg.Max))), PodsPerNode: int(ptr.Deref(own.PodsPerNode, int32(p.cfg.PodsPerNode))),
		Hold:     ptr.Deref(own.Hold, metav1.Duration{Duration: time.Duration(p.cfg.Hold)}).Duration,
		Smallest: sizeOf(p.cfg.Smallest), Shared: sizeOf(p.cfg.Shared), Lead: min(30*time.Minute, time.Duration(p.cfg.Lifetime)/3),
	}
}

func (p *pass) facts() scaling.Facts {
	facts := scaling.Facts{Settings: p.settings(), Now: p.now, Workloads: p.view.Workloads, Pods: p.view.Pods, Overhead: p.view.Overhead}
	for _, claim := range p.claims {
		status, listed := claim.Status, p.view.Nodes[claim.Name]
		node := scaling.Node{
			Name: claim.Name, Created: claim.CreationTimestamp.Time, Own: claim.Spec.OwnMachine, Joining: status.ReadyAt == nil, Draining: status.Draining,
			Closed: listed.Cordoned || listed.Tainted, Capacity: listed.Capacity, Volumes: status.VolumeCount > 0,
		}
		if listed.Ready {
			node.ReadySince = p.since.held("ready "+claim.Name, p.now)
		}
		node.Outdated = !node.Own && listed.Reported && listed.Version != p.cluster.Status.Version && p.predatesVersion(claim)
		if !node.Own && status.ExpiresAt != nil {
			node.Expires = status.ExpiresAt.Time
		}
		if claim.Live() && status.ReplacedAt == nil && (!node.Own || listed.Ready || p.awaited(claim)) {
			facts.Nodes = append(facts.Nodes, node)
		}
	}
	// A node that may yet be adopted is not rented again, unless it stays silent. Until then it cannot be released either.
	for name, node := range p.known {
		if p.claim(name) == nil && node.LinkKey != nil && p.now.Sub(p.since.held("unclaimed "+name, p.now)) < claimstate.NotReadyLimit {
			facts.Nodes = append(facts.Nodes, scaling.Node{Name: name, Own: true, Joining: true})
		}
	}
	return facts
}

// predatesVersion reports whether a node was rented before the last upgrade or restore. A later one is as new as any successor would be.
func (p *pass) predatesVersion(claim *api.NodeClaim) bool {
	swapped := p.cluster.Status.Upgrade.SwappedAt
	return swapped != nil && !claim.CreationTimestamp.After(swapped.Time) || claim.Status.Infra.Group != claimstate.Group(claim.Namespace, p.instance)
}

// awaited reports whether pods should wait for someone's own machine that is not ready.
func (p *pass) awaited(claim *api.NodeClaim) bool {
	if claim.Phase() == api.ClaimPending {
		return false
	}
	waited := p.now.Sub(p.since.held("away "+claim.Name, p.now))
	return waited < claimstate.NotReadyLimit || claim.Status.LinkUp && waited < ownStartLimit
}

// scale performs the scaler's plan.
func (p *pass) scale(ctx context.Context) error {
	if p.releasing || !p.cluster.IsRunning() || p.cluster.DeletionTimestamp != nil {
		return nil
	}
	facts := p.facts()
	p.plan = scaling.Decide(facts, &p.memory)
	rented := slices.ContainsFunc(facts.Nodes, func(n scaling.Node) bool { return !n.Own })
	p.busy = p.busy || p.plan.Missing > 0 || rented && len(facts.Nodes) > p.plan.Target || slices.ContainsFunc(facts.Pods, func(pod scaling.Pod) bool { return pod.Refused })
	failures := p.grow(ctx)
	for name, why := range p.plan.Cordon {
		status := &p.claim(name).Status
		if status.Draining = why; why == api.DrainExpiry && status.ReadyAt == nil {
			p.memory.Fail(p.now)
			p.lastFailure = "its contract was about to end before the node was ready: raise nodes.lifetime"
		}
		p.poke(p.key)
	}
	for _, name := range p.plan.Keep {
		p.claim(name).Status.Draining = ""
	}
	for _, pod := range p.plan.Evict {
		failures = errors.Join(failures, p.evict(ctx, pod))
	}
	for _, name := range p.plan.Release {
		failures = errors.Join(failures, p.release(ctx, p.claim(name)))
	}
	return failures
}

func (p *pass) grow(ctx context.Context) error {
	if p.plan.Missing == 0 {
		return nil
	}
	if _, p.waiting = p.requester(ctx); errors.Is(p.waiting, errNoRequester) {
		return nil
	} else if p.waiting != nil {
		return p.waiting
	}
	for _, size := range p.plan.Add[:min(len(p.plan.Add), max(p.maxClaims()-len(p.claims), 0))] {
		name, err := p.nextName(ctx)
		if err != nil {
			return err
		}
		claim := p.newClaim(name)
		claim.Spec.Size = size
		if err := p.add(ctx, claim); err != nil {
			return err
		}
	}
	return nil
}

// evict asks once the cordon is seen to be in place. A disruption budget that refuses calls a scale-in off, and only delays an expiry.
func (p *pass) evict(ctx context.Context, pod scaling.Pod) error {
	claim := p.claim(pod.Node)
	if claim.Status.Draining == "" || !p.view.Nodes[pod.Node].Cordoned {
		return nil
	}
	err := p.write(ctx, "evict the pod "+pod.Name, func(ctx context.Context) error {
		eviction := &policy.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}, DeleteOptions: metav1.NewPreconditionDeleteOptions(pod.UID)}
		return p.tenant.client.PolicyV1().RESTClient().Post().AbsPath("/api/v1").Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
			SubResource("eviction").Body(eviction).MaxRetries(0).Do(ctx).Error()
	})
	if err != nil && claim.Status.Draining == api.DrainScaleIn {
		p.log.Info("keeping a node, since a pod cannot leave it", "node", claim.Name, "err", err)
		claim.Status.Draining = ""
		p.memory.Refuse(p.now)
	}
	if apierrors.IsTooManyRequests(err) {
		return nil
	}
	return err
}

// release deletes the claim of a drained node, after a last look that goes past every cache.
func (p *pass) release(ctx context.Context, claim *api.NodeClaim) error {
	if node, listed := p.view.Nodes[claim.Name]; listed && (claim.Status.ExpiresAt == nil || p.now.Before(claim.Status.ExpiresAt.Time)) {
		if !node.Cordoned {
			return nil
		}
		pods, err := p.tenant.client.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", claim.Name).String()})
		if err != nil {
			return fmt.Errorf("look at the pods of %s: %w", claim.Name, err)
		}
		for i := range pods.Items {
			if pod, ok := view.Unfinished(&pods.Items[i]); ok && pod.Holds(p.now) {
				return nil
			}
		}
	}
	p.log.Info("releasing a node", "node", claim.Name, "why", claim.Status.Draining)
	return p.drop(ctx, claim)
}
