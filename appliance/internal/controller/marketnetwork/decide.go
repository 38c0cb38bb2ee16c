//go:build linux

package marketnetwork

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/localmarket"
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
	// failure is why the services cannot start, awaited what they wait for, and running is true if they have.
	failure, awaited error
	running          bool
	// misconfigured is what is wrong with the ingress, a listener or an override of a market that runs.
	misconfigured error
	// components are the probes on the market's own port, and outside those through its ingress.
	components, outside []api.NetworkComponent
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
	var foreign, unapplied, unready []string
	failure := cmp.Or(f.failure, f.misconfigured)
	for i, app := range f.apps {
		line := fmt.Sprintf("%s is %s", app.Name, app.Phase)
		if app.Message != "" {
			line += ": " + app.Message
		}
		if app.Phase == api.AppFailed && !app.applied && f.running {
			failure = cmp.Or(failure, errors.New(line))
		}
		switch wanted := f.spec.Apps[i]; {
		case app.foreign:
			foreign, unapplied = append(foreign, line), append(unapplied, line)
		case !app.applied:
			unapplied = append(unapplied, line)
		case app.Phase != api.AppReady && !wanted.Suspend && !wanted.Stopped && !wanted.Remote:
			unready = append(unready, line)
		}
	}
	reason, unavailable := judgeServices(f)
	verifier := condition(api.ConditionVerifierPassed, "Probe", slices.Concat(unavailable, unapplied, unready))
	if f.spec.Suspend {
		verifier = condition(api.ConditionVerifierPassed, "Suspended", []string{"the market is suspended"})
	}
	v := summary{phase: api.NetworkReady, conditions: []metav1.Condition{
		condition(api.ConditionServicesReady, reason, unavailable), condition(api.ConditionOneStore, "Apart", foreign),
		condition(api.ConditionChildrenApplied, "RootNotServed", unapplied), verifier,
	}}
	if f.spec.Ingress != (api.NetworkIngress{}) {
		v.conditions = append(v.conditions, judgeIngress(f, api.ConditionAliceIngressReady, localmarket.Alice), judgeIngress(f, api.ConditionBobIngressReady, localmarket.Bob))
	}
	// A market says that it is suspended only when no app can still make a contract.
	trading := slices.ContainsFunc(f.apps, func(app appFacts) bool { return app.applied && app.Message == notObserved })
	switch {
	case failure != nil:
		v.phase, v.message = api.NetworkFailed, fmt.Sprintf("%.2000s", failure)
	case f.spec.Suspend && trading:
		v.phase, v.message = api.NetworkPending, "waiting for the apps to suspend"
	case f.spec.Suspend:
		v.phase = api.NetworkSuspended
	case verifier.Status != metav1.ConditionTrue:
		v.phase, v.message = api.NetworkPending, verifier.Message
	}
	return v
}

func problems(components []api.NetworkComponent) (lines []string) {
	for _, component := range components {
		if component.Problem != "" {
			lines = append(lines, component.Name+": "+component.Problem)
		}
	}
	return lines
}

// judgeServices returns why the services are not ready, if they are not.
func judgeServices(f facts) (reason string, faults []string) {
	switch err := cmp.Or(f.failure, f.awaited); {
	case err != nil:
		return "Waiting", []string{err.Error()}
	case !f.running:
		return "Waiting", []string{"no service has been started"}
	case problems(f.components) != nil:
		return "Waiting", problems(f.components)
	}
	return "Endpoints", problems(f.outside)
}

// judgeIngress returns a PDS's condition. Its message is the PDS's origin at the ingress, or why it does not answer there.
func judgeIngress(f facts, name, pds string) metav1.Condition {
	i := slices.IndexFunc(f.outside, func(component api.NetworkComponent) bool { return component.Name == pds })
	switch {
	case i < 0:
		return condition(name, "Waiting", []string{"the PDS does not run"})
	case f.outside[i].Problem != "":
		return condition(name, "Probe", []string{f.outside[i].Problem})
	}
	passed := condition(name, "", nil)
	passed.Message = f.outside[i].URL
	return passed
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

// isSameApp is false for an app whose object must be made anew.
func isSameApp(a, b api.NetworkAppStatus) bool {
	return a.Name == b.Name && a.Kind == b.Kind && a.Remote == b.Remote && a.Namespace == b.Namespace
}

// listApps returns the apps that the status lists: those of the spec in its order, and then those still to be removed.
func listApps(network *api.MarketNetwork) []api.NetworkAppStatus {
	left := slices.Clone(network.Status.Apps)
	var listed []api.NetworkAppStatus
	for _, wanted := range network.Spec.Apps {
		app := api.NetworkAppStatus{Name: wanted.Name, Kind: wanted.Kind, Remote: wanted.Remote, Namespace: api.AppNamespace(network.Name, cmp.Or(wanted.SSH.Gateway, wanted.Name))}
		if i := slices.IndexFunc(left, func(known api.NetworkAppStatus) bool { return isSameApp(app, known) }); i >= 0 {
			app = left[i]
			left = slices.Delete(left, i, i+1)
		}
		app.Phase = cmp.Or(app.Phase, api.AppPending)
		listed = append(listed, app)
	}
	return append(listed, left...)
}
