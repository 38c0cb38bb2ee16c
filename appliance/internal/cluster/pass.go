//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

const (
	probeInterval = 2 * time.Second
	// drainInterval is how often a front is looked at while its last requests end.
	drainInterval = 100 * time.Millisecond
)

// A pass is one look at one cluster.
type pass struct {
	*Reconciler
	cluster *api.Cluster
	// saved is the cluster as the control API has it.
	saved  *api.Cluster
	in     *instance
	holder ha.Holder
	// spare is the one that a new cluster has claimed, until its instance has inherited that.
	spare *instance
	// denied is true if the cluster's owner was revoked.
	denied bool
	// storedQuota bounds the bytes in all of the owner's clusters.
	storedQuota int64
	// gatewayMissing is true if the cluster names a gateway that does not exist.
	gatewayMissing bool
	// again is when the next pass is due at the latest, or zero.
	again time.Duration
}

func (p *pass) after(delay time.Duration) {
	if delay = max(delay, time.Millisecond); p.again == 0 || delay < p.again {
		p.again = delay
	}
}

func (p *pass) run(ctx context.Context) error {
	if p.elsewhere() {
		return p.follow(ctx)
	}
	if expired, err := p.expire(ctx); expired || err != nil {
		return err
	}
	p.describeNodes()
	facts, err := p.gather(ctx)
	if err != nil {
		return err
	}
	err = p.act(ctx, lifecycle.Decide(facts))
	p.rotateLogs()
	return errors.Join(err, p.save(ctx), p.recordDefinition(ctx))
}

// expire deletes a cluster whose deleteAfter has passed.
func (p *pass) expire(ctx context.Context) (bool, error) {
	if p.cluster.Spec.DeleteAfter == nil || p.cluster.DeletionTimestamp != nil {
		return false, nil
	}
	if left := p.cluster.CreationTimestamp.Add(p.cluster.Spec.DeleteAfter.Duration).Sub(p.Clock.Now()); left > 0 {
		p.after(left)
		return false, nil
	}
	p.in.log.Info("deleting the cluster, since its deleteAfter has passed")
	return true, p.Objects.Delete(ctx, p.cluster, client.Preconditions{UID: &p.cluster.UID})
}

func (p *pass) gather(ctx context.Context) (lifecycle.Facts, error) {
	in, ready := p.in, p.cluster.Condition(api.ConditionReady)
	if p.cluster.DeletionTimestamp != nil {
		// A front that refuses everyone has followed every revocation.
		p.refuse(beingDeleted)
		p.acknowledgeRecords(ctx)
		return lifecycle.Facts{Deleted: true}, nil
	}
	if in.generation != p.cluster.Generation {
		in.generation, in.attempts = p.cluster.Generation, attempts{}
		p.leaveLowMemory()
	}
	current := ready.ObservedGeneration == p.cluster.Generation
	// Members that hang get a fresh start with the new window. So do those of a slot that is not the recorded one.
	strayed := in.start == nil && in.roll == nil && in.plane.Network != nil && in.plane.Slot != p.cluster.Status.Slot
	if ready.Reason == api.ReasonInitTimeout && !current || strayed {
		if err := in.stop(); err != nil {
			return lifecycle.Facts{}, err
		}
	}
	p.collectStart()
	p.collectCrashes()
	if err := p.prepare(ctx); err != nil {
		if p.fail(err); !errors.Is(err, kube.ErrMismatch) {
			p.after(probeInterval)
		}
	}
	if err := errors.Join(p.readDeny(ctx), p.readRecords(ctx), p.readQuota(ctx)); err != nil {
		return lifecycle.Facts{}, err
	}
	p.acknowledgeRecords(ctx)
	if p.Disk.Full() {
		in.attempts.excuse()
	}
	p.excuseUnwritable()
	traffic := in.traffic()
	facts := lifecycle.Facts{
		Running:   p.cluster.IsRunning(),
		PathShut:  !traffic.Open && traffic.InFlight == 0,
		Halted:    p.isTrue(api.ConditionIdentityVerificationFailed),
		Asleep:    ready.Reason == api.ReasonSleeping && current,
		Wanted:    in.wanted.Load() || p.cluster.Status.WakeAt != nil && time.Until(p.cluster.Status.WakeAt.Time) <= 0,
		WasReady:  in.served && (ready.Reason == api.ReasonServing || ready.Reason == api.ReasonMembersUnhealthy),
		Down:      in.start != nil || len(in.plane.down()) > 0,
		Revoking:  p.isTrue(api.ConditionRevocationPending),
		TimedOut:  ready.Reason == api.ReasonInitTimeout && current || p.windowLeft() <= 0,
		LowMemory: in.health.lowMemory != nil,
	}
	if facts.Running && !facts.Halted && !facts.Down {
		facts.Answers = p.probe(ctx)
		facts.Hung = p.apiServerHangs()
	}
	return facts, nil
}

