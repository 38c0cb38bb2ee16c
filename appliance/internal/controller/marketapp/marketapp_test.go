//go:build linux

package marketapp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bluesky-social/indigo/atproto/atclient"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/internal/refusal"
)

func TestNextAction(t *testing.T) {
	current, outdated := app.State{Running: true, UpToDate: true}, app.State{Running: true}
	for name, test := range map[string]struct {
		facts facts
		want  action
	}{
		"new":                      {facts{}, restart},
		"up to date":               {facts{State: current}, keep},
		"its spec has changed":     {facts{State: outdated}, restart},
		"stopped":                  {facts{State: outdated, stopped: true, loggedIn: true}, stop},
		"deleted before any login": {facts{deleting: true}, stop},
		"deleted":                  {facts{State: outdated, deleting: true, loggedIn: true}, restart},
		"deleted while stopped":    {facts{deleting: true, stopped: true, loggedIn: true}, restart},
		"deleted and up to date":   {facts{State: current, deleting: true, loggedIn: true}, keep},
	} {
		if got := nextAction(test.facts); got != test.want {
			t.Errorf("%s: got action %d, want %d", name, got, test.want)
		}
	}
}

func TestDecide(t *testing.T) {
	down := errors.New("down")
	wrongPassword, limited := &atclient.APIError{StatusCode: http.StatusUnauthorized}, &atclient.APIError{StatusCode: http.StatusTooManyRequests}
	changed := refusal.Named(http.StatusConflict, "AccountChanged", "changed")
	status := func(phase api.AppPhase, message string, requeueAfter time.Duration) outcome {
		return outcome{phase: phase, message: message, requeueAfter: requeueAfter}
	}
	erase := outcome{erase: true}
	for name, test := range map[string]struct {
		facts facts
		want  outcome
	}{
		"running":                 {facts{State: app.State{Running: true, Problems: "slow"}}, status(api.AppReady, "slow", resyncPeriod)},
		"suspended":               {facts{State: app.State{Running: true, Suspended: true}}, status(api.AppSuspended, "it makes no new contracts", resyncPeriod)},
		"suspended for a reason":  {facts{State: app.State{Running: true, Suspended: true, Problems: "no KVM"}}, status(api.AppSuspended, "no KVM", resyncPeriod)},
		"stopped":                 {facts{stopped: true}, status(api.AppPending, "stopped", 0)},
		"unreachable":             {facts{State: app.State{Running: true, Unreachable: true, Problems: "no relay"}}, status(api.AppPending, "no relay", resyncPeriod)},
		"deaf":                    {facts{State: app.State{Running: true, Deaf: true, Problems: "no stream"}}, status(api.AppPending, "it hears nothing: no stream", resyncPeriod)},
		"its PDS is down":         {facts{startErr: down}, status(api.AppPending, "down", startRetry)},
		"a wrong password":        {facts{startErr: wrongPassword}, status(api.AppPending, wrongPassword.Error(), refusedRetry)},
		"too many logins":         {facts{startErr: limited}, status(api.AppPending, limited.Error(), refusedRetry)},
		"another account":         {facts{startErr: changed}, status(api.AppPending, "changed", refusedRetry)},
		"deleted, PDS down":       {facts{deleting: true, loggedIn: true, startErr: down}, status(api.AppDeleting, "waiting to tell its peers: down", startRetry)},
		"deleted, PDS stays down": {facts{deleting: true, loggedIn: true, startErr: down, overdue: true}, erase},
		"deleted, login refused":  {facts{deleting: true, loggedIn: true, startErr: wrongPassword}, erase},
		"deleted, with contracts": {facts{deleting: true, openContracts: 2}, status(api.AppDeleting, "ending 2 contracts", time.Second/2)},
		"deleted, cannot end any": {facts{deleting: true, endErr: down}, status(api.AppDeleting, "ending 0 contracts", time.Second/2)},
		"deleted, contracts stay": {facts{deleting: true, openContracts: 2, overdue: true}, erase},
		"deleted, nothing left":   {facts{deleting: true, loggedIn: true}, erase},
	} {
		if got := decide(test.facts); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

// fakeApps runs one app. A crash loses only running, which is the generation that the app was started with.
type fakeApps[T client.Object] struct {
	steps     *controllertest.Steps
	running   int64
	stored    bool
	contracts int
	startErr  error
	// lastStopped is the object of the last Stop, and whileStarting is called in Start.
	lastStopped   T
	whileStarting func()
}

func (f *fakeApps[T]) Observe(_ context.Context, o T) app.State {
	return app.State{Running: f.running != 0, UpToDate: f.running == o.GetGeneration(), Origin: "https://app.test"}
}

func (f *fakeApps[T]) Prepare(context.Context, T) (string, error) { return "logging in", nil }

func (f *fakeApps[T]) Start(_ context.Context, o T) error {
	f.whileStarting()
	return f.steps.Do(func() error {
		if f.stored = true; f.startErr == nil {
			_, status := commonFields(o)
			f.running, status.DID = o.GetGeneration(), "did:web:app.test"
		}
		return f.startErr
	})
}

func (f *fakeApps[T]) Stop(_ context.Context, o T) { f.running, f.lastStopped = 0, o }

func (f *fakeApps[T]) EndContracts(context.Context, T) (int, error) {
	open := f.contracts
	return open, f.steps.Do(func() error {
		if f.running != 0 {
			f.contracts = max(open-1, 0)
		}
		return nil
	})
}

func (f *fakeApps[T]) Erase(context.Context, T) error {
	return f.steps.Do(func() error { f.stored = f.running != 0; return nil })
}

type fixture[T client.Object] struct {
	*testing.T
	objects      client.WithWatch
	apps         *fakeApps[T]
	kind, object T
}

func newFixture[T client.Object](t *testing.T, kind T, steps *controllertest.Steps) *fixture[T] {
	f := &fixture[T]{t, controllertest.NewAPI().Build(), &fakeApps[T]{steps: steps, whileStarting: func() {}}, kind, kind.DeepCopyObject().(T)}
	f.object.SetNamespace("ns")
	f.object.SetName("app")
	f.must(f.objects.Create(t.Context(), f.object))
	return f
}

func (f *fixture[T]) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// status reads the object again, and returns its phase and message, or "gone".
func (f *fixture[T]) status() string {
	if err := f.objects.Get(f.Context(), client.ObjectKeyFromObject(f.object), f.object); err != nil {
		f.must(client.IgnoreNotFound(err))
		return "gone"
	}
	_, status := commonFields(f.object)
	return fmt.Sprintf("%s: %s", status.Phase, status.Message)
}

// settle reconciles a few times, restarts after a crash, and checks the status.
func (f *fixture[T]) settle(want string) {
	f.Helper()
	for range 5 {
		r := &Reconciler[T]{Kind: f.kind, Objects: f.apps.steps.Client(f.objects), Apps: f.apps, Log: slog.New(slog.DiscardHandler)}
		if _, err := r.Reconcile(f.Context(), reconcile.Request{NamespacedName: client.ObjectKeyFromObject(f.object)}); f.apps.steps.Crashed() {
			f.apps.running = 0
			f.apps.steps.Restart()
		} else {
			f.must(err)
		}
		if f.status(); f.apps.stored && len(f.object.GetFinalizers()) == 0 {
			f.Fatal("the app has stored something, and has no finalizer")
		}
	}
	if got := f.status(); got != want {
		f.Fatalf("the app is %q, want %q", got, want)
	}
}

func (f *fixture[T]) setStopped(stopped bool) {
	spec, _ := commonFields(f.object)
	spec.Stopped = stopped
	f.must(f.objects.Update(f.Context(), f.object))
}

func wholeLife[T client.Object](kind T) func(*testing.T, *controllertest.Steps) {
	return func(t *testing.T, steps *controllertest.Steps) {
		f := newFixture(t, kind, steps)
		f.settle("Ready: ")
		if _, status := commonFields(f.object); status.DID == "" || status.Endpoint != "https://app.test" || status.ObservedGeneration != 1 {
			t.Errorf("the status is %+v", status)
		}
		f.apps.contracts = 2
		f.setStopped(true)
		if f.settle("Pending: stopped"); f.apps.running != 0 || f.apps.contracts != 2 || !f.apps.stored {
			t.Errorf("a stopped app has %+v", f.apps)
		}
		f.must(f.objects.Delete(t.Context(), f.object))
		if f.settle("gone"); f.apps.running != 0 || f.apps.contracts != 0 || f.apps.stored {
			t.Errorf("a deleted app has %+v", f.apps)
		}
	}
}

func TestCrashAfterEachStep(t *testing.T) {
	t.Run("bidder", func(t *testing.T) { controllertest.CrashAfterEachStep(t, wholeLife(new(api.MarketBidder))) })
	t.Run("requester", func(t *testing.T) { controllertest.CrashAfterEachStep(t, wholeLife(new(api.MarketRequester))) })
}

func TestProgressIsShownOnlyAtTheFirstAttempt(t *testing.T) {
	f := newFixture(t, new(api.MarketBidder), new(controllertest.Steps))
	var shown []string
	f.apps.startErr, f.apps.whileStarting = errors.New("down"), func() { shown = append(shown, f.status()) }
	if f.settle("Pending: down"); shown[0] != "Pending: logging in" || shown[1] != "Pending: down" {
		t.Errorf("while it started, the status was %q", shown)
	}
}

func TestADeletionGivesUpOnAPDSThatStaysDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, new(api.MarketRequester), new(controllertest.Steps))
		f.settle("Ready: ")
		f.apps.running, f.apps.startErr = 0, errors.New("down")
		f.must(f.objects.Delete(t.Context(), f.object))
		f.settle("Deleting: waiting to tell its peers: down")
		time.Sleep(deletionTimeout)
		f.settle("gone")
	})
}

