// Package lifecycle decides what happens to a cluster next. Its functions are pure: the reconciler gathers
// the facts and performs the step.
package lifecycle

import (
	"time"

	"github.com/berth/berth/appliance/api"
)

// Facts are what is known of a cluster at one moment.
type Facts struct {
	Deleted bool
	Running bool
	// PathShut is true when the front passes nothing on and has nothing in flight.
	PathShut bool
	// Halted is true from a failed identity check until a repair.
	Halted bool
	// Asleep is true of a sleeping cluster, and Wanted if a request or a CronJob is waiting for it.
	Asleep, Wanted bool
	// WasReady is true if the cluster served, and nothing but the loss of members has happened since.
	WasReady bool
	// Down is true if a member is missing, dead, or restarted but unchecked.
	Down bool
	// Answers is true if the apiserver says that it is ready.
	Answers bool
	// Hung is true if the apiserver has given no answer at all for too long.
	Hung bool
	// LowMemory is true while the members run without caches, because the cluster's objects did not fit into its memory.
	LowMemory bool
	// Revoking is true while a denied owner still has credentials in the cluster.
	Revoking bool
	// TimedOut is true once the time to start has run out, until the spec changes.
	TimedOut bool
}

// Step is the action that a decision calls for.
type Step string

// The steps.
const (
	Teardown Step = "teardown"
	// Shut refuses tenant requests and stops nothing yet.
	Shut Step = "shut"
	Stop Step = "stop"
	Halt Step = "halt"
	// Rest keeps a sleeping cluster asleep.
	Rest Step = "rest"
	// Start starts and checks the members that need it.
	Start Step = "start"
	// Settle finishes a revocation.
	Settle Step = "settle"
	Serve  Step = "serve"
	// Park gives up starting.
	Park Step = "park"
	// Probe waits for an apiserver that runs to answer.
	Probe Step = "probe"
	// KillAPIServer ends one that hangs, so that it is started again.
	KillAPIServer Step = "kill-apiserver"
	// AllowDeletions passes requests on, and lets the store take nothing new.
	AllowDeletions Step = "allow-deletions"
)

// Decision is a cluster's phase, the reason of its Ready condition, and what to do.
type Decision struct {
	Phase  api.Phase
	Reason string
	Step   Step
}

// Decide is the transition table. The first row that matches wins.
func Decide(f Facts) Decision {
	healthy := !f.Down && f.Answers
	switch {
	case f.Deleted:
		return Decision{api.PhaseDraining, api.ReasonDraining, Teardown}
	case !f.Running && !f.PathShut:
		return Decision{api.PhaseUnavailable, api.ReasonAwaitTenantPathShut, Shut}
	case !f.Running:
		return Decision{api.PhaseUnavailable, api.ReasonStopped, Stop}
	case f.Halted:
		return Decision{api.PhaseUnavailable, api.ReasonIdentityVerificationFailed, Halt}
	case f.Asleep && !f.Wanted:
		return Decision{api.PhaseSleeping, api.ReasonSleeping, Rest}
	case f.WasReady && f.Down && !f.TimedOut:
		return Decision{api.PhaseInitializing, api.ReasonMembersUnhealthy, Start}
	case healthy && f.Revoking:
		return Decision{api.PhaseInitializing, api.ReasonAwaitRevocationSettled, Settle}
	case healthy && f.LowMemory:
		return Decision{api.PhaseUnavailable, api.ReasonOutOfMemory, AllowDeletions}
	case healthy:
		return Decision{api.PhaseReady, api.ReasonServing, Serve}
	case f.TimedOut:
		return Decision{api.PhaseUnavailable, api.ReasonInitTimeout, Park}
	case f.Down:
		return Decision{api.PhaseInitializing, api.ReasonInitializing, Start}
	case f.Hung:
		return Decision{api.PhaseInitializing, api.ReasonMembersUnhealthy, KillAPIServer}
	case f.WasReady:
		return Decision{api.PhaseInitializing, api.ReasonMembersUnhealthy, Probe}
	}
	return Decision{api.PhaseInitializing, api.ReasonInitializing, Probe}
}

// StartDelay is the pause before a start, after that many starts that did not last.
func StartDelay(failures int) time.Duration {
	if failures == 0 {
		return 0
	}
	return min(time.Second<<min(failures-1, 5), 30*time.Second)
}