// fail notes why the cluster does not come up. An identity that does not check out halts it.
func (p *pass) fail(err error) {
	if errors.Is(err, kube.ErrMismatch) {
		message := fmt.Sprintf("%v; `berth cluster repair %s` restores the files from the vault", err, p.cluster.Name)
		p.setCondition(api.ConditionIdentityVerificationFailed, true, "Mismatch", message)
		return
	}
	if cause := p.in.attempts.cause; cause == nil || cause.Error() != err.Error() {
		p.in.log.Error("the cluster cannot start", "err", err)
	}
	p.in.attempts.cause = err
}

func (p *pass) act(ctx context.Context, d lifecycle.Decision) error {
	in := p.in
	if d.Step != lifecycle.Serve {
		p.Nodes.Instances.Pause(in.id)
		in.cancelRoll()
		p.interruptUpgrade(d)
	}
	switch d.Step {
	case lifecycle.Teardown:
		return p.tearDown(ctx, d)
	case lifecycle.Shut:
		p.refuse(stoppedMessage(p.cluster))
		p.report(d, "waiting for requests in flight to end")
		p.after(drainInterval)
	case lifecycle.Stop:
		return p.stop(ctx, d)
	case lifecycle.Halt:
		p.refuse("the cluster is halted, since its identity check failed: its operator must repair it")
		err := in.stop()
		in.attempts = attempts{}
		p.report(d, p.cluster.Condition(api.ConditionIdentityVerificationFailed).Message)
		return err
	case lifecycle.Rest:
		return p.rest(d)
	case lifecycle.Start:
		p.beginStart(d)
	case lifecycle.Settle:
		p.hold()
		p.report(d, "removing the revoked owner's credentials")
		p.after(0)
		return p.eraseOwner(ctx, in, p.cluster.Subject())
	case lifecycle.Serve:
		return p.serve(ctx, d)
	case lifecycle.AllowDeletions:
		p.allowDeletions(d)
	case lifecycle.KillAPIServer:
		p.hold()
		p.endHung(kube.APIServer, in.attempts.cause)
		in.attempts.since, in.attempts.cause = time.Time{}, nil
		p.report(d, "restarting kube-apiserver, which does not answer")
		p.after(0)
	case lifecycle.Park:
		p.park(d)
		if in.plane.store != nil {
			p.limitStore()
		}
	case lifecycle.Probe:
		p.hold()
		p.openWindow()
		p.report(d, fmt.Sprint(in.attempts.cause))
		p.after(min(probeInterval, p.windowLeft()))
	}
	return nil
}

func stoppedMessage(cluster *api.Cluster) string {
	return fmt.Sprintf("the cluster is stopped: `berth cluster start %s` starts it", cluster.Name)
}

func (p *pass) refuse(reason string) {
	p.in.withFront(func(f *front.Front) {
		f.Refuse(reason)
		f.Drain(lifecycle.PathTimeout - time.Second) // ending a request takes a moment too
	})
}

func (p *pass) hold() {
	p.in.withFront(func(f *front.Front) {
		if p.in.start.starved() {
			f.Queue("the cluster is " + waitingForMemory)
		} else {
			f.Hold("the cluster is starting")
		}
	})
	p.setCondition(api.ConditionTenantPathShut, false, "Running", "")
}

// stop records that the path is shut, stops the members, releases the nodes, and only then says Stopped.
func (p *pass) stop(ctx context.Context, d lifecycle.Decision) error {
	p.refuse(stoppedMessage(p.cluster))
	if !p.isTrue(api.ConditionTenantPathShut) {
		p.setCondition(api.ConditionTenantPathShut, true, api.ReasonStopped, "")
		p.report(lifecycle.Decision{Phase: d.Phase, Reason: api.ReasonAwaitTenantPathShut}, "stopping the members")
		if err := p.save(ctx); err != nil {
			return err
		}
	}
	if err := p.in.stop(); err != nil {
		return err
	}
	if p.cluster.Condition(api.ConditionReady).Reason != d.Reason {
		if wait, err := p.releasingNodes(ctx, lifecycle.Decision{Phase: d.Phase, Reason: api.ReasonAwaitTenantPathShut}); wait || err != nil {
			return err
		}
	}
	p.report(d, stoppedMessage(p.cluster))
	return nil
}

// shutDown stops a cluster with the daemon, and leaves a status that does not claim it is serving.
func (r *Reconciler) shutDown(ctx context.Context, in *instance) error {
	if err := in.release(); err != nil || in.heldUnder.Load() == nil || !in.held() {
		return err
	}
	cluster := new(api.Cluster)
	if err := r.Objects.Get(ctx, in.key, cluster); err != nil {
		return client.IgnoreNotFound(err)
	}
	p := &pass{Reconciler: r, cluster: cluster, saved: cluster.DeepCopy(), in: in}
	if p.cluster.Condition(api.ConditionReady).Status == metav1.ConditionTrue {
		stopped := lifecycle.Decision{Phase: api.PhaseInitializing, Reason: api.ReasonInitializing}
		p.report(stopped, "the daemon has stopped")
		p.interruptUpgrade(stopped)
	}
	return p.save(ctx)
}
