//go:build linux

package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/quota"
)

const (
	prod     = "profile: prod, admission: {operator: 'did:web:op.test'}, ingress: {sharedPort: true}, "
	identity = prod + "identity: {handle: gate.test, passwordRef: p}, "
	borrowed = "profile: requester, requesterRef: {name: other}, "
	ann      = "did:web:ann.test"
)

// fakeHost is one gateway's server, with the rest of the appliance. A crash loses open and serving.
type fakeHost struct {
	// Servers is nil. It stands for the methods that only the watches and the publisher call.
	Servers
	steps                  *controllertest.Steps
	open, serving, secrets bool
	accounts               []string
	// failing has the error of each method that fails.
	failing map[string]error
}

func (f *fakeHost) Accounts(context.Context, *api.Gateway) ([]string, error) {
	return f.accounts, f.failing["Accounts"]
}

func (f *fakeHost) Open(context.Context, *api.Gateway, api.MarketAccess) (string, error) {
	f.open = f.open || f.failing["Open"] == nil
	return "https://gate.test", f.failing["Open"]
}

func (f *fakeHost) Serve(context.Context, *api.Gateway) error {
	if f.serving || f.failing["Serve"] != nil {
		return f.failing["Serve"]
	}
	return f.steps.Do(func() error { f.serving, f.secrets = true, true; return nil })
}

func (f *fakeHost) Erase(context.Context, *api.Gateway) error {
	return f.steps.Do(func() error { f.secrets, f.accounts = f.open, nil; return nil })
}

func (f *fakeHost) ResolveOperator(context.Context, *api.Gateway) error { return f.failing["Resolve"] }
func (f *fakeHost) Update(*api.Gateway)                                 {}
func (f *fakeHost) Stop(types.NamespacedName)                           { f.open, f.serving = false, false }
func (f *fakeHost) Check(context.Context) error                         { return f.failing["Check"] }
func (f *fakeHost) Runs(c *api.Cluster) bool                            { return c.Name != "elsewhere" }
func (f *fakeHost) AgentIn(string) (api.Download, error)                { return api.Download{}, errors.New("empty") }

type fixture struct {
	*testing.T
	objects client.WithWatch
	host    *fakeHost
	g       *api.Gateway
	// requesterPhase is what each requester becomes.
	requesterPhase api.AppPhase
}

func newFixture(t *testing.T, steps *controllertest.Steps, spec string) *fixture {
	// The fake API validates nothing, so this stands for a schema that refuses a policy.
	objects := interceptor.NewClient(controllertest.NewAPI().Build(), interceptor.Funcs{
		Create: func(ctx context.Context, c client.WithWatch, o client.Object, options ...client.CreateOption) error {
			if r, ok := o.(*api.MarketRequester); ok && r.Spec.Policy == "bad" {
				return apierrors.NewInvalid(schema.GroupKind{}, r.Name, field.ErrorList{field.Forbidden(field.NewPath("policy"), "bad")})
			}
			return c.Create(ctx, o, options...)
		},
	})
	f := &fixture{t, objects, &fakeHost{steps: steps}, &api.Gateway{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "gate"}}, api.AppReady}
	f.must(yaml.UnmarshalStrict([]byte("{"+spec+"}"), &f.g.Spec))
	f.must(objects.Create(t.Context(), f.g))
	return f
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) requesters() []api.MarketRequester {
	var list api.MarketRequesterList
	f.must(f.objects.List(f.Context(), &list))
	return list.Items
}

// settle reconciles a few times, runs the requesters, restarts after a crash, and checks the start of "PHASE: MESSAGE", or "gone".
func (f *fixture) settle(want string) {
	f.Helper()
	key, host := client.ObjectKeyFromObject(f.g), f.host
	for range 5 {
		r := &Reconciler{Objects: host.steps.Client(f.objects), Cache: f.objects, Servers: host, Vault: host, Clusters: host, Downloads: host, Log: slog.New(slog.DiscardHandler)}
		_, err := r.Reconcile(f.Context(), reconcile.Request{NamespacedName: key})
		if f.must(err); host.steps.Crashed() {
			host.Stop(key)
			host.steps.Restart()
		}
		for _, requester := range f.requesters() {
			if requester.Status.Phase, requester.Status.ObservedGeneration = f.requesterPhase, requester.Generation; f.requesterPhase == api.AppReady {
				requester.Status.DID = ann
			}
			f.must(f.objects.Status().Update(f.Context(), &requester))
		}
	}
	got := "gone"
	if err := f.objects.Get(f.Context(), key, f.g); err == nil {
		got = string(f.g.Status.Phase) + ": " + f.g.Status.Message
	}
	if !strings.HasPrefix(got, want) {
		f.Fatalf("the gateway is %q, want %q", got, want)
	}
}

func (f *fixture) addRequester(name string) {
	f.must(f.objects.Create(f.Context(), &api.MarketRequester{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}}))
}

