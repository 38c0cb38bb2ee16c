//go:build linux

package registry

import (
	"sync"
	"time"
)

// Visits are the requests and connections that reach a cluster's pods from outside. They keep it awake.
// The zero value is ready, and it is safe for concurrent use.
type Visits struct {
	mu      sync.Mutex
	open    int
	lastEnd time.Time
	parked  bool
	// unparkedAt is when the cluster last began to get its nodes back.
	unparkedAt time.Time
}

// Begin counts a visit until end is called.
func (v *Visits) Begin() (end func()) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.open++
	return func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		v.open, v.lastEnd = v.open-1, time.Now()
	}
}

// Last returns when the last one ended, or now if one is open.
func (v *Visits) Last() time.Time {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.open > 0 {
		return time.Now()
	}
	return v.lastEnd
}

// SetParked says whether the cluster is giving up its nodes.
func (v *Visits) SetParked(parked bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.parked, v.unparkedAt = parked, time.Now()
}

// ParkedWithin reports whether the cluster is giving up its nodes, or was lately. Its pods may then be on their way back.
func (v *Visits) ParkedWithin(lately time.Duration) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.parked || time.Since(v.unparkedAt) < lately
}
