//go:build linux

package controlplane

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/sleep"
)

const (
	warmTimeout = 10 * time.Second
	// retireGrace is what the old apiserver gets to finish its requests, and again to end its watches.
	retireGrace = 5 * time.Second
	// arrivalTime lets a watch that was forwarded just before a swap reach the old apiserver.
	arrivalTime  = 250 * time.Millisecond
	busyInterval = 100 * time.Millisecond
)

// Rollout moves a serving instance to its other slot. Its owner records which slot is the instance's before it calls Swap,
// so a crash before that ends on the old slot, and a crash after it on the new.
type Rollout struct {
	// launcher has the slot that does not serve: the new one until the swap, and then the old.
	launcher
	stage lifecycle.Stage
	// Backup is the file that the first stage wrote, if any. It may be read once that has ended.
	Backup string
	// ControllersStoppedAt is set by StartControllers.
	ControllersStoppedAt time.Time
}

// BeginRollout starts the apiserver of spec's version in the other slot. If backUp is set, it runs first.
func (in *Instance) BeginRollout(spec Spec, backUp func(context.Context) (file string, err error)) error {
	cfg := in.Configured()
	limits := limitsOf(cfg, nil)
	limits.Memory, limits.Processes = 2*limits.Memory, 2*limits.Processes
	if err := in.limit(limits); err != nil {
		return err
	}
	r, store := &Rollout{launcher: launcher{in: in, slot: newSlot(in.active.Other()), spec: spec, cfg: cfg}, stage: lifecycle.StartingAPIServer}, in.store
	in.rollout, r.mayHost = r, in.Health.Crashes.FailingController(time.Now()) == ""
	r.run("starting", in.changed, func(ctx context.Context) (err error) {
		// The backup may take long, so it comes before the turn.
		if backUp != nil {
			r.announce("backing the cluster up")
			if r.Backup, err = backUp(ctx); err != nil {
				return fmt.Errorf("the backup that a new minor version needs failed: %w", err)
			}
		}
		return r.startNewAPIServer(ctx, store)
	})
	return nil
}

// Rollout returns nil unless one is in progress.
func (in *Instance) Rollout() *Rollout { return in.rollout }

// CancelRollout ends the slot that does not serve.
func (in *Instance) CancelRollout() {
	if r := in.rollout; r != nil {
		r.cancelAndWait()
		r.slot.close()
		in.rollout, in.active.controllersMoved = nil, false
	}
}

func (r *Rollout) startNewAPIServer(ctx context.Context, store Store) error {
	ticket := r.in.host.Queue.Join()
	defer ticket.Leave()
	if err := r.waitForTurn(ctx, ticket, store); err != nil {
		return err
	}
	r.announce("starting kube-apiserver in slot " + r.slot.Config().Slot)
	// Both slots read the same identity files, and the probes trust no other authority.
	if err := r.slot.Verify(r.in.Identity); err != nil {
		return err
	}
	if err := r.slot.renew(r.cfg); err != nil {
		return err
	}
	return r.timed(ctx, func(ctx context.Context) error {
		if err := r.startAPIServer(ctx); err != nil {
			return err
		}
		warming, cancel := context.WithTimeout(ctx, warmTimeout)
		defer cancel()
		r.slot.api.Warm(warming)
		return r.slot.api.CheckVersion(ctx, r.spec.Version)
	})
}

// State has no side effects. That of a nil rollout is at the stage NoRollout.
func (r *Rollout) State() lifecycle.Rollout {
	if r == nil {
		return lifecycle.Rollout{}
	}
	state := lifecycle.Rollout{Stage: r.stage, Slot: r.slot.Config().Slot, Progress: *r.step.Load(), Done: r.ended()}
	if state.Done {
		state.Err, state.Complete = r.err, len(r.slot.running()) == len(kube.Members())
	}
	return state
}

// LogDir returns where the slot that does not serve has its logs.
func (r *Rollout) LogDir() string { return filepath.Dir(r.slot.Config().Log(kube.APIServer)) }

// StartControllers stops the old controller-manager and scheduler, and then starts the new ones.
func (r *Rollout) StartControllers() {
	r.stage, r.ControllersStoppedAt, r.in.active.controllersMoved = lifecycle.StartingControllers, time.Now(), true
	r.in.active.stop(controllers()...)
	r.run("starting kube-controller-manager and kube-scheduler", r.in.changed, func(ctx context.Context) error { return r.timed(ctx, r.startControllers) })
}

// Swap makes the new slot the one that serves. It needs no pause, since both apiservers are ready and have one store.
// The owner then sends its requests there, and calls StopOldSlot.
func (r *Rollout) Swap() {
	r.in.active, r.slot = r.slot, r.in.active
	r.in.active.checked = true
	r.in.active.probe.passed()
}

// StopOldSlot lets the old apiserver finish its requests first. busy reports whether the one at an address still has any.
func (r *Rollout) StopOldSlot(busy func(address string) bool) {
	r.stage = lifecycle.StoppingOldSlot
	r.run("", r.in.changed, func(ctx context.Context) error {
		defer r.slot.close()
		address := r.slot.api.Transports().Address
		for began := time.Now(); time.Since(began) < arrivalTime || busy(address) && time.Since(began) < retireGrace; {
			if !sleep.For(ctx, busyInterval) {
				return nil
			}
		}
		return r.slot.processes[kube.APIServer].Stop(unix.SIGTERM, retireGrace)
	})
}

// RollBack ends the new slot, and gives the old one, which runs spec, its controllers back.
func (r *Rollout) RollBack(ctx context.Context, spec Spec) error {
	moved := r.in.active.controllersMoved
	r.in.CancelRollout()
	if moved {
		return r.in.Health.restartControllers(ctx, spec)
	}
	return nil
}
