package lifecycle

import (
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/retry"
)

const (
	// DrainTimeout is the most that a request in flight gets once the API proxy refuses new ones.
	DrainTimeout = 10 * time.Second
	// FailingAfter is how long a teardown step may fail before the cluster's status calls it blocked.
	FailingAfter = 3 * time.Minute

	sessionMargin = 10 * time.Second
)

// TeardownFacts say whether a deleted cluster may be destroyed.
type TeardownFacts struct {
	Now time.Time
	// NodeExpiry is the Unix time at which the first node's session ends. Zero means never, and nil unknown.
	NodeExpiry *int64
	Reachable  bool
	Drained    bool
	// Draining is how long the API proxy has been refusing.
	Draining time.Duration
}

// MayDestroy reports whether the teardown may go on. If not, blocked is the reason to alert with, or empty while waiting is normal.
func (f TeardownFacts) MayDestroy() (may bool, blocked string) {
	switch {
	case f.NodeExpiry == nil && f.Reachable,
		f.NodeExpiry != nil && *f.NodeExpiry != 0 && time.Unix(*f.NodeExpiry, 0).Sub(f.Now) <= sessionMargin:
		return false, api.ReasonSessionCapRefuses
	case f.Drained:
		return true, ""
	case f.Draining > DrainTimeout:
		return false, api.ReasonTeardownGateTimeout
	}
	return false, ""
}

// TeardownDelay is the delay after that many failures of a teardown step. It starts to grow with the seventh.
func TeardownDelay(failures int) time.Duration {
	return retry.Policy{First: 4 * time.Second, Max: 5 * time.Minute}.Delay(failures - 5)
}
