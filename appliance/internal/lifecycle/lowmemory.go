package lifecycle

import "time"

const (
	// lowMemoryRetry is when a cluster gets an ordinary start again though nothing was deleted, since the cause may have been its load.
	lowMemoryRetry = 10 * time.Minute
	// deletionPause is how long nothing must have been deleted, so that the restart does not cut the tenant's clean-up short.
	deletionPause = 10 * time.Second
	// leastDeletion tells a deletion from the few bytes by which a renewed lease may shrink.
	leastDeletion = 4 << 10
)

// LowMemory follows a cluster that takes only deletions because its objects do not fit into its memory.
// The zero value is one that has not served yet.
type LowMemory struct {
	since, shrankAt time.Time
	// first and least are the size of the objects at the beginning, and after the last deletion.
	first, least int64
}

// Observe takes the present size of the objects, and reports whether it is time to try an ordinary start.
func (l *LowMemory) Observe(now time.Time, stored int64) (retry bool) {
	switch {
	case l.since.IsZero():
		*l = LowMemory{since: now, shrankAt: now, first: stored, least: stored}
	case stored <= l.least-leastDeletion:
		l.least, l.shrankAt = stored, now
	}
	return now.Sub(l.shrankAt) >= deletionPause && (stored <= l.first-l.first/10 || now.Sub(l.since) >= lowMemoryRetry)
}
