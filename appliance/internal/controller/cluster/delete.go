//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"time"

	clientretry "k8s.io/client-go/util/retry"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/lifecycle"
)

// A deleter destroys a deleted cluster's instance, and then lets its object go.
type deleter struct {
	drainingSince, failingSince, retryAt time.Time
	failures                             int
	// begun is true once the status says that no request is served any more, and finished once the data is gone.
	begun, finished bool
}

func (t *deleter) tearDown(ctx context.Context, s *scope, d lifecycle.Decision) error {
	if delay := time.Until(t.retryAt); delay > 0 {
		s.status.requeue(delay)
		return nil
	}
	if !t.begun {
		if !t.mayDestroy(s, d) {
			return nil
		}
		s.status.report(d, "removing the nodes, the control plane and the data")
		s.status.set(api.ConditionTenantPathShut, true, d.Reason, "")
		s.status.set(api.ConditionTeardownBlocked, false, d.Reason, "")
		if err := s.save(ctx); err != nil {
			return err
		}
		t.begun = true
	}
	waiting, err := waitForNodes(ctx, s, d)
	if waiting {
		return nil
	}
	if err == nil {
		err = destroy(ctx, s)
	}
	if err != nil {
		t.scheduleRetry(s, d, err)
		return nil
	}
	s.hosted.Log.Info("the cluster is deleted")
	t.finished, s.status.final = true, true
	return clientretry.RetryOnConflict(clientretry.DefaultRetry, func() error {
		var latest api.Cluster
		if err := s.options.Objects.Get(ctx, s.hosted.Key, &latest); err != nil {
			return err
		}
		return controller.RemoveFinalizer(ctx, s.options.Objects, &latest, lifecycle.Finalizer)
	})
}

// mayDestroy says in the status what the teardown waits for, if it must wait.
func (t *deleter) mayDestroy(s *scope, d lifecycle.Decision) bool {
	t.drainingSince = cmp.Or(t.drainingSince, time.Now())
	facts := lifecycle.TeardownFacts{
		Now: s.options.Clock.Now(), NodeExpiry: s.cluster.Status.NodeExpiry, Reachable: s.status.isTrue(api.ConditionReachable),
		Drained: s.proxy.Traffic().InFlight == 0, Draining: time.Since(t.drainingSince),
	}
	may, blocked := facts.MayDestroy()
	switch {
	case blocked != "":
		message := "requests are still in flight, so nothing is destroyed yet"
		if blocked == api.ReasonSessionCapRefuses {
			message = "a node's session ends too soon, or at an unknown time, so nothing is destroyed yet"
		}
		s.status.report(d, message)
		s.status.set(api.ConditionReachable, facts.Reachable, d.Reason, "")
		s.status.set(api.ConditionTeardownBlocked, true, blocked, message)
		s.status.requeue(retryInterval)
	case !may:
		s.status.report(d, draining)
		s.status.requeue(drainInterval)
	}
	return may
}

func destroy(ctx context.Context, s *scope) error {
	if err := s.hosted.Release(); err != nil {
		return err
	}
	s.hosted.Publish(ctx, registry.Event{Kind: registry.Destroying})
	if err := errors.Join(s.options.Backups.Remove(s.cluster.HostLabel()), forgetManifests(ctx, s)); err != nil {
		return err
	}
	if err := s.options.Host.Destroy(ctx, s.instance.ID); err != nil {
		return err
	}
	s.hosted.limiter.Tally.Forget(s.instance.ID)
	return nil
}

func (t *deleter) scheduleRetry(s *scope, d lifecycle.Decision, err error) {
	t.failures++
	delay := lifecycle.TeardownDelay(t.failures)
	t.failingSince, t.retryAt = cmp.Or(t.failingSince, time.Now()), time.Now().Add(delay)
	s.status.requeue(delay)
	s.hosted.Log.Warn("a step of the teardown failed", "err", err, "retryIn", delay)
	s.status.report(d, err.Error())
	if time.Since(t.failingSince) >= lifecycle.FailingAfter {
		s.status.set(api.ConditionTeardownBlocked, true, api.ReasonTeardownStepFailing, err.Error())
	}
}
