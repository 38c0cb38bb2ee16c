//go:build linux

// Package trade makes MarketBidder, MarketRequester and ComputeContract objects real.
//
// It runs one bidder or requester for each object, and starts it anew when the spec changes. That costs nothing,
// since both keep all that matters in the ledger, in their repo or in a contract's status.
package trade

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/endpoint"
	"github.com/berth/berth/appliance/internal/grants"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/components/vault"
)

const (
	finalizer = api.Group + "/market"
	// workers is generous, so that a slow peer delays no other contract.
	workers = 64
)

// Host is what the appliance lends the market's apps.
type Host struct {
	// Objects reads without a cache.
	Objects   client.Client
	DB        *postgres.Pool
	Vault     vault.Vault
	Grants    *grants.Store
	Endpoints endpoint.Sources
	Clock     *safeclock.Clock
	// Downloads serves the programs for nodes, on each requester's origin.
	Downloads http.Handler
	// Guests lacks Handler and Changed.
	Guests qemu.Options
	// Size is the machine's.
	Size api.Capacity
	Log  *slog.Logger
}

// Market runs the bidders and requesters of one appliance.
type Market struct {
	Host
	ledgers app.Ledgers
	guests  *qemu.Host
	machine *bidder.Machine

	bidders, requesters, contracts waker
	// configuring orders the changes to the settings that all guests share.
	configuring sync.Mutex
	settings    map[types.UID]qemu.Settings

	mu   sync.Mutex
	apps map[appKey]*instance
}

type appKey struct {
	types.NamespacedName
	kind api.AppKind
}

// New adopts the surviving guests, and returns a market that runs when mgr does.
func New(ctx context.Context, mgr manager.Manager, host Host) (m *Market, err error) {
	m = &Market{Host: host, apps: map[appKey]*instance{}, settings: map[types.UID]qemu.Settings{}}
	if m.ledgers, err = app.OpenLedgers(ctx, host.DB); err != nil {
		return nil, err
	}
	err = errors.Join(
		m.bidders.control(mgr, &api.MarketBidder{}, m.reconcileBidder),
		m.requesters.control(mgr, &api.MarketRequester{}, m.reconcileRequester),
		m.contracts.control(mgr, &api.ComputeContract{}, m.reconcileContract),
		mgr.Add(manager.RunnableFunc(m.keepGuests)))
	if err != nil {
		return nil, fmt.Errorf("set up the market's reconcilers: %w", err)
	}
	host.Guests.Handler, host.Guests.Changed = m.tokens, m.guestChanged
	if m.guests, err = qemu.Open(host.Guests); err != nil {
		return nil, err
	}
	m.machine = bidder.NewMachine(m.guests, host.Size)
	return m, nil
}

func (m *Market) guestChanged(id string) {
	for _, in := range m.running() {
		if in.bidder != nil {
			in.bidder.Wake(id)
		}
	}
}

// Close stops the apps and the guests, which the next start runs again. The manager must have stopped.
func (m *Market) Close() error {
	for _, in := range m.running() {
		m.stop(in.key)
	}
	return m.guests.Close()
}

// Retry has the apps of a name looked at now, as after a change of their password.
func (m *Market) Retry(key types.NamespacedName) {
	m.bidders.wake(key)
	m.requesters.wake(key)
}

func (m *Market) running() []*instance {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.apps))
}

func (m *Market) instance(key appKey) *instance {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.apps[key]
}

func (m *Market) tokens(id string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !slices.ContainsFunc(m.running(), func(in *instance) bool { return in.bidder != nil && in.bidder.ServeToken(id, w, r) }) {
			http.Error(w, "the bidder is not running: try again", http.StatusServiceUnavailable)
		}
	})
}

// A waker asks a controller for a pass. Before the controller runs, a pass over every object is still to come.
type waker struct {
	queue atomic.Pointer[workqueue.TypedRateLimitingInterface[reconcile.Request]]
}

func (w *waker) wake(key types.NamespacedName) {
	if queue := w.queue.Load(); queue != nil {
		(*queue).Add(reconcile.Request{NamespacedName: key})
	}
}

func (w *waker) control(mgr manager.Manager, kind client.Object, pass reconcile.Func) error {
	// A pass's own write of the status needs no further one.
	return builder.ControllerManagedBy(mgr).For(kind, builder.WithPredicates(predicate.GenerationChangedPredicate{})).
		WithOptions(controller.Options{
			MaxConcurrentReconciles: workers,
			RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](firstRetry, lookEvery),
		}).
		WatchesRawSource(source.Func(func(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
			w.queue.Store(&queue)
			return nil
		})).
		Complete(pass)
}
