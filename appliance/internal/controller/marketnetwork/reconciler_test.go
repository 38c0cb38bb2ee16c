//go:build linux

package marketnetwork

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/localmarkets"
)

// fakeServices runs one market. A crash loses only running, which is its instance id.
type fakeServices struct {
	steps   *controllertest.Steps
	running string
	// stored has each instance's database under its id, and each password under the id and the app's name.
	stored map[string]bool
	// written has the peers of each remote app, and the keys of each SSH gateway.
	written            map[string][]string
	vaultErr, eraseErr error
}

func (f *fakeServices) Check(context.Context) error { return f.vaultErr }

func (f *fakeServices) Running(n *api.MarketNetwork) bool {
	return f.running != "" && f.running == n.Status.InstanceID
}

func (f *fakeServices) Access(*api.MarketNetwork) (api.MarketAccess, string) {
	return api.MarketAccess{PLCURL: "https://plc.test", IngressHost: "market.test"}, "https://bob.test"
}

func (f *fakeServices) Probe(context.Context, *api.MarketNetwork) []api.NetworkComponent {
	return []api.NetworkComponent{{Name: "plc"}}
}

func (f *fakeServices) Expose(context.Context, *api.MarketNetwork) localmarkets.Exposure {
	return localmarkets.Exposure{}
}

func (f *fakeServices) Connected(*api.MarketNetwork, api.NetworkAppStatus) bool { return false }

func (f *fakeServices) Introduce(_ context.Context, _ *api.MarketNetwork, app api.NetworkAppStatus, peers []string) error {
	return f.steps.Do(func() error { f.written[app.Name] = peers; return nil })
}

func (f *fakeServices) Dismiss(ctx context.Context, n *api.MarketNetwork, app api.NetworkAppStatus) error {
	return f.Introduce(ctx, n, app, nil)
}

func (f *fakeServices) SetSSHKeys(ctx context.Context, n *api.MarketNetwork, app api.NetworkAppStatus, lines []string) error {
	return f.Introduce(ctx, n, app, lines)
}

func (f *fakeServices) Start(_ context.Context, n *api.MarketNetwork, listener net.Listener, create bool) error {
	defer listener.Close()
	if !create && !f.stored[n.Status.InstanceID] {
		return errors.New("the database is missing")
	}
	return f.steps.Do(func() error { f.running, f.stored[n.Status.InstanceID] = n.Status.InstanceID, true; return nil })
}

func (f *fakeServices) Stop(string) { f.running = "" }

func (f *fakeServices) Erase(_ context.Context, n *api.MarketNetwork) error {
	if f.eraseErr != nil {
		return f.eraseErr
	}
	return f.steps.Do(func() error { delete(f.stored, n.Status.InstanceID); return nil })
}

func (f *fakeServices) Account(_ context.Context, _ *api.MarketNetwork, app api.NetworkAppStatus) (api.MarketAccount, string, error) {
	return api.MarketAccount{Handle: app.Name}, "did:web:" + app.Name, nil
}

func (f *fakeServices) StorePassword(_ context.Context, n *api.MarketNetwork, app api.NetworkAppStatus) error {
	return f.steps.Do(func() error { f.stored[n.Status.InstanceID+"/"+app.Name] = true; return nil })
}

func (f *fakeServices) DeletePassword(_ context.Context, n *api.MarketNetwork, app api.NetworkAppStatus) error {
	return f.steps.Do(func() error { delete(f.stored, n.Status.InstanceID+"/"+app.Name); return nil })
}

type fixture struct {
	*testing.T
	objects  client.WithWatch
	services *fakeServices
	network  *api.MarketNetwork
}

func newFixture(t *testing.T, steps *controllertest.Steps, change func(fixture)) fixture {
	f := fixture{t, controllertest.NewAPI().Build(), &fakeServices{steps: steps, stored: map[string]bool{}, written: map[string][]string{}}, &api.MarketNetwork{
		ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "local"},
		Spec: api.MarketNetworkSpec{Profile: api.NetworkProfile, BindAddress: "127.0.0.1", Apps: []api.NetworkApp{
			{Name: "seller", Kind: api.KindBidder}, {Name: "buyer", Kind: api.KindRequester},
		}},
	}}
	change(f)
	f.must(f.objects.Create(t.Context(), f.network))
	return f
}

func unchanged(fixture) {}

func (f fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f fixture) reconciler() *Reconciler {
	return &Reconciler{Objects: f.services.steps.Client(f.objects), Services: f.services, Vault: f.services, Log: slog.New(slog.DiscardHandler)}
}

