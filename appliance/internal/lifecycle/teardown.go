package lifecycle

import (
	"time"

	"github.com/berth/berth/appliance/api"
)

const (
	// PathTimeout is the most that a request in flight gets once the front refuses new ones.
	PathTimeout = 10 * time.Second
	// FailingAfter is how long a teardown step may fail before the cluster's status calls it blocked.
	FailingAfter = 3 * time.Minute

	sessionMargin = 10 * time.Second
)

// Gates are the facts on which it depends whether a deleted cluster may be destroyed.
type Gates struct {
	Now time.Time
	// NodeExpiry is the Unix time at which the first node's session ends. Zero means never, and nil unknown.
	NodeExpiry *int64
	Reachable  bool
	PathShut   bool
	// Draining is how long the front has been refusing.
	Draining time.Duration
}

// Pass reports whether the teardown may go on. If not, blocked is the reason to alert with, or empty while waiting is normal.
func (g Gates) Pass() (pass bool, blocked string) {
	switch {
	case g.NodeExpiry == nil && g.Reachable,
		g.NodeExpiry != nil && *g.NodeExpiry != 0 && time.Unix(*g.NodeExpiry, 0).Sub(g.Now) <= sessionMargin:
		return false, api.ReasonSessionCapRefuses
	case g.PathShut:
		return true, ""
	case g.Draining > PathTimeout:
		return false, api.ReasonTeardownGateTimeout
	}
	return false, ""
}

// TeardownDelay is the pause after that many failures of a teardown step.
func TeardownDelay(failures int) time.Duration {
	return min(4*time.Second<<min(max(failures-6, 0), 7), 5*time.Minute)
}
