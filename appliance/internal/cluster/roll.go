//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/sleep"
)

const (
	warmTimeout = 10 * time.Second
	// retireGrace is what the old apiserver gets to finish its requests, and again to end its watches.
	retireGrace = 5 * time.Second
	// arrivalTime lets a watch that was passed on just before a swap reach the old apiserver.
	arrivalTime = 250 * time.Millisecond
)

// A roll moves a serving cluster to its idle slot. The status says which slot is the cluster's, so a crash
// before that is written ends on the old one, and a crash after it on the new.
type roll struct {
	// other is the slot that does not serve: the new one until the swap, and then the old.
	other plane
	stage stage
	work  *start
	// backup is the file that the first stage wrote.
	backup string
	// relievedAt is when the old controllers were stopped.
	relievedAt time.Time
}

type stage int

const (
	startingAPIServer stage = iota
	startingControllers
	retiring
)

func (p *pass) beginRoll() error {
	in, limits := p.in, limitsOf(p.Config(), nil)
	limits.Memory, limits.Processes = 2*limits.Memory, 2*limits.Processes
	if err := in.plane.limit(limits); err != nil {
		return err
	}
	r := &roll{other: plane{Plane: in.plane.Idle(), members: map[kube.Member]*process.Process{}}}
	in.roll = r
	// The new apiserver must find room for its default objects, also in a full store.
	p.limitStore()
	r.work = p.aside(&r.other, "starting", r.startAPIServer)
	p.noteUpgrade(api.UpgradeRolling, "starting")
	return nil
}

func (r *roll) startAPIServer(s *start, ctx context.Context) (err error) { //nolint:revive // a start's work has this form
	next, u := s.plane, s.cluster.Status.Upgrade
	// The backup may take long, so it holds no turn.
	if !api.SameMinor(u.From, u.To) {
		s.announce("backing the cluster up")
		if r.backup, err = s.backUpForRoll(ctx); err != nil {
			return fmt.Errorf("the backup that a new minor version needs failed: %w", err)
		}
	}
	done, err := s.awaitTurn(ctx, u.To)
	if err != nil {
		return err
	}
	defer done()
	// Both slots read the same identity files, and the probes trust no other authority.
	s.announce("starting kube-apiserver in slot " + next.Slot)
	if err := next.Verify(next.Identity); err != nil {
		return err
	}
	if err := next.renew(time.Duration(s.cfg.Certificates.Lifetime)); err != nil {
		return err
	}
	return s.within(ctx, func(ctx context.Context) error {
		if err := s.bringUp(ctx, kube.APIServer); err != nil {
			return err
		}
		warming, cancel := context.WithTimeout(ctx, warmTimeout)
		defer cancel()
		next.access.Warm(warming)
		return next.access.CheckVersion(ctx, u.To)
	})
}

func (s *start) startControllers(ctx context.Context) error {
	return s.within(ctx, func(ctx context.Context) error { return s.bringUp(ctx, controllers()...) })
}

// advanceRoll acts on the end of a stage.
func (p *pass) advanceRoll(ctx context.Context) error {
	in, r, status := p.in, p.in.roll, &p.cluster.Status
	switch {
	case r.stage == retiring:
		if r.work.ended() {
			in.roll = nil
		}
	case status.Slot == r.other.Slot:
		// The record was written, though its answer was lost.
		p.swap()
	case p.cluster.Spec.Version != status.Upgrade.To:
		return p.undoRoll(ctx, errors.New("it was called off"))
	case !r.work.ended():
		p.noteUpgrade(api.UpgradeRolling, *r.work.step.Load())
	case r.work.err != nil:
		return p.undoRoll(ctx, r.work.err)
	case r.stage == startingAPIServer:
		status.Upgrade.Backup, in.plane.relieved, r.relievedAt = r.backup, true, time.Now()
		in.plane.stopMembers(controllers()...)
		r.stage, r.work = startingControllers, p.aside(&r.other, "starting kube-controller-manager and kube-scheduler", (*start).startControllers)
	case len(r.other.running()) < len(kube.Members()):
		return p.undoRoll(ctx, errors.New("a member of the new slot ended; its log is in "+filepath.Dir(r.other.Log(kube.APIServer))))
	default:
		return p.commitRoll(ctx)
	}
	return nil
}

// commitRoll records the new slot, and only then turns to it.
func (p *pass) commitRoll(ctx context.Context) error {
	r, status, before := p.in.roll, &p.cluster.Status, p.cluster.Status.DeepCopy()
	u := &status.Upgrade
	status.Slot, status.Version, status.RetainedVersion, u.SwappedAt = r.other.Slot, u.To, u.From, new(metav1.Now())
	message := fmt.Sprintf("slot %s took over after %s, and the controllers changed over in %s",
		status.Slot, time.Since(u.StartedAt.Time).Round(time.Second), time.Since(r.relievedAt).Round(100*time.Millisecond))
	if u.PodsRunning {
		message += ", with pods still running"
	}
	p.noteUpgrade(api.UpgradeObserving, message)
	if err := p.save(ctx); err != nil {
		*status = *before
		return err
	}
	p.swap()
	return nil
}

// swap needs no pause, since both apiservers are ready and have one store.
func (p *pass) swap() {
	in, r := p.in, p.in.roll
	old, next := in.plane, r.other
	next.store, next.limits = old.store, old.limits
	next.checked, next.answeredAt = true, time.Now()
	in.plane, r.other, in.observed = next, old, observation{}
	p.openToTenant()
	if err := p.attachNodes(); err != nil {
		in.log.Error("the cluster's nodes cannot be served", "err", err)
	}
	gate := in.front
	r.stage, r.work = retiring, p.aside(&r.other, "", func(s *start, ctx context.Context) error { return s.plane.retire(ctx, gate) })
}

// retire lets an apiserver that has been swapped out finish what it was given.
func (p *plane) retire(ctx context.Context, gate *front.Front) error {
	defer p.stopSlot()
	for began := time.Now(); time.Since(began) < arrivalTime || gate.Awaits(p.access.Address) && time.Since(began) < retireGrace; {
		if !sleep.For(ctx, drainInterval) {
			return nil
		}
	}
	return p.members[kube.APIServer].Stop(unix.SIGTERM, retireGrace)
}

// undoRoll removes the new slot, and gives the old one its controllers back.
func (p *pass) undoRoll(ctx context.Context, cause error) error {
	relieved := p.in.plane.relieved
	p.in.cancelRoll()
	if p.in.plane.store.Full() && p.cluster.Spec.Version == p.cluster.Status.Upgrade.To {
		cause = fmt.Errorf("%w; the cluster's store is full too, so delete some objects before you try again", cause)
	}
	p.noteUpgrade(api.UpgradeFailed, cause.Error())
	if relieved {
		return p.restartControllers(ctx)
	}
	return nil
}

// cancelRoll ends the slot that does not serve. An upgrade that is still wanted begins anew when the cluster next serves.
func (in *instance) cancelRoll() {
	if in.roll != nil {
		in.roll.work.abandon()
		in.roll.other.stopSlot()
		in.roll, in.plane.relieved = nil, false
	}
}
