//go:build linux

package cluster

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/refusal"
)

const (
	workTimeout = 20 * time.Second
	wakingUp    = "the cluster is waking up"
)

// A sleeper stops an idle cluster's processes until its next request.
type sleeper struct {
	// busyAt is when the cluster last had work, or could not be asked.
	busyAt time.Time
	// wanted is set by the API proxy when it queues a request.
	wanted atomic.Bool
}

func (z *sleeper) wake(enqueue func()) {
	if !z.wanted.Swap(true) {
		enqueue()
	}
}

func readWork(ctx context.Context, s *scope) (kube.Work, error) {
	if pending := lifecycle.NodesNeedCluster(s.cluster); pending != "" {
		return kube.Work{Pending: pending}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, workTimeout)
	defer cancel()
	return s.instance.State().API.Work(ctx, time.Now())
}

func (z *sleeper) sleepIfIdle(ctx context.Context, s *scope) error {
	if s.cluster.Spec.SleepAfter == nil {
		return nil
	}
	sleepAfter, lastRequest := s.cluster.Spec.SleepAfter.Duration, s.proxy.Traffic().LastActive
	if left := lifecycle.UntilIdle(time.Now(), lastRequest, z.busyAt, sleepAfter); left > 0 {
		s.status.requeue(left)
		return nil
	}
	work, err := readWork(ctx, s)
	if err != nil {
		s.hosted.Log.Warn("the cluster stays awake", "err", err)
		work.Pending = "its work cannot be read"
	}
	z.wanted.Store(false)
	if lifecycle.StaysAwake(time.Now(), work.Pending, work.Next) || !s.proxy.PauseIfIdle(lastRequest, wakingUp) {
		z.busyAt = time.Now()
		s.status.requeue(sleepAfter)
		return nil
	}
	return fallAsleep(s, work)
}

// sleepNow is what a user asks for. It also ends open watches.
func (z *sleeper) sleepNow(ctx context.Context, s *scope) error {
	if s.cluster.Status.Phase == api.PhaseSleeping {
		return nil
	}
	serving := s.proxy.Traffic().Open && s.instance.State().API != nil
	if err := lifecycle.CheckSleepRequest(s.cluster, serving, s.instance.Rollout() != nil); err != nil {
		return err
	}
	checkIdle := func() (kube.Work, error) {
		work, err := readWork(ctx, s)
		if err == nil && work.Pending != "" {
			err = refusal.New(http.StatusConflict, "cluster %s cannot sleep, since %s: remove that, or stop the cluster", s.cluster.Name, work.Pending)
		}
		return work, err
	}
	// The first check leaves a busy cluster's watches open, and the second sees what the last requests wrote.
	if _, err := checkIdle(); err != nil {
		return err
	}
	z.wanted.Store(false)
	s.proxy.Pause(wakingUp)
	s.proxy.Drain(lifecycle.DrainTimeout)
	for s.proxy.Traffic().InFlight > 0 && ctx.Err() == nil {
		time.Sleep(drainInterval / 5)
	}
	work, err := checkIdle()
	if err != nil {
		return err // the rest of the reconcile opens the proxy again
	}
	return fallAsleep(s, work)
}

// fallAsleep stops the processes before the status says Sleeping. A crash in between only wakes the cluster.
func fallAsleep(s *scope, work kube.Work) error {
	err := stayAsleep(s, lifecycle.Decide(lifecycle.Facts{Running: true, Asleep: true}))
	s.cluster.Status.WakeAt = lifecycle.WakeAt(work.Next)
	// A request may have arrived meanwhile.
	s.status.requeue(0)
	return err
}

func stayAsleep(s *scope, d lifecycle.Decision) error {
	h := s.hosted
	s.proxy.Pause(wakingUp)
	if err := h.Stop(); err != nil {
		return fmt.Errorf("go to sleep: %w", err)
	}
	s.status.report(d, "the next request wakes it")
	if h.Endpoint.Listening() != nil {
		h.startup.attempts = lifecycle.Attempts{}
	} else if cause := h.startup.attempts.Cause; cause != nil {
		s.status.set(api.ConditionReachable, false, api.ReasonFrontClosed, "no request can wake it: "+cause.Error())
	}
	interruptUpgrade(s, d)
	if wakeAt := s.cluster.Status.WakeAt; wakeAt != nil {
		s.status.requeue(time.Until(wakeAt.Time))
	}
	return nil
}
