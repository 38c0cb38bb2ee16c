//go:build linux

package marketapp

import (
	"cmp"
	"fmt"
	"net/http"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
)

const (
	startRetry = 5 * time.Second
	// refusedRetry is the delay after a PDS has refused a login, because it counts failed logins against the account.
	refusedRetry = 5 * time.Minute
	resyncPeriod = time.Minute
	// deletionTimeout is how long a deleted app may take to end its contracts with its peers.
	deletionTimeout = 45 * time.Second
)

// facts are what one reconcile knows about an app.
type facts struct {
	app.State
	// stopped is spec.stopped. loggedIn is true if the app has ever logged in.
	stopped, loggedIn bool
	// deleting is true if the object is being deleted, and overdue if that has taken deletionTimeout.
	deleting, overdue bool

	// The results of starting the app and of ending its contracts, if this reconcile tried.
	startErr, endErr error
	openContracts    int
}

type action int

const (
	keep action = iota
	stop
	restart
)

// nextAction decides whether the app runs. A deleted app runs to end its contracts, unless it never logged in and so has none.
func nextAction(f facts) action {
	switch {
	case f.UpToDate:
		return keep
	case f.deleting && !f.loggedIn, !f.deleting && f.stopped:
		return stop
	}
	return restart
}

// awaitsLogin reports whether a deleted app may still manage to start, and tell its peers that their contracts end.
func awaitsLogin(f facts) bool {
	return f.deleting && !f.overdue && f.loggedIn && f.startErr != nil && !atproto.Refused(f.startErr)
}

// An outcome either erases the app, or gives its status and the time to the next reconcile.
type outcome struct {
	erase        bool
	phase        api.AppPhase
	message      string
	requeueAfter time.Duration
}

func decide(f facts) outcome {
	switch {
	case awaitsLogin(f):
		return outcome{phase: api.AppDeleting, message: "waiting to tell its peers: " + f.startErr.Error(), requeueAfter: startRetry}
	case f.deleting && !f.overdue && (f.openContracts > 0 || f.endErr != nil):
		return outcome{phase: api.AppDeleting, message: fmt.Sprintf("ending %d contracts", f.openContracts), requeueAfter: time.Second / 2}
	case f.deleting:
		return outcome{erase: true}
	case atproto.Refused(f.startErr) || atproto.Status(f.startErr) == http.StatusTooManyRequests:
		return outcome{phase: api.AppPending, message: f.startErr.Error(), requeueAfter: refusedRetry}
	case f.startErr != nil:
		return outcome{phase: api.AppPending, message: f.startErr.Error(), requeueAfter: startRetry}
	case !f.Running:
		return outcome{phase: api.AppPending, message: "stopped"}
	case f.Suspended:
		return outcome{phase: api.AppSuspended, message: cmp.Or(f.Problems, "it makes no new contracts"), requeueAfter: resyncPeriod}
	case f.Unreachable:
		return outcome{phase: api.AppPending, message: f.Problems, requeueAfter: resyncPeriod}
	case f.Deaf:
		return outcome{phase: api.AppPending, message: "it hears nothing: " + f.Problems, requeueAfter: resyncPeriod}
	}
	return outcome{phase: api.AppReady, message: f.Problems, requeueAfter: resyncPeriod}
}

const reasonProvisioning = "Provisioning"

// reasonOf tells the Pending apps apart, for the condition Ready. Failed means that waiting will not help.
func reasonOf(f facts, phase api.AppPhase) string {
	switch {
	case phase != api.AppPending:
		return string(phase)
	case atproto.Refused(f.startErr):
		return string(api.AppFailed)
	case f.stopped:
		return "Stopped"
	}
	return reasonProvisioning
}
