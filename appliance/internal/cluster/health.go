//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

// This file finds members that hang, crash or run out of memory.

const (
	probeTimeout = 10 * time.Second
	// maxStrikes is how many checks in a row a controller-manager or a scheduler may fail.
	maxStrikes = 3
)

// health is what an instance remembers of its members' failures. It outlasts their restarts.
type health struct {
	crashes lifecycle.Crashes
	// oomKills is the cgroup's count as it was last read.
	oomKills int
	// lowMemory is set while the cluster takes only deletions.
	lowMemory *lowMemory
}

// probe reports whether the apiserver is ready. One that is serving gets a second chance, since a flood can delay an answer.
func (p *pass) probe(ctx context.Context) bool {
	plane := &p.in.plane
	if time.Since(plane.answeredAt) < upkeepInterval/2 {
		return true
	}
	// A renewal comes first: an expired certificate would silence the apiserver for good.
	if err := p.renewIfDue(ctx); err != nil {
		p.in.log.Error("cannot renew the certificates", "err", err)
	}
	ask := func() error {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		return plane.access.Serves(ctx)
	}
	began, err := time.Now(), ask()
	if err != nil && p.in.traffic().Open {
		time.Sleep(time.Second)
		err = ask()
	}
	// An apiserver that fails a check, as while its store is away, still answers. A restart would not help it.
	if _, silent := errors.AsType[*url.Error](err); !silent {
		plane.silentSince = time.Time{}
	} else if plane.silentSince.IsZero() {
		plane.silentSince = began
	}
	if err != nil {
		p.in.attempts.cause = fmt.Errorf("kube-apiserver is not ready: %w", err)
		return false
	}
	plane.answeredAt = time.Now()
	p.endHungControllers(ctx)
	return true
}

// apiServerHangs reports whether it has given no answer at all for a sixth of the time to start, which slow machines raise.
func (p *pass) apiServerHangs() bool {
	since := p.in.plane.silentSince
	return !since.IsZero() && time.Since(since) >= time.Duration(p.Config().Limits.StartTime)/6
}

// endHungControllers kills a controller-manager or scheduler that has failed its check several times running.
func (p *pass) endHungControllers(ctx context.Context) {
	plane := &p.in.plane
	if plane.relieved {
		return
	}
	for i, member := range controllers() {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout/2)
		err := plane.access.Probe(ctx, member)
		cancel()
		if plane.strikes[i]++; err == nil {
			plane.strikes[i] = 0
		} else if plane.strikes[i] >= maxStrikes {
			plane.strikes[i] = 0
			p.endHung(member, err)
		}
	}
}

// endHung kills a member, which the next pass restarts.
func (p *pass) endHung(member kube.Member, cause error) {
	p.in.log.Error("ending a member that does not answer", "member", member, "err", cause)
	p.in.plane.stopMembers(member)
	p.noteCrash(member, lifecycle.Hung)
}

func (p *pass) noteCrash(member kube.Member, cause lifecycle.CrashCause) {
	p.metrics.restarts.WithLabelValues(string(member)).Inc()
	p.in.health.crashes.Add(lifecycle.Crash{At: time.Now(), Member: string(member), Cause: cause})
}

// collectCrashes records the members that have ended since the last pass. If memory keeps running out, the next
// start is one with low memory.
func (p *pass) collectCrashes() {
	in, h := p.in, &p.in.health
	if in.start == nil {
		for _, member := range in.plane.takeEnded() {
			p.noteCrash(member, lifecycle.Exited)
		}
	}
	before := h.oomKills
	if h.oomKills = in.plane.Group.OOMKills(); h.oomKills <= before {
		return
	}
	h.crashes.Add(lifecycle.Crash{At: time.Now(), Cause: lifecycle.OutOfMemory})
	if h.lowMemory == nil && h.crashes.KeepsRunningOutOfMemory(time.Now()) {
		p.enterLowMemory()
	}
}
