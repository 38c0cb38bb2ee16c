// Package lifecycle decides what happens to a cluster next. Its functions are pure: package controller/cluster observes
// the facts and performs the step.
package lifecycle

import "github.com/berth/berth/appliance/api"

// Facts are what is known of a cluster at one moment.
type Facts struct {
	Deleted bool
	Running bool
	// Drained is true when the API proxy forwards nothing and has no request in flight.
	Drained bool
	// Halted is true from a failed identity check until a repair.
	Halted bool
	// Asleep is true of a sleeping cluster, and Wanted if a request or a CronJob is waiting for it.
	Asleep, Wanted bool
	// WasReady is true if the cluster served, and nothing but the loss of processes has happened since.
	WasReady bool
	// Down is true if a process is missing, or has not passed its check since it was started.
	Down bool
	// Ready is true if the apiserver says that it is ready.
	Ready bool
	// Hung is true if the apiserver has given no answer at all for too long.
	Hung bool
	// LowMemory is true while the processes run without caches, because the cluster's objects did not fit into its memory.
	LowMemory bool
	// Revoking is true while a denied owner still has credentials in the cluster.
	Revoking bool
	// Unwritable is true while the cluster's database takes no writes.
	Unwritable bool
	// TimedOut is true once the time to start has run out, until the spec changes.
	TimedOut bool
}

// Step is the action that a decision calls for.
type Step string

// The steps.
const (
	Teardown Step = "teardown"
	// Drain refuses tenant requests and stops nothing yet.
	Drain Step = "drain"
	Stop  Step = "stop"
	Halt  Step = "halt"
	// Sleep keeps a sleeping cluster asleep.
	Sleep Step = "sleep"
	// Start starts and checks the processes that need it.
	Start Step = "start"
	// EraseOwner removes a revoked owner's credentials.
	EraseOwner Step = "erase-owner"
	Serve      Step = "serve"
	// GiveUp stops trying to start.
	GiveUp Step = "give-up"
	// WaitForAPIServer waits for an apiserver that runs to answer.
	WaitForAPIServer Step = "wait-for-apiserver"
	// KillAPIServer ends an apiserver that hangs, so that it is started again.
	KillAPIServer Step = "kill-apiserver"
	// AllowDeletions forwards requests, and lets the store take nothing new.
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
	healthy := !f.Down && f.Ready
	switch {
	case f.Deleted:
		return Decision{api.PhaseDraining, api.ReasonDraining, Teardown}
	case !f.Running && !f.Drained:
		return Decision{api.PhaseUnavailable, api.ReasonAwaitTenantPathShut, Drain}
	case !f.Running:
		return Decision{api.PhaseUnavailable, api.ReasonStopped, Stop}
	case f.Halted:
		return Decision{api.PhaseUnavailable, api.ReasonIdentityVerificationFailed, Halt}
	case f.Asleep && !f.Wanted:
		return Decision{api.PhaseSleeping, api.ReasonSleeping, Sleep}
	case f.WasReady && f.Down && !f.TimedOut:
		return Decision{api.PhaseInitializing, api.ReasonMembersUnhealthy, Start}
	case healthy && f.Revoking:
		return Decision{api.PhaseInitializing, api.ReasonAwaitRevocationSettled, EraseOwner}
	case healthy && f.LowMemory:
		return Decision{api.PhaseUnavailable, api.ReasonOutOfMemory, AllowDeletions}
	case healthy && f.Unwritable:
		return Decision{api.PhaseUnavailable, api.ReasonDatabaseUnwritable, Serve}
	case healthy:
		return Decision{api.PhaseReady, api.ReasonServing, Serve}
	case f.TimedOut:
		return Decision{api.PhaseUnavailable, api.ReasonInitTimeout, GiveUp}
	case f.Down:
		return Decision{api.PhaseInitializing, api.ReasonInitializing, Start}
	case f.Hung:
		return Decision{api.PhaseInitializing, api.ReasonMembersUnhealthy, KillAPIServer}
	case f.WasReady:
		return Decision{api.PhaseInitializing, api.ReasonMembersUnhealthy, WaitForAPIServer}
	}
	return Decision{api.PhaseInitializing, api.ReasonInitializing, WaitForAPIServer}
}

// MustStopFirst reports whether the running processes cannot be used for the next start. That is so if a cluster that gave
// up starting has a new spec, since they may hang, and if they run in another slot than the status names with no rollout to swap them.
func MustStopFirst(cluster *api.Cluster, runningSlot string, rollingOut bool) bool {
	ready := cluster.Condition(api.ConditionReady)
	return ready.Reason == api.ReasonInitTimeout && ready.ObservedGeneration != cluster.Generation ||
		!rollingOut && runningSlot != "" && runningSlot != cluster.Status.Slot
}
