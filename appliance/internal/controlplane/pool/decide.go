//go:build linux

package pool

import (
	"time"

	"github.com/berth/berth/appliance/config"
)

const (
	// A spare is started while this much memory is left, and evicted below half of it.
	headroom = 2 << 30
	// startDelay leaves the processors to the first requests of a cluster that has just taken a spare.
	startDelay = 2 * time.Second
	// retryDelay comes after a spare has failed or was evicted.
	retryDelay    = time.Minute
	checkInterval = 10 * time.Second
)

// target returns how many spares to keep, and whether they are being evicted. shortage is true if a cluster needs their room.
func target(configured int, memoryLeft int64, shortage bool) (wanted int, evicting bool) {
	if shortage || memoryLeft < headroom/2 {
		return 0, true
	}
	return configured, false
}

// outdated reports whether a spare runs another version, or under other limits, than a new cluster would.
func outdated(s spare, cfg *config.Config) bool {
	return s.version != cfg.Kubernetes.Version || s.limits != nil && *s.limits != cfg.Limits
}

// facts describe the pool once the unwanted spares are gone.
type facts struct {
	wanted, ready, starting, stopped int
	memoryLeft                       int64
	// delay is how long no spare may be started, and hostBusy is true while a cluster is starting.
	delay    time.Duration
	hostBusy bool
}

type step int

const (
	nothing step = iota
	// startStopped starts a spare of the previous daemon's, and add makes a new one.
	startStopped
	add
)

// decide starts one spare at a time, and none while a cluster could use the processors.
func decide(f facts) (next step, again time.Duration) {
	switch {
	case f.starting > 0, f.stopped == 0 && (f.ready >= f.wanted || f.memoryLeft < headroom):
		return nothing, checkInterval
	case f.delay > 0 || f.hostBusy:
		return nothing, min(max(f.delay, startDelay/2), checkInterval)
	case f.stopped > 0:
		return startStopped, checkInterval
	}
	return add, checkInterval
}
