package lifecycle

import (
	"fmt"
	"slices"
	"time"
)

const (
	// crashWindow is how long a crash is remembered. It outlasts lowMemoryRetry, so that one kill after a retry is enough to go back.
	crashWindow = 15 * time.Minute
	// maxCrashes bounds the history of a cluster that does nothing else.
	maxCrashes = 256
	// exitsToAlert is how many exits are a crash loop. A single one is restarted and needs nobody.
	exitsToAlert = 3
	// killsToRestrict is how many kills show that the objects do not fit. A single one may come from a burst of large lists.
	killsToRestrict = 2

	apiServer = "kube-apiserver"
)

// CrashCause says why a member ended.
type CrashCause int

// The causes.
const (
	// Exited is any end that Berth did not ask for.
	Exited CrashCause = iota
	// Hung is a member that Berth killed because it did not answer.
	Hung
	// OutOfMemory is a kill by the kernel at the cgroup's limit. It names no member.
	OutOfMemory
	// FailedToStart is a controller that did not become ready beside a working apiserver.
	FailedToStart
)

// Crash is one unwanted end of a member.
type Crash struct {
	At     time.Time
	Member string
	Cause  CrashCause
}

// Crashes is a cluster's recent crashes, oldest first. A cluster is Ready between them, so only this shows a crash loop.
type Crashes []Crash

// Add records a crash, and forgets those that no longer count.
func (c *Crashes) Add(crash Crash) {
	kept := slices.DeleteFunc(*c, func(old Crash) bool { return crash.At.Sub(old.At) >= crashWindow })
	*c = append(kept[max(len(kept)-maxCrashes+1, 0):], crash)
}

// recent returns how many crashes with a cause still count, and the member of the last.
func (c Crashes) recent(now time.Time, cause CrashCause) (count int, member string) {
	for _, crash := range c {
		if crash.Cause == cause && now.Sub(crash.At) < crashWindow {
			count, member = count+1, crash.Member
		}
	}
	return count, member
}

// KeepsRunningOutOfMemory reports whether another ordinary restart would be of no use.
func (c Crashes) KeepsRunningOutOfMemory(now time.Time) bool {
	kills, _ := c.recent(now, OutOfMemory)
	return kills >= killsToRestrict
}

// EndedLately reports whether any crash still counts.
func (c Crashes) EndedLately(now time.Time) bool {
	return len(c) > 0 && now.Sub(c[len(c)-1].At) < crashWindow
}

// FailingController returns a controller that another restart is unlikely to mend, or "".
func (c Crashes) FailingController(now time.Time) (member string) {
	count := 0
	for _, crash := range c {
		if crash.Cause == OutOfMemory || crash.Member == apiServer || now.Sub(crash.At) >= crashWindow {
			continue
		}
		if count++; count >= exitsToAlert || crash.Cause == FailedToStart {
			member = crash.Member
		}
	}
	return member
}

// Alerts describes the crashes for the operator. memoryLimit is limits.memory as they would write it.
func (c Crashes) Alerts(now time.Time, cluster, memoryLimit string) (alerts []string) {
	lately := func(count int) string {
		if count == 1 {
			return fmt.Sprintf("once in the last %.0f minutes", crashWindow.Minutes())
		}
		return fmt.Sprintf("%d times in the last %.0f minutes", count, crashWindow.Minutes())
	}
	kills, _ := c.recent(now, OutOfMemory)
	if kills > 0 {
		alerts = append(alerts, fmt.Sprintf("it ran out of memory %s: delete some of its objects, or raise limits.memory from %s", lately(kills), memoryLimit))
	}
	if hangs, member := c.recent(now, Hung); hangs > 0 {
		alerts = append(alerts, fmt.Sprintf("%s did not answer and was restarted, which happened to a control-plane process %s", member, lately(hangs)))
	}
	if member := c.FailingController(now); member != "" {
		return append(alerts, fmt.Sprintf("%s keeps failing, or did in the last %.0f minutes, so the cluster serves without waiting for it: `berth cluster logs %s %[1]s` says why",
			member, crashWindow.Minutes(), cluster))
	}
	// A kill is seen as an exit too, and its alert says more.
	if exits, member := c.recent(now, Exited); exits >= exitsToAlert && kills == 0 {
		alerts = append(alerts, fmt.Sprintf("control-plane processes ended %s: `berth cluster logs %s %s` says why", lately(exits), cluster, member))
	}
	return alerts
}
