package lifecycle

import (
	"cmp"
	"time"

	"github.com/berth/berth/internal/retry"
)

// stableAfter is how long processes must run for their next exit to count as a first one.
const stableAfter = time.Minute

// Attempts is the history of starting a cluster. It is kept in memory, on the monotonic clock, so that neither a restart of
// the daemon nor a jump of the clock uses up a cluster's time to start.
type Attempts struct {
	// Count is how many starts have not lasted, and Cause why the cluster is not up.
	Count int
	Cause error

	// since is when the time to start began to run, or zero. endedAt is when the last start ended.
	since, endedAt time.Time
}

// StartDeadline lets the time to start run, unless it does already.
func (a *Attempts) StartDeadline(now time.Time) { a.since = cmp.Or(a.since, now) }

// ResetDeadline gives the cluster its whole time again, as when the delay was the host's fault.
func (a *Attempts) ResetDeadline() { a.since = time.Time{} }

// TimeLeft returns what is left of the time to start.
func (a *Attempts) TimeLeft(now time.Time, limit time.Duration) time.Duration {
	return limit - now.Sub(cmp.Or(a.since, now))
}

// Ended counts a start, whatever its outcome.
func (a *Attempts) Ended(now time.Time) { a.Count, a.endedAt = a.Count+1, now }

// Clear forgets the cause and the time used, and keeps the count.
func (a *Attempts) Clear() { a.since, a.Cause = time.Time{}, nil }

// Succeeded notes that the cluster serves.
func (a *Attempts) Succeeded(now time.Time) {
	a.Clear()
	if now.Sub(a.endedAt) > stableAfter {
		a.Count = 0
	}
}

// Delay returns how long the next start must still wait. The first restart after a start that succeeded comes at once.
func (a *Attempts) Delay(now time.Time) time.Duration {
	failures := a.Count
	if a.Cause == nil {
		failures--
	}
	if failures <= 0 {
		return 0
	}
	return max(retry.Policy{First: time.Second, Max: 30 * time.Second}.Delay(failures)-now.Sub(a.endedAt), 0)
}