func (f *fixture) addCluster(name string, gateway api.GatewayRef, finalizers ...string) *api.Cluster {
	c := api.NewCluster(name, ann)
	c.Spec.Gateway, c.Finalizers = gateway, finalizers
	f.must(f.objects.Create(f.Context(), c))
	return c
}

// addContract adds one whose release takes until finish is called.
func (f *fixture) addContract() *api.ComputeContract {
	c := &api.ComputeContract{ObjectMeta: metav1.ObjectMeta{
		Namespace: "ns", Name: "vm", Labels: map[string]string{api.GatewayLabel: string(f.g.UID)}, Finalizers: []string{"test/slow"},
	}}
	f.must(f.objects.Create(f.Context(), c))
	return c
}

func (f *fixture) isDeleted(o client.Object) bool {
	f.must(f.objects.Get(f.Context(), client.ObjectKeyFromObject(o), o))
	return o.GetDeletionTimestamp() != nil
}

func (f *fixture) finish(o client.Object) {
	if !f.isDeleted(o) {
		f.Fatalf("%s is not being deleted", o.GetName())
	}
	o.SetFinalizers(nil)
	f.must(f.objects.Update(f.Context(), o))
}

func TestEachRow(t *testing.T) {
	broken, nothing := errors.New("broken"), func(*fixture) {}
	fail := func(method string, err error) func(*fixture) {
		return func(f *fixture) { f.host.failing = map[string]error{method: err} }
	}
	pending, lend := func(f *fixture) { f.requesterPhase = api.AppPending }, func(f *fixture) { f.addRequester("other") }
	// afterReady changes a gateway that has been Ready.
	afterReady := func(change func(*fixture)) func(*fixture) {
		return func(f *fixture) {
			lend(f)
			f.settle("Ready")
			change(f)
			f.must(f.objects.Update(f.Context(), f.g))
		}
	}
	suspend := func(f *fixture) { f.g.Spec.Suspend = true }
	for name, test := range map[string]struct {
		spec    string
		prepare func(*fixture)
		want    string
		// components has a minus before each that is not ready.
		components string
		serving    bool
	}{
		"all is well":                  {prod, nothing, "Ready", "vault api identity", true},
		"an invalid spec":              {"profile: staging", nothing, "Failed: there is no profile", "", false},
		"a spec that became invalid":   {prod, afterReady(func(f *fixture) { f.g.Spec.Profile = "staging" }), "Failed", "", true},
		"a valid override":             {prod + "overrides: {clusters: {sleepAfter: 10m}}", nothing, "Ready", "vault api identity", true},
		"an invalid override":          {prod + "overrides: {requester: {policy: bad}}", nothing, "Failed: overrides.requester: policy", "", false},
		"no downloads":                 {prod + "options: {downloads-dir: /none}", nothing, "Failed: the option downloads-dir", "", false},
		"stopped":                      {prod, afterReady(func(f *fixture) { f.g.Spec.Stopped = true }), "Pending: stopped", "", false},
		"suspended from the start":     {identity + "suspend: true", nothing, "Suspended", "", false},
		"suspended":                    {identity, afterReady(suspend), "Suspended", "vault api requester", true},
		"a sealed vault":               {prod, fail("Check", broken), "Provisioning: waiting for the vault", "-vault", false},
		"no endpoint":                  {prod, fail("Open", broken), "Provisioning: waiting for the API", "vault -api", false},
		"an invalid network":           {prod, fail("Open", quota.Invalid(broken)), "Failed: waiting for the API", "vault -api", false},
		"no OAuth key":                 {prod, fail("Serve", broken), "Provisioning: waiting for the API", "vault api", false},
		"no list of accounts":          {prod, fail("Accounts", broken), "Provisioning: broken", "vault api", true},
		"an unknown operator":          {prod, fail("Resolve", broken), "Provisioning: broken", "vault api -identity", true},
		"its own requester":            {identity, nothing, "Ready", "vault api requester identity", true},
		"its own requester is pending": {identity, pending, "Provisioning: waiting for the requester gate", "vault api -requester", false},
		"its requester's name is used": {identity, func(f *fixture) { f.addRequester("gate") }, "Failed: the MarketRequester gate is not", "vault api", false},
		"an account's is pending":      {prod, func(f *fixture) { pending(f); f.host.accounts = []string{ann} }, "Ready", "vault api identity", true},
		"a referenced requester":       {borrowed, lend, "Ready", "requester vault api identity", true},
		"that does not exist":          {borrowed, nothing, "Provisioning: waiting for the requester other, which does not", "-requester", false},
		"that was never ready":         {borrowed, func(f *fixture) { lend(f); pending(f) }, "Provisioning: waiting for the requester other", "-requester", false},
		"that is no longer ready":      {borrowed, afterReady(pending), "Provisioning: waiting for the requester other", "-requester vault api", true},
		"that is not needed":           {borrowed, afterReady(func(f *fixture) { pending(f); suspend(f) }), "Suspended", "-requester vault api", true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, new(controllertest.Steps), test.spec)
			test.prepare(f)
			f.settle(test.want)
			var components []string
			for _, c := range f.g.Status.Components {
				components = append(components, map[bool]string{false: "-"}[c.Ready]+c.Name)
			}
			if got := strings.Join(components, " "); got != test.components || f.host.serving != test.serving {
				t.Errorf("the components are %q, and serving is %t; want %q and %t", got, f.host.serving, test.components, test.serving)
			}
		})
	}
}

