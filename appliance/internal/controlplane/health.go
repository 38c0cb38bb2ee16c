//go:build linux

package controlplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

const (
	probeTimeout = 10 * time.Second
	// probeValidity is how long a good answer saves asking again.
	probeValidity = 5 * time.Second
	// maxFailedProbes is how many in a row a controller-manager or a scheduler may fail.
	maxFailedProbes = 3
	// reloadInterval is how often the controller-manager and the scheduler read their certificates again.
	reloadInterval  = 5 * time.Minute
	collectInterval = 25 * time.Second
	// busyWrites is how many in a collectInterval make an apiserver collect its garbage by itself.
	busyWrites = 100
)

// probe has the results of asking one slot's processes whether they are ready.
type probe struct {
	ready   bool
	readyAt time.Time
	// silentSince is when the apiserver stopped answering at all, or zero.
	silentSince time.Time
	// failed counts for each of controllers().
	failed [2]int
}

func (p *probe) passed() { p.ready, p.readyAt, p.silentSince = true, time.Now(), time.Time{} }

func (p *probe) silentFor(limit time.Duration) bool {
	return !p.silentSince.IsZero() && time.Since(p.silentSince) >= limit
}

// Health looks after an instance's running processes, and remembers their failures across restarts.
type Health struct {
	Crashes lifecycle.Crashes

	in *Instance
	// oomKills is the cgroup's count as it was last read.
	oomKills  int
	lowMemory *LowMemory
	// retryAt is when controllers that keep failing may next be started.
	retryAt time.Time
}

// reset comes before the cgroup is removed, and its count with it.
func (h *Health) reset() {
	h.oomKills = 0
	h.endLowMemory()
}

// Check renews the certificates that are due, returns nil if the apiserver is ready, and kills controllers that hang. All
// processes must be up. With twice, the apiserver gets a second chance, since a flood of requests can delay an answer.
func (h *Health) Check(ctx context.Context, spec Spec, twice bool) error {
	s := h.in.active
	if time.Since(s.probe.readyAt) < probeValidity {
		return nil
	}
	// This comes first, since an expired certificate would silence the apiserver for good.
	if err := h.renewIfDue(ctx, spec); err != nil {
		h.in.log().Error("cannot renew the certificates", "err", err)
	}
	ask := func() error {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		return s.api.Serves(ctx)
	}
	began, err := time.Now(), ask()
	if err != nil && twice {
		time.Sleep(time.Second)
		err = ask()
	}
	if err == nil {
		s.probe.passed()
		h.killHungControllers(ctx)
		h.retryFailingControllers(ctx, spec)
		return nil
	}
	s.probe.ready, s.probe.silentSince = false, cmp.Or(s.probe.silentSince, began)
	// An apiserver that fails a check, as while its store is away, still answers. A restart would not help it.
	if _, silent := errors.AsType[*url.Error](err); !silent {
		s.probe.silentSince = time.Time{}
	}
	return fmt.Errorf("kube-apiserver is not ready: %w", err)
}

func (h *Health) renewIfDue(ctx context.Context, spec Spec) error {
	s, cfg := h.in.active, h.in.Configured()
	if !s.Due(time.Duration(cfg.Certificates.Lifetime)) {
		return nil
	}
	expiresBeforeReload := s.Left() < 2*reloadInterval
	if err := s.renew(cfg); err != nil || !expiresBeforeReload || s.controllersMoved {
		return err
	}
	return h.restartControllers(ctx, spec)
}

// restartControllers does not wait until they are ready, so the cluster goes on serving.
func (h *Health) restartControllers(ctx context.Context, spec Spec) error {
	l := &launcher{in: h.in, slot: h.in.active, spec: spec, cfg: h.in.Configured(), lowMemory: h.lowMemory}
	if err := l.getPrograms(ctx); err != nil {
		return err
	}
	l.slot.stop(controllers()...)
	return l.startMissing(ctx, controllers()...)
}

func (h *Health) killHungControllers(ctx context.Context) {
	s := h.in.active
	if s.controllersMoved {
		return
	}
	for i, member := range controllers() {
		if !s.alive(member) {
			s.probe.failed[i] = 0
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, probeTimeout/2)
		err := s.api.Probe(ctx, member)
		cancel()
		if s.probe.failed[i]++; err == nil {
			s.probe.failed[i] = 0
		} else if s.probe.failed[i] >= maxFailedProbes {
			s.probe.failed[i] = 0
			h.Kill(member, err)
		}
	}
}

// Kill ends a process that hangs. The next start replaces it.
func (h *Health) Kill(member kube.Member, cause error) {
	h.in.log().Error("killing a control-plane process that does not answer", "process", member, "err", cause)
	h.in.active.stop(member)
	h.addCrash(member, lifecycle.Hung)
}

func (h *Health) addCrash(member kube.Member, cause lifecycle.CrashCause) {
	h.in.host.Metrics.Restarts.WithLabelValues(string(member)).Inc()
	h.Crashes.Add(lifecycle.Crash{At: time.Now(), Member: string(member), Cause: cause})
}

// CollectCrashes records the processes that have ended since the last call, and reports whether it is time for SetLowMemory.
func (h *Health) CollectCrashes() (outOfMemory bool) {
	if h.in.start == nil {
		for _, member := range h.in.active.takeExited() {
			h.addCrash(member, lifecycle.Exited)
		}
		h.judgeControllers()
	}
	before := h.oomKills
	if h.oomKills = h.in.cgroup.OOMKills(); h.oomKills <= before {
		return false
	}
	h.Crashes.Add(lifecycle.Crash{At: time.Now(), Cause: lifecycle.OutOfMemory})
	return h.lowMemory == nil && h.Crashes.KeepsRunningOutOfMemory(time.Now())
}

// RotateLogs reports whether any process runs, and so whether it must be called again.
func (h *Health) RotateLogs() bool {
	running := h.in.State().Running
	for _, member := range running {
		if err := process.RotateLog(h.in.Config().Log(kube.Member(member.Name))); err != nil {
			h.in.log().Warn("a log was not rotated", "err", err)
		}
	}
	return len(running) > 0
}

// CollectGarbage has an idle apiserver give back the memory that it took for speed, if that is due. One that hosts
// its controllers is the built-in program, which sees to that itself.
func (h *Health) CollectGarbage(ctx context.Context) {
	s := h.in.active
	if time.Until(s.collectAt) > 0 || s.hosted(kube.ControllerManager) {
		return
	}
	began, before := time.Now(), s.collectRevision
	if s.collectRevision = h.in.store.Revision(); before > 0 && s.collectRevision-before > busyWrites {
		s.collectAt = began.Add(collectInterval)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if err := s.api.CollectGarbage(ctx); err != nil {
		h.in.log().Debug("the apiserver did not collect its garbage", "err", err)
	}
	// A large heap takes long, and gets no more than a hundredth of the time.
	s.collectAt = time.Now().Add(max(collectInterval, 100*time.Since(began)))
}
