//go:build linux

package marketnetwork

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

// releasePatience is how long requesters get to release their contracts before the bidders are removed all the same.
const releasePatience = 2 * time.Minute

// facts are what one pass found.
type facts struct {
	spec api.MarketNetworkSpec
	// failure is why the services cannot start, and running is true if they have.
	failure    error
	running    bool
	components []api.NetworkComponent
	// apps are those of the spec, in its order.
	apps []appFacts
}

type appFacts struct {
	api.NetworkAppStatus
	// foreign is true if an object that the market did not make has the app's place.
	placed, foreign bool
}

// A verdict is the part of the status that follows from the facts.
type verdict struct {
	phase      api.NetworkPhase
	message    string
	conditions []metav1.Condition
}

func judge(f facts) verdict {
	var silent, foreign, unplaced, unready []string
	for _, component := range f.components {
		if component.Problem != "" {
			silent = append(silent, component.Name+": "+component.Problem)
		}
	}
	for i, app := range f.apps {
		line := fmt.Sprintf("%s is %s", app.Name, app.Phase)
		if app.Message != "" {
			line += ": " + app.Message
		}
		switch wanted := f.spec.Apps[i]; {
		case app.foreign:
			foreign, unplaced = append(foreign, line), append(unplaced, line)
		case !app.placed:
			unplaced = append(unplaced, line)
		case app.Phase != api.AppReady && !wanted.Suspend && !wanted.Stopped:
			unready = append(unready, line)
		}
	}
	if f.failure != nil {
		silent = []string{f.failure.Error()}
	} else if !f.running {
		silent = []string{"no service has been started"}
	}
	verifier := condition(api.ConditionVerifierPassed, "Probe", slices.Concat(silent, unplaced, unready))
	if f.spec.Suspend {
		verifier = condition(api.ConditionVerifierPassed, "Suspended", []string{"the market is suspended"})
	}
	v := verdict{phase: api.NetworkReady, conditions: []metav1.Condition{
		condition(api.ConditionServicesReady, "Waiting", silent), condition(api.ConditionOneStore, "Apart", foreign),
		condition(api.ConditionChildrenApplied, "RootNotServed", unplaced), verifier,
	}}
	// A market says that it is suspended only when no app can still make a deal.
	trading := slices.ContainsFunc(f.apps, func(app appFacts) bool { return app.placed && app.Message == notObserved })
	switch {
	case f.failure != nil:
		v.phase, v.message = api.NetworkFailed, f.failure.Error()
	case f.spec.Suspend && trading:
		v.phase, v.message = api.NetworkPending, "waiting for the apps to suspend"
	case f.spec.Suspend:
		v.phase = api.NetworkSuspended
	case verifier.Status != metav1.ConditionTrue:
		v.phase, v.message = api.NetworkPending, verifier.Message
	}
	return v
}

// notObserved is the message of an app whose status is about an earlier spec.
const notObserved = "it has not acted on its settings yet"

func condition(name, reason string, faults []string) metav1.Condition {
	if len(faults) == 0 {
		return metav1.Condition{Type: name, Status: metav1.ConditionTrue, Reason: "Passed"}
	}
	return metav1.Condition{Type: name, Status: metav1.ConditionFalse, Reason: reason, Message: fmt.Sprintf("%.2000s", strings.Join(faults, "; "))}
}

// leaveNext returns which of the remaining apps a teardown removes now. Requesters and gateways go first,
// because they need the bidders to release their contracts.
func leaveNext(remaining []api.NetworkAppStatus, waited time.Duration) []api.NetworkAppStatus {
	requesters := slices.DeleteFunc(slices.Clone(remaining), func(app api.NetworkAppStatus) bool { return app.Kind == api.KindBidder })
	if len(requesters) > 0 && waited < releasePatience {
		return requesters
	}
	return remaining
}

// track returns the apps that the status lists: those of the spec in its order, and then those still to be removed.
func track(network *api.MarketNetwork) []api.NetworkAppStatus {
	left := slices.Clone(network.Status.Apps)
	var listed []api.NetworkAppStatus
	for _, wanted := range network.Spec.Apps {
		// No name has two dashes in a row, so no two apps of any markets share a namespace.
		app := api.NetworkAppStatus{Name: wanted.Name, Kind: wanted.Kind, Namespace: network.Name + "--" + wanted.Name}
		if i := slices.IndexFunc(left, func(known api.NetworkAppStatus) bool { return known.Name == app.Name && known.Kind == app.Kind }); i >= 0 {
			app = left[i]
			left = slices.Delete(left, i, i+1)
		}
		app.Phase = cmp.Or(app.Phase, api.AppPending)
		listed = append(listed, app)
	}
	return append(listed, left...)
}