// A bidder's Stop applies the settings of the guests that run on, so it needs the stored spec and status.
func TestAStoppedBidderIsStoppedWithItsGuestsAfterARestart(t *testing.T) {
	f := newFixture(t, new(api.MarketBidder), new(controllertest.Steps))
	f.setStopped(true)
	f.object.Status.Guests = []api.SoldGuest{{ID: "guest", Since: metav1.Now(), ExpiresAt: metav1.Now()}}
	f.must(f.objects.Status().Update(t.Context(), f.object))
	if f.settle("Pending: stopped"); !f.apps.lastStopped.Spec.Stopped || len(f.apps.lastStopped.Status.Guests) != 1 {
		t.Errorf("Stop got %+v", f.apps.lastStopped)
	}
}

func TestAnAppStopsWhenItsFinalizerIsRemoved(t *testing.T) {
	f := newFixture(t, new(api.MarketRequester), new(controllertest.Steps))
	f.settle("Ready: ")
	f.object.Finalizers, f.apps.stored = nil, false
	f.must(errors.Join(f.objects.Update(t.Context(), f.object), f.objects.Delete(t.Context(), f.object)))
	if f.settle("gone"); f.apps.running != 0 || f.apps.lastStopped.Name != "app" {
		t.Errorf("the app has %+v", f.apps)
	}
}