func (f fixture) apps() (bidders []api.MarketBidder, requesters []api.MarketRequester) {
	var b api.MarketBidderList
	var r api.MarketRequesterList
	f.must(errors.Join(f.objects.List(f.Context(), &b), f.objects.List(f.Context(), &r)))
	return b.Items, r.Items
}

// settle reconciles a few times, makes the apps Ready, restarts after a crash, and checks the start of "PHASE: MESSAGE", or "gone".
func (f fixture) settle(want string) {
	f.Helper()
	key := client.ObjectKeyFromObject(f.network)
	for range 4 {
		_, err := f.reconciler().Reconcile(f.Context(), reconcile.Request{NamespacedName: key})
		if f.must(err); f.services.steps.Crashed() {
			f.services.running = ""
			f.services.steps.Restart()
		}
		bidders, requesters := f.apps()
		for _, b := range bidders {
			b.Status.Phase, b.Status.ObservedGeneration = api.AppReady, b.Generation
			f.must(f.objects.Status().Update(f.Context(), &b))
		}
		for _, r := range requesters {
			r.Status.Phase, r.Status.ObservedGeneration = api.AppReady, r.Generation
			f.must(f.objects.Status().Update(f.Context(), &r))
		}
	}
	got := "gone"
	if err := f.objects.Get(f.Context(), key, f.network); err == nil {
		got = string(f.network.Status.Phase) + ": " + f.network.Status.Message
	}
	if !strings.HasPrefix(got, want) {
		f.Fatalf("the market is %q, want %q", got, want)
	}
}

func TestWhichMarketsRun(t *testing.T) {
	foreign := func(f fixture) {
		f.must(f.objects.Create(f.Context(), &api.MarketBidder{ObjectMeta: metav1.ObjectMeta{Namespace: "local--seller", Name: "seller"}}))
	}
	for name, test := range map[string]struct {
		change func(fixture)
		want   string
		stored int
	}{
		"all is well":              {unchanged, "Ready", 3},
		"another namespace":        {func(f fixture) { f.network.Namespace = "other" }, "Failed: a local market must be in the namespace", 0},
		"another profile":          {func(f fixture) { f.network.Spec.Profile = "other" }, "Failed: there is no profile", 0},
		"suspended from the start": {func(f fixture) { f.network.Spec.Suspend = true }, "Suspended", 0},
		"a sealed vault":           {func(f fixture) { f.services.vaultErr = errors.New("sealed") }, "Pending: the vault is not ready", 0},
		"an app's name is taken":   {foreign, "Pending: seller is Pending: an object that this market did not make", 2},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, new(controllertest.Steps), test.change)
			if f.settle(test.want); len(f.services.stored) != test.stored || (f.services.running != "") != (test.stored > 0) {
				t.Errorf("the services are %+v", f.services)
			}
		})
	}
}

func TestCrashAfterEachStep(t *testing.T) {
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
		f := newFixture(t, steps, unchanged)
		f.settle("Ready")
		bidders, requesters := f.apps()
		if len(f.services.stored) != 3 || !slices.Equal(bidders[0].Spec.Trust, []string{"did:web:buyer"}) || !slices.Equal(requesters[0].Spec.BidderDIDs, []string{"did:web:seller"}) {
			t.Fatalf("stored are %v, and the apps are %+v and %+v", f.services.stored, bidders[0].Spec, requesters[0].Spec)
		}
		// The requester takes a while to release its contracts, and needs the bidder and the services for that.
		requesters[0].Finalizers = []string{"test/release"}
		f.must(errors.Join(f.objects.Update(t.Context(), &requesters[0]), f.objects.Delete(t.Context(), f.network)))
		f.settle("Deleting: waiting for buyer")
		if bidders, requesters = f.apps(); len(bidders) != 1 || f.services.running == "" || len(f.services.stored) != 3 {
			t.Fatalf("there are %d bidders, and the services are %+v", len(bidders), f.services)
		}
		requesters[0].Finalizers = nil
		f.must(f.objects.Update(t.Context(), &requesters[0]))
		f.settle("gone")
		if bidders, _ = f.apps(); len(bidders) > 0 || f.services.running != "" || len(f.services.stored) > 0 {
			t.Errorf("there are %d bidders, and the services are %+v", len(bidders), f.services)
		}
	})
}

func TestAChangeOfTheApps(t *testing.T) {
	f := newFixture(t, new(controllertest.Steps), unchanged)
	f.settle("Ready")
	f.network.Spec.Apps = []api.NetworkApp{{Name: "buyer", Kind: api.KindGateway}}
	f.must(f.objects.Update(t.Context(), f.network))
	f.settle("Pending: buyer is Pending")
	bidders, requesters := f.apps()
	if kept := f.services.stored[f.network.Status.InstanceID+"/buyer"]; !kept || len(f.services.stored) != 2 || len(bidders)+len(requesters) > 0 {
		t.Errorf("stored are %v, with %d bidders and %d requesters", f.services.stored, len(bidders), len(requesters))
	}
}