func TestRequestersFollowTheSpec(t *testing.T) {
	f := newFixture(t, new(controllertest.Steps), identity)
	f.host.accounts = []string{ann}
	f.settle("Ready")
	f.g.Spec.Identity, f.g.Spec.Suspend, f.host.accounts = nil, true, []string{ann, "did:web:late.test"}
	f.must(f.objects.Update(t.Context(), f.g))
	f.settle("Suspended")
	found := f.requesters()
	if len(found) != 1 || found[0].Spec.Account.Handle != ann || !found[0].Spec.Suspend || found[0].Spec.SharedOrigin != "https://gate.test" {
		t.Fatalf("the requesters are %+v", found)
	}
	found[0].Generation++
	if err := reportRequesters(f.g, []*api.MarketRequester{&found[0]}); err == nil {
		t.Error("the gateway is suspended before its requester is")
	}
}

func TestTheClustersOfAReferencedRequesterAreAttachedAndCounted(t *testing.T) {
	f := newFixture(t, new(controllertest.Steps), borrowed)
	f.addRequester("other")
	other := api.GatewayRef{Namespace: "ns", Name: "another"}
	free, taken := f.addCluster("free", api.GatewayRef{}), f.addCluster("taken", other)
	f.addContract()
	f.settle("Ready")
	if f.isDeleted(free) || f.isDeleted(taken) || free.Spec.Gateway.Name != "gate" || taken.Spec.Gateway != other {
		t.Errorf("the clusters name %v and %v", free.Spec.Gateway, taken.Spec.Gateway)
	}
	for _, want := range []api.QuotaUsage{{Name: "clustersPerAccount", Used: 1, Limit: 5}, {Name: "volumeBytesPerAccount", Limit: 50 << 30}, {Name: "contracts", Used: 1, Limit: 1024}} {
		if !slices.Contains(f.g.Status.Usage, want) {
			t.Errorf("the usage is %v, and lacks %v", f.g.Status.Usage, want)
		}
	}
}

func TestCrashAfterEachStep(t *testing.T) {
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
		f := newFixture(t, steps, identity)
		f.host.accounts = []string{ann}
		f.settle("Ready")
		ref := api.GatewayRef(client.ObjectKeyFromObject(f.g))
		cluster, elsewhere, contract := f.addCluster("web", ref, "test/slow"), f.addCluster("elsewhere", ref), f.addContract()
		f.must(f.objects.Delete(t.Context(), f.g))
		if f.settle("Deleting: waiting for its clusters to go, with 1 left: web"); f.isDeleted(contract) {
			t.Fatal("a contract was deleted before its cluster")
		}
		f.finish(cluster)
		if f.settle("Deleting: waiting for its contracts"); len(f.requesters()) != 2 || !f.host.serving {
			t.Fatalf("the contract must be released by %d requesters, and the host is %+v", len(f.requesters()), f.host)
		}
		f.finish(contract)
		if f.settle("gone"); len(f.requesters()) > 0 || f.host.open || f.host.secrets || f.isDeleted(elsewhere) {
			t.Errorf("%d requesters are left, and the host is %+v", len(f.requesters()), f.host)
		}
	})
}

func TestAnUnreachableBidderDelaysADeletionOnlyForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, new(controllertest.Steps), prod)
		f.settle("Ready")
		f.addContract()
		f.must(f.objects.Delete(t.Context(), f.g))
		f.settle("Deleting: waiting for its contracts")
		time.Sleep(releaseTimeout)
		f.settle("gone")
	})
}

func TestTheInfraRecord(t *testing.T) {
	c := api.NewCluster("web", ann)
	claim := func(name, cluster string, phase api.ClaimPhase) (n api.NodeClaim) {
		n.Name, n.Spec.ClusterRef.Name, n.Status.Phase, n.Status.Infra.Entry, n.Status.Infra.State = name, cluster, phase, name, "Deployed"
		return n
	}
	claims := []api.NodeClaim{claim("c", "web", api.ClaimLost), claim("b", "web", api.ClaimPending), claim("a", "web", api.ClaimRunning), claim("d", "other", api.ClaimRunning)}
	if got := fmt.Sprint(describeInfra(c, claims).Status); got != "{deploying [{a deployed } {b staged } {c failed }]  }" {
		t.Errorf("the status is %s", got)
	}
	c.DeletionTimestamp = new(metav1.Now())
	if got := describeInfra(c, claims); got.Status.Phase != "ended" || len(got.Contracts) > 0 {
		t.Errorf("a deleted cluster's record is %+v", got)
	}
}
