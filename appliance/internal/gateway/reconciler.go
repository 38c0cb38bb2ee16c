//go:build linux

// Package gateway makes Gateway objects real. For each it keeps a door open, through which accounts reach package
// service, and a MarketRequester for each account that has given a grant.
package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/endpoint"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/grants"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/trade"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/vault"
)

const (
	finalizer   = api.Group + "/gateway"
	passTimeout = 3 * time.Minute
	// A gateway is looked at this often when it has settled, and when it has not.
	restInterval = 30 * time.Second
	busyInterval = 2 * time.Second
)

// Host is what the appliance lends its gateways.
type Host struct {
	// Host lacks Cache and Changes.
	*service.Host
	Records   *records.Records
	Vault     vault.Vault
	Grants    *grants.Store
	Market    *trade.Market
	Endpoints endpoint.Sources
	Downloads *downloads.Downloads
	// CA signs the certificate of an API that serves only this machine.
	CA *pki.Pair
	// Console serves whatever a gateway with a browser's door has no route for.
	Console http.Handler
	Log     *slog.Logger
}

// Reconciler runs the gateways of one appliance.
type Reconciler struct {
	Host
	pokes chan event.GenericEvent

	mu    sync.Mutex
	doors map[types.NamespacedName]*door
}

// New returns a reconciler that runs when mgr does.
func New(mgr manager.Manager, host Host) (*Reconciler, error) {
	host.Cache, host.Changes = mgr.GetCache(), new(service.Changes)
	r := &Reconciler{Host: host, pokes: make(chan event.GenericEvent, 64), doors: map[types.NamespacedName]*door{}}
	if err := errors.Join(r.watch(mgr), r.publishInfra(mgr), mgr.Add(manager.RunnableFunc(r.sweep))); err != nil {
		return nil, fmt.Errorf("set up the gateways' reconciler: %w", err)
	}
	return r, nil
}

// Service returns that of a gateway, or nil if it is not open.
func (r *Reconciler) Service(key types.NamespacedName) *service.Service {
	if d := r.door(key); d != nil {
		return d.service.Load()
	}
	return nil
}

// Close shuts every door. The manager must have stopped.
func (r *Reconciler) Close() {
	for key := range r.doors {
		r.shut(key)
	}
}

// A pass is one look at one gateway.
type pass struct {
	*Reconciler
	key types.NamespacedName
	g   *api.Gateway
}

// A failure is a fault that only a change of the spec mends.
type failure struct{ error }

// Reconcile makes one pass. It schedules its own retries.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	passing, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	p := &pass{Reconciler: r, key: request.NamespacedName, g: new(api.Gateway)}
	err := r.Objects.Get(passing, p.key, p.g)
	if err == nil {
		err = p.run(passing)
	}
	switch phase := p.g.Status.Phase; {
	case err != nil && client.IgnoreNotFound(err) == nil:
		r.shut(p.key)
		return reconcile.Result{}, nil
	case err != nil && ctx.Err() == nil:
		r.Log.Warn("a pass over the gateway failed", "gateway", p.key.String(), "err", err)
	case phase != api.GatewayProvisioning && phase != api.GatewayDeleting:
		return reconcile.Result{RequeueAfter: restInterval}, nil
	}
	return reconcile.Result{RequeueAfter: busyInterval}, nil
}

func (p *pass) run(ctx context.Context) error {
	g := p.g
	if g.DeletionTimestamp == nil && controllerutil.AddFinalizer(g, finalizer) {
		if err := p.Objects.Update(ctx, g); err != nil {
			return fmt.Errorf("add the finalizer: %w", err)
		}
	}
	saved := g.DeepCopy()
	g.Status.Phase, g.Status.Components = "", nil
	switch err := p.converge(ctx); {
	case g.DeletionTimestamp != nil:
		left, err := p.tearDown(ctx)
		if left == "" && err == nil {
			return p.Objects.Patch(ctx, withoutFinalizer(saved), client.MergeFrom(saved))
		} else if err != nil {
			left = err.Error()
		}
		p.report(api.GatewayDeleting, left)
	case errors.As(err, new(failure)):
		p.report(api.GatewayFailed, err.Error())
	case err != nil:
		p.report(api.GatewayProvisioning, err.Error())
	case g.Spec.Stopped:
		p.report(api.GatewayPending, "stopped")
	case g.Spec.Suspend:
		p.report(api.GatewaySuspended, "it makes no new cluster and rents no new VM")
	default:
		p.report(api.GatewayReady, "")
	}
	if d := p.door(p.key); d != nil {
		d.follow(g)
	}
	if equality.Semantic.DeepEqual(saved.Status, g.Status) {
		return nil
	}
	if saved.Status.Phase != g.Status.Phase || saved.Status.Message != g.Status.Message {
		p.Log.Info("a gateway changed", "gateway", p.key.String(), "phase", g.Status.Phase, "message", g.Status.Message)
	}
	return p.Objects.Status().Patch(ctx, g.DeepCopy(), client.MergeFrom(saved))
}

func withoutFinalizer(g *api.Gateway) *api.Gateway {
	g = g.DeepCopy()
	controllerutil.RemoveFinalizer(g, finalizer)
	return g
}

func (p *pass) report(phase api.GatewayPhase, message string) {
	p.g.Status.Report(p.g.Generation, phase, message)
}

// component notes how one part is doing, and passes its error on.
func (p *pass) component(name string, err error) error {
	part := api.GatewayComponent{Name: name, Ready: err == nil}
	if err != nil {
		part.Message = fmt.Sprintf("%.1000s", err)
	}
	p.g.Status.Components = append(p.g.Status.Components, part)
	return err
}

// converge takes the steps in order, and returns the first that is not done. A gateway that is being deleted takes them
// too, since its door must be open for its contracts to end.
func (p *pass) converge(ctx context.Context) error {
	g := p.g
	if err := quota.CheckGateway(g); err != nil {
		return failure{err}
	}
	if err := p.tryOverrides(ctx); err != nil {
		return err
	}
	if dir := g.Spec.Options["downloads-dir"]; dir != "" {
		if _, err := p.Downloads.AgentIn(dir); err != nil {
			return failure{fmt.Errorf("the option downloads-dir: %w", err)}
		}
	}
	if g.Spec.Stopped && g.DeletionTimestamp == nil {
		p.shut(p.key)
		return nil
	}
	network, unready, err := p.borrow(ctx)
	if err != nil || p.frozen() && g.Status.Endpoint == "" {
		return err
	}
	if err := p.component("vault", p.Vault.Check(ctx)); err != nil {
		return fmt.Errorf("waiting for the vault: %w", err)
	}
	d, err := p.open(ctx, network)
	if p.component("api", err) != nil {
		return fmt.Errorf("waiting for the API: %w", err)
	}
	waiting, unplaced := p.placeRequesters(ctx)
	if g.Status.DID != "" {
		if err := p.serve(ctx, d); err != nil {
			return fmt.Errorf("waiting for the API: %w", err)
		}
	}
	if unplaced != nil {
		return unplaced
	}
	if err := errors.Join(unready, waiting, p.attach(ctx), p.count(ctx)); err != nil || p.frozen() {
		return err
	}
	return p.component("identity", d.findOperator(ctx, g))
}

// frozen reports whether no component may be made.
func (p *pass) frozen() bool { return p.g.Spec.Suspend || p.g.DeletionTimestamp != nil }
