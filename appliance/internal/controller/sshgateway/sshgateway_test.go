package sshgateway

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
)

// fakeServers runs one server. A crash loses started and listening.
type fakeServers struct {
	steps                           *controllertest.Steps
	objects                         client.Reader
	gateway                         *api.Gateway
	started, listening, hostKey     bool
	releases                        int
	startErr, listenErr, releaseErr error
}

func (f *fakeServers) Gateway(*api.SshGateway) *api.Gateway { return f.gateway }

func (f *fakeServers) Contracts(ctx context.Context, _ *api.SshGateway) ([]api.ComputeContract, error) {
	var list api.ComputeContractList
	err := f.objects.List(ctx, &list)
	return list.Items, err
}

func (f *fakeServers) Start(context.Context, *api.SshGateway) error {
	if f.started || f.startErr != nil {
		return f.startErr
	}
	return f.steps.Do(func() error { f.started, f.hostKey = true, true; return nil })
}

func (f *fakeServers) ReleaseIdle(context.Context, types.NamespacedName) (api.QuotaUsage, error) {
	f.releases++
	return api.QuotaUsage{Name: "accounts", Used: 1}, f.releaseErr
}

func (f *fakeServers) Listen(types.NamespacedName, string) (int, string, error) {
	f.listening = f.listenErr == nil
	return 2222, "ssh-ed25519 AAAA", f.listenErr
}

func (f *fakeServers) StopListening(types.NamespacedName) { f.listening = false }

func (f *fakeServers) Stop(types.NamespacedName) { f.started, f.listening = false, false }

func (f *fakeServers) Erase(context.Context, *api.SshGateway) error {
	return f.steps.Do(func() error { f.hostKey = false; return nil })
}

type fixture struct {
	*testing.T
	objects client.WithWatch
	servers *fakeServers
	g       *api.SshGateway
}

// newFixture returns an SSH gateway that is Ready.
func newFixture(t *testing.T, steps *controllertest.Steps) fixture {
	objects, gateway := controllertest.NewAPI().Build(), new(api.Gateway)
	gateway.Status.Endpoint, gateway.Status.DID = "https://gate.test:8443", "did:web:gate.test"
	g := &api.SshGateway{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "ssh"}, Spec: api.SSHGatewaySpec{Gateway: "gate", Listen: ":0"}}
	f := fixture{t, objects, &fakeServers{steps: steps, objects: objects, gateway: gateway}, g}
	f.must(objects.Create(t.Context(), g))
	f.settle("Ready")
	return f
}

func (f fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// settle reconciles a few times, restarts after a crash, and checks the start of "PHASE: MESSAGE", or "gone".
func (f fixture) settle(want string) {
	f.Helper()
	key, steps := client.ObjectKeyFromObject(f.g), f.servers.steps
	for range 3 {
		r := &Reconciler{Objects: steps.Client(f.objects), Cache: f.objects, Servers: f.servers, Log: slog.New(slog.DiscardHandler)}
		_, err := r.Reconcile(f.Context(), reconcile.Request{NamespacedName: key})
		if f.must(err); steps.Crashed() {
			f.servers.Stop(key)
			steps.Restart()
		}
	}
	got := "gone"
	if err := f.objects.Get(f.Context(), key, f.g); err == nil {
		got = string(f.g.Status.Phase) + ": " + f.g.Status.Message
	}
	if !strings.HasPrefix(got, want) {
		f.Fatalf("the SSH gateway is %q, want %q", got, want)
	}
}

// addContract adds one whose release takes until its finalizer is removed.
func (f fixture) addContract() *api.ComputeContract {
	c := &api.ComputeContract{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "vm", Finalizers: []string{"test/release"}}}
	f.must(f.objects.Create(f.Context(), c))
	return c
}

func TestEachRow(t *testing.T) {
	broken := errors.New("broken")
	for name, test := range map[string]struct {
		change                         func(fixture)
		want                           string
		listening, announced, releases bool
	}{
		"all is well":       {func(fixture) {}, "Ready", true, true, true},
		"suspended":         {func(f fixture) { f.g.Spec.Suspend = true }, "Suspended", true, true, true},
		"a bad address":     {func(f fixture) { f.g.Spec.Listen = "nowhere" }, "Failed: listen", true, false, true},
		"no gateway":        {func(f fixture) { f.servers.gateway = nil }, "Provisioning: waiting for the gateway gate", true, false, true},
		"the wrong profile": {func(f fixture) { f.servers.gateway.Spec.Profile = api.ProfileRequester }, "Failed: no one signs in", false, false, true},
		"the port is taken": {func(f fixture) { f.servers.listenErr = broken }, "Provisioning: broken", false, false, true},
		"a release fails":   {func(f fixture) { f.servers.releaseErr = broken }, "Provisioning: broken", true, false, true},
		"no host key":       {func(f fixture) { f.servers.startErr, f.servers.listening = broken, false }, "Provisioning: waiting for the vault", false, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, new(controllertest.Steps))
			f.servers.releases = 0
			test.change(f)
			f.must(f.objects.Update(t.Context(), f.g))
			f.settle(test.want)
			announced := len(f.g.Status.Listeners) == 1 && f.g.Status.Listeners[0].URL == "ssh://gate.test:2222"
			if f.servers.listening != test.listening || announced != test.announced || (f.servers.releases > 0) != test.releases {
				t.Errorf("the server is %+v, and the listeners are %v", f.servers, f.g.Status.Listeners)
			}
		})
	}
}

func TestCrashAfterEachStep(t *testing.T) {
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
		f := newFixture(t, steps)
		c := f.addContract()
		f.must(f.objects.Delete(t.Context(), f.g))
		f.settle("Deleting: waiting for its VMs to go, with 1 left")
		if f.must(f.objects.Get(t.Context(), client.ObjectKeyFromObject(c), c)); c.DeletionTimestamp == nil || f.servers.started || !f.servers.hostKey {
			t.Fatalf("the contract is deleted at %v, and the server is %+v", c.DeletionTimestamp, f.servers)
		}
		c.Finalizers = nil
		f.must(f.objects.Update(t.Context(), c))
		if f.settle("gone"); f.servers.hostKey || f.servers.started {
			t.Errorf("the server is %+v", f.servers)
		}
	})
}

func TestAnUnreachableBidderDelaysADeletionOnlyForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, new(controllertest.Steps))
		f.addContract()
		f.must(f.objects.Delete(t.Context(), f.g))
		f.settle("Deleting")
		time.Sleep(releaseTimeout)
		f.settle("gone")
	})
}
