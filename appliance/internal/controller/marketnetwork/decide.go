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

// releaseTimeout is how long requesters get to release their contracts before the bidders are removed all the same.
const releaseTimeout = 2 * time.Minute

// isProvisioned is true once a market's database and secrets exist. From then on neither is ever created again.
func isProvisioned(network *api.MarketNetwork) bool { return network.Status.Network.PLCURL != "" }

// shouldRun decides whether a market's services run. A market that was suspended from the start has nothing to serve.
func shouldRun(network *api.MarketNetwork) (run bool, invalid error) {
	switch {
	case network.Namespace != api.OperatorNamespace:
		return false, fmt.Errorf("a local market must be in the namespace %s: make it there", api.OperatorNamespace)
	case network.Spec.Profile != api.NetworkProfile:
		return false, fmt.Errorf("there is no profile %q: use %s", network.Spec.Profile, api.NetworkProfile)
	}
	return isProvisioned(network) || !network.Spec.Suspend, nil
}

// facts are what one reconcile found.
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
	// foreign is true if an object that the market did not make has the app's name.
	applied, foreign bool
}

// A summary is the part of the status that follows from the facts.
type summary struct {
	phase      api.NetworkPhase
	message    string
	conditions []metav1.Condition
}

func summarize(f facts) summary {
	var unavailable, foreign, unapplied, unready []string
	for _, component := range f.components {
		if component.Problem != "" {
			unavailable = append(unavailable, component.Name+": "+component.Problem)
		}
	}
	for i, app := range f.apps {
		line := fmt.Sprintf("%s is %s", app.Name, app.Phase)
		if app.Message != "" {
			line += ": " + app.Message
		}
		switch wanted := f.spec.Apps[i]; {
		case app.foreign:
			foreign, unapplied = append(foreign, line), append(unapplied, line)
		case !app.applied:
			unapplied = append(unapplied, line)
		case app.Phase != api.AppReady && !wanted.Suspend && !wanted.Stopped:
			unready = append(unready, line)
		}
	}
	if f.failure != nil {
		unavailable = []string{f.failure.Error()}
	} else if !f.running {
		unavailable = []string{"no service has been started"}
	}
	verifier := condition(api.ConditionVerifierPassed, "Probe", slices.Concat(unavailable, unapplied, unready))
	if f.spec.Suspend {
		verifier = condition(api.ConditionVerifierPassed, "Suspended", []string{"the market is suspended"})
	}
	v := summary{phase: api.NetworkReady, conditions: []metav1.Condition{
		condition(api.ConditionServicesReady, "Waiting", unavailable), condition(api.ConditionOneStore, "Apart", foreign),
		condition(api.ConditionChildrenApplied, "RootNotServed", unapplied), verifier,
	}}
	// A market says that it is suspended only when no app can still make a contract.
	trading := slices.ContainsFunc(f.apps, func(app appFacts) bool { return app.applied && app.Message == notObserved })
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

// nextToDelete returns which of the remaining apps a teardown deletes now. Requesters and gateways go first,
// because they need the bidders to release their contracts.
func nextToDelete(remaining []api.NetworkAppStatus, waited time.Duration) []api.NetworkAppStatus {
	requesters := slices.DeleteFunc(slices.Clone(remaining), func(app api.NetworkAppStatus) bool { return app.Kind == api.KindBidder })
	if len(requesters) > 0 && waited < releaseTimeout {
		return requesters
	}
	return remaining
}

// listApps returns the apps that the status lists: those of the spec in its order, and then those still to be removed.
func listApps(network *api.MarketNetwork) []api.NetworkAppStatus {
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
