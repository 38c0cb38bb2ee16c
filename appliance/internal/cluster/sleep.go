//go:build linux

package cluster

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

const (
	// wakeLead is how long before a CronJob's time its cluster starts.
	wakeLead    = 15 * time.Second
	workTimeout = 20 * time.Second
	wakingUp    = "the cluster is waking up"
)

// A sleepTimer remembers when a cluster last had work, or could not be asked.
type sleepTimer struct{ busyAt time.Time }

func (p *pass) work(ctx context.Context) (kube.Work, error) {
	if pending := p.nodesPending(); pending != "" {
		return kube.Work{Pending: pending}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, workTimeout)
	defer cancel()
	return p.in.plane.access.Work(ctx, time.Now())
}

func (p *pass) sleepIfIdle(ctx context.Context) error {
	if p.cluster.Spec.SleepAfter == nil {
		return nil
	}
	in, sleepAfter := p.in, p.cluster.Spec.SleepAfter.Duration
	lastActive := in.traffic().LastActive
	if left := sleepAfter - min(time.Since(lastActive), time.Since(in.sleep.busyAt)); left > 0 {
		p.after(left)
		return nil
	}
	work, err := p.work(ctx)
	if err != nil {
		in.log.Warn("the cluster stays awake", "err", err)
		work.Pending = "its work cannot be read"
	}
	soon := !work.Next.IsZero() && time.Until(work.Next) < 2*wakeLead
	in.wanted.Store(false)
	if work.Pending != "" || soon || !in.front.HoldIfIdle(lastActive, wakingUp) {
		in.sleep.busyAt = time.Now()
		p.after(sleepAfter)
		return nil
	}
	return p.fallAsleep(work)
}

// Sleep puts a cluster to sleep now and ends its open watches. It fails if the cluster has work to do.
func (r *Reconciler) Sleep(ctx context.Context, key types.NamespacedName) error {
	return r.ask(ctx, key, func(ctx context.Context, p *pass) error {
		in := p.in
		switch phase := p.cluster.Status.Phase; {
		case phase == api.PhaseSleeping:
			return nil
		case phase != api.PhaseReady || !in.traffic().Open || !p.cluster.IsRunning() || p.cluster.DeletionTimestamp != nil:
			return refusal("cluster %s is %s, and only a Ready one can be put to sleep", key.Name, phase)
		}
		if in.roll != nil {
			return refusal("cluster %s is being upgraded: try again when that is done", key.Name)
		}
		idle := func() (kube.Work, error) {
			work, err := p.work(ctx)
			if err == nil && work.Pending != "" {
				err = refusal("cluster %s cannot sleep, since %s: remove that, or stop the cluster", key.Name, work.Pending)
			}
			return work, err
		}
		// The first look spares the watches of a busy cluster, and the second sees what the last requests wrote.
		if _, err := idle(); err != nil {
			return err
		}
		in.wanted.Store(false)
		in.front.Hold(wakingUp)
		in.front.Drain(lifecycle.PathTimeout)
		for in.traffic().InFlight > 0 && ctx.Err() == nil {
			time.Sleep(drainInterval / 5)
		}
		work, err := idle()
		if err != nil {
			return err // the rest of the pass opens the front again
		}
		return p.fallAsleep(work)
	})
}

// fallAsleep stops the members before it says Sleeping. A crash in between only wakes the cluster.
func (p *pass) fallAsleep(work kube.Work) error {
	err := p.rest(lifecycle.Decide(lifecycle.Facts{Running: true, Asleep: true}))
	if !work.Next.IsZero() {
		p.cluster.Status.WakeAt = new(metav1.NewTime(work.Next.Add(-wakeLead)))
	}
	// A request may have arrived meanwhile.
	p.after(0)
	return err
}

func (p *pass) rest(d lifecycle.Decision) error {
	in := p.in
	in.withFront(func(f *front.Front) { f.Hold(wakingUp) })
	if in.front != nil {
		in.attempts = attempts{}
	}
	if err := in.stop(); err != nil {
		return fmt.Errorf("go to sleep: %w", err)
	}
	p.report(d, "the next request wakes it")
	p.interruptUpgrade(d)
	if wakeAt := p.cluster.Status.WakeAt; wakeAt != nil {
		p.after(time.Until(wakeAt.Time))
	}
	return nil
}
