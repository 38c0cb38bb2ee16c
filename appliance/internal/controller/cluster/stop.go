//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/lifecycle"
)

const (
	// drainInterval is how often the API proxy is looked at while its last requests end.
	drainInterval = 100 * time.Millisecond
	// releaseInterval is how often a cluster that waits for its nodes to go looks at them.
	releaseInterval = time.Second
	draining        = "waiting for requests in flight to end"
)

func stoppedMessage(cluster *api.Cluster) string {
	return fmt.Sprintf("the cluster is stopped: `berth cluster start %s` starts it", cluster.Name)
}

func drain(s *scope, d lifecycle.Decision) {
	s.refuse(stoppedMessage(s.cluster))
	s.status.report(d, draining)
	s.status.requeue(drainInterval)
}

// stop records that no request is served any more, stops the processes, releases the nodes, and only then says Stopped.
func stop(ctx context.Context, s *scope, d lifecycle.Decision) error {
	s.refuse(stoppedMessage(s.cluster))
	stopping := lifecycle.Decision{Phase: d.Phase, Reason: api.ReasonAwaitTenantPathShut}
	if !s.status.isTrue(api.ConditionTenantPathShut) {
		s.status.set(api.ConditionTenantPathShut, true, api.ReasonStopped, "")
		s.status.report(stopping, "stopping the control plane")
		if err := s.save(ctx); err != nil {
			return err
		}
	}
	if err := s.hosted.Stop(); err != nil {
		return err
	}
	if s.cluster.Condition(api.ConditionReady).Reason != d.Reason {
		if waiting, err := waitForNodes(ctx, s, stopping); waiting || err != nil {
			return err
		}
	}
	s.status.report(d, stoppedMessage(s.cluster))
	return nil
}

// waitForNodes reports whether nodes are still to be released, and then says so in the status.
func waitForNodes(ctx context.Context, s *scope, d lifecycle.Decision) (bool, error) {
	left, err := s.options.Nodes.Unreleased(ctx, s.cluster)
	if summary := s.options.Nodes.Summary(s.instance.ID); left > 0 && summary != nil && summary.ReleaseError != "" {
		s.status.report(d, "releasing its nodes: "+summary.ReleaseError)
		return false, errors.New("release the nodes: " + summary.ReleaseError)
	}
	if left > 0 {
		s.status.report(d, fmt.Sprintf("releasing its nodes, with %d to go", left))
		s.status.requeue(releaseInterval)
	}
	return left > 0, err
}

// shutDown stops a cluster with the daemon, and leaves a status that does not say it is serving.
func shutDown(ctx context.Context, options *Options, h *hosted) error {
	h.lease.stopWatching()
	if err := h.Release(); err != nil || !h.lease.valid() {
		return err
	}
	cluster := new(api.Cluster)
	if err := options.Objects.Get(ctx, h.Key, cluster); err != nil {
		return client.IgnoreNotFound(err)
	}
	s := newScope(options, h, cluster)
	if s.status.isTrue(api.ConditionReady) {
		stopped := lifecycle.Decision{Phase: api.PhaseInitializing, Reason: api.ReasonInitializing}
		s.status.report(stopped, "the daemon has stopped")
		interruptUpgrade(s, stopped)
	}
	return s.save(ctx)
}
