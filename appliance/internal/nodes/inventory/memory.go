//go:build linux

package inventory

import (
	"cmp"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
)

// Memory is what one reconcile of an instance leaves for the next. Losing it in a restart only starts the timers again.
type Memory struct {
	Timers  Timers
	Scaling scaling.Memory
	// Worked has the nodes that this daemon has seen working.
	Worked map[string]bool
	// MarketOnline is whether the market answered at MarketProbedAt.
	MarketOnline   bool
	MarketProbedAt time.Time
	// Images is the last list of images that could be read, or nil.
	Images []api.Image
}

// State is one that a time limit applies to.
type State int

// The states of a node. Warned is that of a warning, whose Event exists.
const (
	Ready State = iota
	// Healthy is ready, with its link up and no failure reported.
	Healthy
	// NotReady counts only while the node could reach its cluster.
	NotReady
	// Away is an own machine that is not ready.
	Away
	// Unclaimed has a record and no claim.
	Unclaimed
	Warned
)

// maxGap is the longest pause between two reconciles over which a state is taken to have lasted.
const maxGap = time.Minute

type timer struct {
	state State
	name  string
}

// Timers measure for how long states have lasted, by the monotonic clock.
type Timers struct {
	previous, current map[timer]time.Time
	// LastBegin is when the last reconcile began.
	LastBegin time.Time
}

// Begin starts a reconcile. After a long gap, as when the daemon was frozen or its database was away, all timers start again.
func (t *Timers) Begin(now time.Time) {
	if now.Sub(t.LastBegin) > maxGap {
		t.current = nil
	}
	t.previous, t.current, t.LastBegin = t.current, map[timer]time.Time{}, now
}

// Since returns when a state was first seen in an unbroken run of reconciles.
func (t *Timers) Since(state State, name string, now time.Time) time.Time {
	key := timer{state, name}
	t.current[key] = cmp.Or(t.previous[key], now)
	return t.current[key]
}

// Reset makes a state start again in the next reconcile.
func (t *Timers) Reset(state State, name string) { delete(t.current, timer{state, name}) }