func TestASuspendedMarketServesAndCreatesNoApp(t *testing.T) {
	f := newFixture(t, new(controllertest.Steps), unchanged)
	f.settle("Ready")
	f.network.Spec.Suspend, f.network.Spec.Apps = true, append(f.network.Spec.Apps, api.NetworkApp{Name: "late", Kind: api.KindBidder})
	f.must(f.objects.Update(t.Context(), f.network))
	f.services.running = ""
	f.settle("Suspended")
	if bidders, _ := f.apps(); len(bidders) != 1 || !bidders[0].Spec.Suspend || f.services.running == "" {
		t.Errorf("the bidders are %+v, and the services %+v", bidders, f.services)
	}
}

func TestLostStateIsNotCreatedAgain(t *testing.T) {
	f := newFixture(t, new(controllertest.Steps), unchanged)
	f.settle("Ready")
	f.services.running, f.services.stored = "", map[string]bool{}
	f.settle("Failed: the database is missing")
}

func TestTheObjectStaysUntilItsStateIsErased(t *testing.T) {
	f := newFixture(t, new(controllertest.Steps), unchanged)
	f.settle("Ready")
	f.services.eraseErr = errors.New("no database")
	f.must(f.objects.Delete(t.Context(), f.network))
	f.settle("Deleting: waiting to erase")
	f.services.eraseErr = nil
	f.settle("gone")
}

func TestResumeMarksTheStatusesAsOutOfDate(t *testing.T) {
	f := newFixture(t, new(controllertest.Steps), unchanged)
	f.settle("Ready")
	f.services.running = ""
	f.must(f.reconciler().Resume(t.Context()))
	f.must(f.objects.Get(t.Context(), client.ObjectKeyFromObject(f.network), f.network))
	if bidders, _ := f.apps(); f.services.running == "" || f.network.Status.Phase != api.NetworkPending || bidders[0].Status.ObservedGeneration != 0 {
		t.Errorf("the market is %s, the bidder %+v, and the services %+v", f.network.Status.Phase, bidders[0].Status, f.services)
	}
	f.settle("Ready")
}

func TestARemoteAppHasVouchesAndNoObject(t *testing.T) {
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
		f := newFixture(t, steps, func(f fixture) {
			f.network.Spec.Apps = append(f.network.Spec.Apps, api.NetworkApp{Name: "far", Kind: api.KindBidder, Remote: true})
		})
		f.settle("Ready")
		bidders, requesters := f.apps()
		if asked := requesters[0].Spec.BidderDIDs; len(bidders) != 1 || len(f.services.stored) != 3 || !slices.Contains(asked, "did:web:far") ||
			!slices.Equal(f.services.written["far"], []string{"did:web:buyer"}) {
			t.Fatalf("there are %d bidders, the requester asks %v, and the services are %+v", len(bidders), asked, f.services)
		}
		f.network.Spec.Apps = f.network.Spec.Apps[:2]
		f.must(f.objects.Update(t.Context(), f.network))
		f.settle("Ready")
		if _, requesters = f.apps(); f.services.written["far"] != nil || len(requesters[0].Spec.Trust) != 1 || len(f.network.Status.Apps) != 2 {
			t.Errorf("after its removal the requester trusts %v, and the services are %+v", requesters[0].Spec.Trust, f.services)
		}
	})
}

func TestOverrides(t *testing.T) {
	for _, test := range []struct{ component, patch, want string }{
		{"seller", `{"sell": {"maxGuests": 3}}`, "Ready"},
		{"seller", `{"sale": {}}`, "Failed: seller is Failed: overrides.seller"},
		{"seller", `{"suspend": false}`, "Failed: seller is Failed: overrides.seller: the market sets suspend"},
		{"nobody", `{}`, `Failed: overrides: the market has no service or app "nobody"`},
	} {
		f := newFixture(t, new(controllertest.Steps), unchanged)
		f.settle("Ready")
		f.network.Spec.Overrides = map[string]runtime.RawExtension{test.component: {Raw: []byte(test.patch)}}
		f.must(f.objects.Update(t.Context(), f.network))
		f.settle(test.want)
		if bidders, _ := f.apps(); (bidders[0].Spec.Sell.MaxGuests == 3) != (test.want == "Ready") || len(bidders[0].Spec.Trust) != 1 {
			t.Errorf("%s leaves the bidder with %+v", test.patch, bidders[0].Spec)
		}
	}
}
