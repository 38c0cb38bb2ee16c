//go:build linux

package cluster

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

// steadyAfter is how long members must last for their next end to count as a first one.
const steadyAfter = time.Minute

// attempts is the history of bringing a cluster up. It is in memory, on the monotonic clock, so that neither a
// restart of the daemon nor a jump of the clock uses up a cluster's time.
type attempts struct {
	// since is when the window opened, or zero.
	since time.Time
	// count is how many starts have not lasted, and endedAt when the last one ended.
	count   int
	endedAt time.Time
	cause   error
}

// excuse gives a cluster its whole time again, since what held it up was the host's fault.
func (a *attempts) excuse() { a.since = time.Time{} }

func (p *pass) openWindow() {
	if p.in.attempts.since.IsZero() {
		p.in.attempts.since = time.Now()
	}
}

func (p *pass) windowLeft() time.Duration {
	window := time.Duration(p.Config().Limits.StartTime)
	if p.in.attempts.since.IsZero() {
		return window
	}
	return window - time.Since(p.in.attempts.since)
}

// collectStart takes the result of a start that has ended.
func (p *pass) collectStart() {
	in := p.in
	if in.start == nil || !in.start.ended() {
		return
	}
	err := in.start.err
	in.start, in.attempts.endedAt = nil, time.Now()
	in.attempts.count++
	if err != nil {
		p.fail(err)
	}
}

// beginStart launches a start, unless one is in progress or the last one is too recent.
func (p *pass) beginStart(d lifecycle.Decision) {
	in, tries := p.in, &p.in.attempts
	p.hold()
	message := "starting"
	if in.start == nil && d.Reason == api.ReasonMembersUnhealthy {
		message = "restarting " + names(in.plane.down())
	}
	if in.start == nil && in.front != nil {
		// The first restart after a start that succeeded comes at once.
		failures := tries.count
		if tries.cause == nil {
			failures--
		}
		if wait := lifecycle.StartDelay(max(failures, 0)) - time.Since(tries.endedAt); wait > 0 {
			p.after(wait)
		} else {
			p.launchStart(p.cluster.Status.Phase == api.PhaseSleeping)
		}
	}
	failed := tries.cause != nil && !errors.Is(tries.cause, errVault)
	if in.start.starved() {
		tries.excuse()
	} else if failed || in.start != nil && in.start.working.Load() {
		p.openWindow()
	}
	switch ready := p.cluster.Condition(api.ConditionReady); {
	case tries.cause != nil && (failed || in.front == nil):
		message = tries.cause.Error()
	case d.Reason == api.ReasonMembersUnhealthy && ready.Reason == d.Reason:
		message = ready.Message
	case in.start.starved():
		message = waitingForMemory
	case d.Reason != api.ReasonMembersUnhealthy && in.start != nil:
		message = *in.start.step.Load()
	}
	p.report(d, message)
	p.after(p.windowLeft())
	if in.start != nil && in.start.queued.Load() {
		p.after(probeInterval)
	}
}

func names(members []kube.Member) string {
	var text []string
	for _, member := range members {
		text = append(text, string(member))
	}
	return strings.Join(text, ", ")
}

// park stops trying. Members that run are left alone, so a cluster whose apiserver answers again is Ready again.
func (p *pass) park(d lifecycle.Decision) {
	in, ready := p.in, p.cluster.Condition(api.ConditionReady)
	message := ready.Message
	if ready.Reason != d.Reason {
		message = fmt.Sprintf("not Ready within %s (%s); `berth cluster start %s` tries again",
			time.Duration(p.Config().Limits.StartTime), ready.Message, p.cluster.Name)
	}
	in.cancelStart()
	p.refuse("the cluster did not start: its operator must look into it")
	p.report(d, message)
}
