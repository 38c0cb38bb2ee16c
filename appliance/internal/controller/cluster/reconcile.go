//go:build linux

package cluster

import (
	"context"
	"errors"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

// maintenanceInterval is how often a cluster with running processes is reconciled at the least.
const maintenanceInterval = 10 * time.Second

// reconcileCluster is one reconcile, once the cluster has been loaded.
func reconcileCluster(ctx context.Context, s *scope, asked batch) (err error) {
	defer func() {
		if err != nil && s.status.changed() {
			asked.notStored(err)
		}
	}()
	if s.placement.Relay {
		asked.perform(ctx, s)
		return relay(ctx, s)
	}
	if err := refuseRevokedOwner(ctx, s); err != nil {
		asked.fail(err)
		return err
	}
	asked.perform(ctx, s)
	if expired, err := deleteIfExpired(ctx, s); expired || err != nil {
		return err
	}
	copyNodeSummary(s)
	if err := prepare(ctx, s); err != nil {
		return err
	}
	err = act(ctx, s, lifecycle.Decide(observe(s)))
	// A cluster that has given up starting may have processes too.
	if s.instance.Health.RotateLogs() {
		s.status.requeue(maintenanceInterval)
	}
	return errors.Join(err, s.save(ctx), recordDefinition(ctx, s))
}

func deleteIfExpired(ctx context.Context, s *scope) (bool, error) {
	c := s.cluster
	if c.Spec.DeleteAfter == nil || c.DeletionTimestamp != nil {
		return false, nil
	}
	if left := c.CreationTimestamp.Add(c.Spec.DeleteAfter.Duration).Sub(s.options.Clock.Now()); left > 0 {
		s.status.requeue(left)
		return false, nil
	}
	s.hosted.Log.Info("deleting the cluster, since its deleteAfter has passed")
	return true, s.options.Objects.Delete(ctx, c, client.Preconditions{UID: &c.UID})
}

// prepare does what is due whichever step comes next: a cluster has its port, its keys and its quota even while it is stopped.
func prepare(ctx context.Context, s *scope) error {
	h := s.hosted
	if s.cluster.DeletionTimestamp != nil {
		// A proxy that refuses everyone has followed every revocation.
		s.refuse("the cluster is being deleted")
		s.options.Placement.Acknowledge(ctx, s.cluster)
		return nil
	}
	s.instance.SetLimits(s.cluster.Spec.Limits)
	noteManifests(s)
	if err := h.startup.collect(s); err != nil {
		return err
	}
	if err := provision(ctx, s); err != nil {
		h.startup.fail(s, err)
		if !errors.Is(err, kube.ErrMismatch) {
			s.status.requeue(retryInterval)
		}
	}
	applyTrust(s)
	h.startup.restartIfOutdated(s)
	if err := errors.Join(trackRevocation(ctx, s), reloadCredentials(ctx, s), readQuota(ctx, s)); err != nil {
		return err
	}
	s.options.Placement.Acknowledge(ctx, s.cluster)
	h.startup.check(ctx, s)
	return nil
}

// observe has no side effects.
func observe(s *scope) lifecycle.Facts {
	c, h, state, traffic := s.cluster, s.hosted, s.instance.State(), s.proxy.Traffic()
	ready := c.Condition(api.ConditionReady)
	current := ready.ObservedGeneration == c.Generation
	return lifecycle.Facts{
		Deleted:    c.DeletionTimestamp != nil,
		Running:    c.IsRunning(),
		Drained:    !traffic.Open && traffic.InFlight == 0,
		Halted:     s.status.isTrue(api.ConditionIdentityVerificationFailed),
		Asleep:     ready.Reason == api.ReasonSleeping && current,
		Wanted:     h.sleep.wanted.Load() || c.Status.WakeAt != nil && time.Until(c.Status.WakeAt.Time) <= 0,
		WasReady:   h.startup.served && (ready.Reason == api.ReasonServing || ready.Reason == api.ReasonMembersUnhealthy),
		Down:       len(state.Down) > 0,
		Ready:      state.Ready,
		Hung:       state.Hung,
		LowMemory:  s.instance.Health.LowMemory() != nil,
		Revoking:   s.status.isTrue(api.ConditionRevocationPending),
		Unwritable: s.unwritable != nil,
		TimedOut:   ready.Reason == api.ReasonInitTimeout && current || h.startup.timeLeft(s) <= 0,
	}
}

// act performs the step of a decision, and puts the decision into the status.
func act(ctx context.Context, s *scope, d lifecycle.Decision) error {
	h := s.hosted
	if d.Step != lifecycle.Serve {
		h.sleep.unpark(s)
		h.Publish(ctx, registry.Event{Kind: registry.Paused, Cluster: s.cluster, Revoked: s.ownerRevoked})
		s.instance.CancelRollout()
		interruptUpgrade(s, d)
	}
	switch d.Step {
	case lifecycle.Start:
		h.startup.start(s, d)
	case lifecycle.WaitForAPIServer:
		h.startup.waitForAPIServer(s, d)
	case lifecycle.KillAPIServer:
		h.startup.killAPIServer(s, d)
	case lifecycle.GiveUp:
		h.startup.giveUp(s, d)
	case lifecycle.EraseOwner:
		return eraseOwner(ctx, s, d)
	case lifecycle.Serve:
		return serve(ctx, s, d)
	case lifecycle.AllowDeletions:
		allowDeletions(s, d)
	case lifecycle.Sleep:
		return stayAsleep(s, d)
	case lifecycle.Halt:
		return halt(s, d)
	case lifecycle.Drain:
		drain(s, d)
	case lifecycle.Stop:
		return stop(ctx, s, d)
	case lifecycle.Teardown:
		return h.deleter.tearDown(ctx, s, d)
	}
	return nil
}
