//go:build linux

package contract

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/trade/app"
)

func TestStatusWithoutRequester(t *testing.T) {
	type contract = *api.ComputeContract
	deleted, release := func(c contract) { c.DeletionTimestamp = new(metav1.Now()) }, func(c contract) { c.Spec.Release = true }
	requested := func(c contract) { c.Status.Phase, c.Status.Round.Number = api.ContractRequesting, 1 }
	adopting, receipt := func(c contract) { c.Spec.Adopt = "at://receipt" }, func(c contract) { c.Status.Contract.Receipt.URI = "at://receipt" }
	exists := &api.MarketRequester{Status: api.MarketAppStatus{Message: "no PDS"}}
	for name, test := range map[string]struct {
		changes   []func(contract)
		requester *api.MarketRequester
		phase     api.ContractPhase
		message   string
	}{
		"new":                          {nil, exists, api.ContractPending, "waiting for the requester: no PDS"},
		"new, with no requester":       {nil, nil, api.ContractPending, "there is no MarketRequester"},
		"requested":                    {[]func(contract){requested}, nil, api.ContractRequesting, "there is no MarketRequester"},
		"released before a request":    {[]func(contract){release}, exists, api.ContractReleased, "released"},
		"deleted before a request":     {[]func(contract){deleted}, nil, api.ContractReleased, "released"},
		"deleted before its adoption":  {[]func(contract){adopting, deleted}, nil, api.ContractReleased, "released"},
		"adopted in order to release":  {[]func(contract){adopting, release}, exists, api.ContractPending, "waiting for the requester"},
		"released after a request":     {[]func(contract){requested, release}, exists, api.ContractRequesting, "waiting for the requester"},
		"the requester went first":     {[]func(contract){requested, deleted}, nil, api.ContractFailed, "not confirmed"},
		"adopted, and no one releases": {[]func(contract){adopting, receipt, deleted}, nil, api.ContractFailed, "not confirmed"},
	} {
		c := new(api.ComputeContract)
		for _, change := range test.changes {
			change(c)
		}
		if phase, message := statusWithoutRequester(c, test.requester); phase != test.phase || !strings.Contains(message, test.message) {
			t.Errorf("%s: got %s: %s; want %s: %s", name, phase, message, test.phase, test.message)
		}
	}
}

func TestAfterFinish(t *testing.T) {
	now := time.Now()
	for name, test := range map[string]struct {
		change  func(*api.ComputeContract)
		action  action
		requeue time.Duration
	}{
		"within its TTL": {func(*api.ComputeContract) {}, keep, 50 * time.Second},
		"past its TTL":   {func(c *api.ComputeContract) { *c.Spec.TTLSecondsAfterFinished = 10 }, deleteObject, 0},
		"no TTL":         {func(c *api.ComputeContract) { c.Spec.TTLSecondsAfterFinished = nil }, keep, 0},
		"no finish time": {func(c *api.ComputeContract) { c.Status.Contract.FinishedAt = nil }, keep, 0},
		"deleted":        {func(c *api.ComputeContract) { c.DeletionTimestamp = new(metav1.Now()) }, removeFinalizer, 0},
	} {
		c := new(api.ComputeContract)
		c.Spec.TTLSecondsAfterFinished, c.Status.Contract.FinishedAt = new(int64(60)), new(metav1.NewMicroTime(now.Add(-10*time.Second)))
		test.change(c)
		if action, requeue := afterFinish(c, now); action != test.action || requeue != test.requeue {
			t.Errorf("%s: got action %d after %s, want %d after %s", name, action, requeue, test.action, test.requeue)
		}
	}
}

// fakeContracts is a requester that, like the real one, stores each choice before it acts on it.
type fakeContracts struct {
	steps                   *controllertest.Steps
	stopped, guest, secrets bool
	eraseErr                error
}

