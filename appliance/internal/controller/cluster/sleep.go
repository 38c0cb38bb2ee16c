//go:build linux

package cluster

import (
	"context"
	"errors"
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
	// parkInterval is how often a cluster that gives up its nodes is looked at.
	parkInterval = time.Second / 2
)

// A sleeper stops an idle cluster's processes until its next request.
type sleeper struct {
	// busyAt is when the cluster last had work, or could not be asked.
	busyAt time.Time
	// wanted is set by the API proxy when it queues a request, and for a visitor.
	wanted atomic.Bool
	// parkedAt is when the cluster began to give up its nodes, or zero. nodesMemory is what its local nodes had then.
	parkedAt    time.Time
	nodesMemory int64
}

func (z *sleeper) wake(enqueue func()) {
	if !z.wanted.Swap(true) {
		enqueue()
	}
}

func readWork(ctx context.Context, s *scope) (kube.Work, error) {
	if pending := lifecycle.NodesNeedCluster(s.cluster); pending != "" {
		return kube.Work{Pending: pending}, nil
	} else if applying(s.cluster) {
		return kube.Work{Pending: "its manifests are being applied"}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, workTimeout)
	defer cancel()
	return s.instance.State().API.Work(ctx, time.Now(), s.cluster.Spec.SleepWorkloads)
}

// lastUse returns when a client or a visitor last had anything open.
func lastUse(s *scope) time.Time {
	request, visit := s.proxy.Traffic().LastActive, s.hosted.Visits.Last()
	if visit.After(request) {
		return visit
	}
	return request
}

func (z *sleeper) sleepIfIdle(ctx context.Context, s *scope) error {
	idleTime, used, parked := s.cluster.IdleTime(), lastUse(s), !z.parkedAt.IsZero()
	if parked && (used.After(z.parkedAt) || !s.cluster.Spec.SleepWorkloads) {
		z.unpark(s)
		parked = false
	}
	if left := lifecycle.UntilIdle(time.Now(), used, z.busyAt, idleTime); !parked && (idleTime == 0 || left > 0) {
		if idleTime > 0 {
			s.status.requeue(left)
		}
		return nil
	}
	work, err := readWork(ctx, s)
	if err != nil {
		s.hosted.Log.Warn("the cluster stays awake", "err", err)
		work.Pending = "its work cannot be read"
	}
	z.wanted.Store(false)
	switch {
	case lifecycle.StaysAwake(time.Now(), work.Pending, work.Next):
	case s.cluster.Spec.SleepWorkloads && (!parked || s.cluster.Status.Nodes.Claims > 0 || work.Nodes > 0):
		z.park(s, used)
		return nil
	case s.proxy.PauseIfIdle(used, wakingUp):
		return z.fallAsleep(s, work)
	}
	z.unpark(s)
	z.busyAt = time.Now()
	s.status.requeue(idleTime)
	return nil
}

// park has the cluster give up its nodes, unless it is used after a moment.
func (z *sleeper) park(s *scope, since time.Time) {
	if z.parkedAt.IsZero() {
		z.parkedAt, z.nodesMemory = since, s.options.Nodes.LocalMemory(s.instance.ID)
		s.hosted.Visits.SetParked(true)
		s.options.Nodes.Park(s.instance.ID, true)
	}
	s.status.requeue(parkInterval)
}

func (z *sleeper) unpark(s *scope) {
	if !z.parkedAt.IsZero() {
		z.parkedAt = time.Time{}
		s.options.Nodes.Park(s.instance.ID, false)
		s.hosted.Visits.SetParked(false)
	}
}

// sleepNow is what a user asks for. It also ends open watches. A cluster with workloads only begins to fall asleep.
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
	if s.cluster.Spec.SleepWorkloads {
		// The nodes need the proxy, and opening it counts as a use.
		admitTenant(ctx, s)
		z.park(s, time.Now())
		return nil
	}
	return z.fallAsleep(s, work)
}

var errFallingAsleep = errors.New("the cluster is giving up its nodes")

// awaitSleep returns nil once a cluster that was asked to sleep does.
func (z *sleeper) awaitSleep(s *scope) error {
	switch {
	case s.cluster.Status.Phase == api.PhaseSleeping:
		return nil
	case !z.parkedAt.IsZero():
		return errFallingAsleep
	}
	return refusal.New(http.StatusConflict, "cluster %s stays awake, since a client, a visitor or new work has come meanwhile: try again", s.cluster.Name)
}

// fallAsleep stops the processes before the status says Sleeping. A crash in between only wakes the cluster.
func (z *sleeper) fallAsleep(s *scope, work kube.Work) error {
	err := stayAsleep(s, lifecycle.Decide(lifecycle.Facts{Running: true, Asleep: true}))
	s.cluster.Status.WakeAt, s.cluster.Status.WakeBytes = lifecycle.WakeAt(work.Next), z.nodesMemory
	z.unpark(s)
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
