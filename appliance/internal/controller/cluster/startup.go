//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

// startup brings a cluster's processes up, and keeps trying until its time to start is over.
type startup struct {
	attempts lifecycle.Attempts
	// generation is that of the spec which the attempts were made for.
	generation int64
	// served is false until this daemon has had the cluster Ready. Processes that it has yet to adopt are not lost.
	served bool
	// bootstrapAt is when a bootstrap that failed is tried again.
	bootstrapAt time.Time
}

func (u *startup) timeLeft(s *scope) time.Duration {
	return u.attempts.TimeLeft(time.Now(), time.Duration(s.options.Host.Config().Limits.StartTime))
}

// collect takes in what has happened since the last reconcile: a new spec, the end of a start, and crashes.
func (u *startup) collect(s *scope) error {
	in := s.instance
	if u.generation != s.cluster.Generation {
		u.generation, u.attempts = s.cluster.Generation, lifecycle.Attempts{}
		if in.Health.LowMemory() != nil {
			u.setLowMemory(s, false)
		}
	}
	if lifecycle.MustStopFirst(s.cluster, in.State().Slot, in.Rollout() != nil) {
		if err := s.hosted.Stop(); err != nil {
			return err
		}
	}
	if ended, err := in.CollectStart(); ended {
		u.attempts.Ended(time.Now())
		u.bootstrapAt = time.Time{}
		if err != nil {
			u.fail(s, err)
		}
	}
	if in.Health.CollectCrashes() {
		s.hosted.Log.Error("the cluster keeps running out of memory, so it is restarted to take only deletions")
		u.setLowMemory(s, true)
	}
	return nil
}

// setLowMemory stops the processes for the next reconcile to start. The store, the vault and the nodes' links stay.
func (u *startup) setLowMemory(s *scope, on bool) {
	s.pause()
	s.instance.Health.SetLowMemory(on)
	u.attempts = lifecycle.Attempts{}
	s.status.requeue(0)
}

// fail notes why the cluster does not come up. An identity that does not check out halts it.
func (u *startup) fail(s *scope, err error) {
	if errors.Is(err, kube.ErrMismatch) {
		message := fmt.Sprintf("%v; `berth cluster repair %s` restores the files from the vault", err, s.cluster.Name)
		s.status.set(api.ConditionIdentityVerificationFailed, true, "Mismatch", message)
		return
	}
	if cause := u.attempts.Cause; cause == nil || cause.Error() != err.Error() {
		s.hosted.Log.Error("the cluster cannot start", "err", err)
	}
	u.attempts.Cause = err
}

// check probes the processes that should be serving, and the database.
func (u *startup) check(ctx context.Context, s *scope) {
	if s.cluster.IsRunning() && !s.status.isTrue(api.ConditionIdentityVerificationFailed) && len(s.instance.State().Down) == 0 {
		u.attempts.Cause = cmp.Or(s.instance.Health.Check(ctx, s.spec(), s.proxy.Traffic().Open), u.attempts.Cause)
	}
	// While the fault is the host's, the cluster keeps trying. Its delays stay short, or they would use up its time to start
	// once the fault is over.
	if s.unwritable = unwritable(s); s.unwritable != nil || s.options.Disk.Full() {
		u.attempts.Count = min(u.attempts.Count, 2)
		u.attempts.ResetDeadline()
	}
}

// start begins a start, unless one is in progress or the last one is too recent.
func (u *startup) start(s *scope, d lifecycle.Decision) {
	s.pause()
	state, message := s.instance.State(), "starting"
	restarting, listening := d.Reason == api.ReasonMembersUnhealthy, s.hosted.Endpoint.Listening() != nil
	if state.Starting == nil && restarting {
		message = "restarting " + joinNames(state.Down)
	}
	if state.Starting == nil && listening {
		if delay := u.attempts.Delay(time.Now()); delay > 0 {
			s.status.requeue(delay)
		} else {
			s.instance.Start(s.spec(), controlplane.StartOptions{
				Waking: s.cluster.Status.Phase == api.PhaseSleeping, AfterFailure: u.attempts.Cause != nil && u.attempts.Count > 0,
			})
		}
	}

	progress, cause := cmp.Or(s.instance.State().Starting, new(controlplane.Progress)), u.attempts.Cause
	failed := cause != nil && !errors.Is(cause, controlplane.ErrVault)
	if progress.Starved {
		u.attempts.ResetDeadline()
	} else if failed || progress.Working {
		u.attempts.StartDeadline(time.Now())
	}
	switch ready := s.cluster.Condition(api.ConditionReady); {
	case cause != nil && (failed || !listening):
		message = cause.Error()
	case restarting && ready.Reason == d.Reason:
		message = ready.Message
	case progress.Starved:
		message = waitingForMemory
	case !restarting:
		message = cmp.Or(progress.Step, message)
	}
	s.status.report(d, message)
	s.status.requeue(u.timeLeft(s))
	if progress.Queued {
		s.status.requeue(retryInterval)
	}
}

func joinNames(members []kube.Member) string {
	var names []string
	for _, member := range members {
		names = append(names, string(member))
	}
	return strings.Join(names, ", ")
}

func (u *startup) waitForAPIServer(s *scope, d lifecycle.Decision) {
	s.pause()
	u.attempts.StartDeadline(time.Now())
	s.status.report(d, fmt.Sprint(u.attempts.Cause))
	s.status.requeue(min(retryInterval, u.timeLeft(s)))
}

func (u *startup) killAPIServer(s *scope, d lifecycle.Decision) {
	s.pause()
	s.instance.Health.Kill(kube.APIServer, u.attempts.Cause)
	u.attempts.Clear()
	s.status.report(d, "restarting kube-apiserver, which does not answer")
	s.status.requeue(0)
}

// giveUp leaves running processes alone, so a cluster whose apiserver answers again is Ready again.
func (u *startup) giveUp(s *scope, d lifecycle.Decision) {
	ready := s.cluster.Condition(api.ConditionReady)
	message := ready.Message
	if ready.Reason != d.Reason {
		message = fmt.Sprintf("not Ready within %s (%s); `berth cluster start %s` tries again",
			time.Duration(s.options.Host.Config().Limits.StartTime), ready.Message, s.cluster.Name)
	}
	s.instance.CancelStart()
	s.refuse("the cluster did not start: its operator must look into it")
	s.status.report(d, message)
	limitStore(s)
}