func (f *fakeContracts) Advance(ctx context.Context, c *api.ComputeContract, save func(context.Context) error) (time.Duration, error) {
	if f.stopped {
		return 0, app.ErrNoRequester
	}
	if c.Status.Round.Number == 0 {
		c.Status.Phase, c.Status.Round.Number = api.ContractRequesting, 1
		return time.Second, save(ctx)
	}
	wanted := !c.Spec.Release && c.DeletionTimestamp == nil
	if err := f.steps.Do(func() error { f.guest = wanted; return nil }); err != nil {
		return 0, err
	}
	if c.Status.Phase = api.ContractHeld; !wanted {
		c.Status.Phase, c.Status.Contract.FinishedAt = api.ContractReleased, new(metav1.NowMicro())
	}
	return time.Minute, save(ctx)
}

func (f *fakeContracts) Erase(context.Context, *api.ComputeContract, types.UID) error {
	return f.steps.Do(func() error { f.secrets = f.eraseErr != nil; return f.eraseErr })
}

type fixture struct {
	*testing.T
	objects client.WithWatch
	fake    *fakeContracts
	c       *api.ComputeContract
}

func newFixture(t *testing.T, steps *controllertest.Steps) fixture {
	f := fixture{t, controllertest.NewAPI().Build(), &fakeContracts{steps: steps, secrets: true}, new(api.ComputeContract)}
	f.c.Namespace, f.c.Name, f.c.Spec.Requester = "ns", "web", "requester"
	f.must(f.objects.Create(t.Context(), f.c))
	return f
}

func (f fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// settle reconciles a few times, each with a new reconciler, and reports whether the contract still exists.
func (f fixture) settle() bool {
	f.Helper()
	key := client.ObjectKeyFromObject(f.c)
	for range 4 {
		r := &Reconciler{Objects: f.fake.steps.Client(f.objects), Contracts: f.fake, Clock: clock.RealClock{}, Log: slog.New(slog.DiscardHandler)}
		if _, err := r.Reconcile(f.Context(), reconcile.Request{NamespacedName: key}); !f.fake.steps.Crashed() && !errors.Is(err, f.fake.eraseErr) {
			f.must(err)
		}
		f.fake.steps.Restart()
	}
	err := f.objects.Get(f.Context(), key, f.c)
	if !apierrors.IsNotFound(err) {
		f.must(err)
	}
	return err == nil
}

func TestCrashAfterEachStep(t *testing.T) {
	for name, end := range map[string]func(fixture) error{
		"deleted": func(f fixture) error { return f.objects.Delete(f.Context(), f.c) },
		"released with a TTL": func(f fixture) error {
			f.c.Spec.Release, f.c.Spec.TTLSecondsAfterFinished = true, new(int64(0))
			return f.objects.Update(f.Context(), f.c)
		},
	} {
		t.Run(name, func(t *testing.T) {
			controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
				f := newFixture(t, steps)
				if f.settle(); f.c.Status.Phase != api.ContractHeld || !f.fake.guest || !f.fake.secrets {
					t.Fatalf("the contract is %s, with %+v", f.c.Status.Phase, f.fake)
				}
				f.must(end(f))
				if exists := f.settle(); exists || f.fake.guest || f.fake.secrets {
					t.Errorf("the contract exists: %t, with %+v", exists, f.fake)
				}
			})
		})
	}
}

func TestADeletedContractWaitsForItsRequester(t *testing.T) {
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
		f, requester := newFixture(t, steps), &api.MarketRequester{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "requester"}}
		f.must(f.objects.Create(t.Context(), requester))
		f.settle()
		f.fake.stopped = true
		f.must(f.objects.Delete(t.Context(), f.c))
		if !f.settle() || !strings.HasPrefix(f.c.Status.Message, "waiting for the requester") || !f.fake.secrets {
			t.Fatalf("the contract says %q, with %+v", f.c.Status.Message, f.fake)
		}
		f.must(f.objects.Delete(t.Context(), requester))
		if f.settle() || f.fake.secrets {
			t.Errorf("without a requester the contract is %s, with %+v", f.c.Status.Phase, f.fake)
		}
	})
}

func TestTheObjectStaysUntilItsSecretsAreErased(t *testing.T) {
	f := newFixture(t, new(controllertest.Steps))
	f.settle()
	f.fake.eraseErr = errors.New("the vault is sealed")
	f.must(f.objects.Delete(t.Context(), f.c))
	if !f.settle() {
		t.Fatal("the contract went, and left its secrets")
	}
	if f.fake.eraseErr = nil; f.settle() {
		t.Error("the contract stays")
	}
}
