//go:build linux

// Package marketnetwork makes MarketNetwork objects real: it runs each one's services in process, and keeps an object
// for each of its apps.
//
// Whatever a teardown must find is in the status before it is made, so a pass may be cut short anywhere.
package marketnetwork

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
)

const (
	finalizer = api.Group + "/teardown"

	workers     = 8
	passTimeout = time.Minute
	// A market is looked at this often when it has settled, and when it has not. A change in an app is seen at once.
	restInterval = 30 * time.Second
	busyInterval = 2 * time.Second
)

// Host is what the appliance lends its local markets.
type Host struct {
	Appliance string
	// Objects reads without a cache.
	Objects  client.Client
	Vault    vault.Vault
	Postgres *postgres.Server
	Log      *slog.Logger
}

// Reconciler hosts the local markets of one appliance.
type Reconciler struct {
	Host
	// leasing makes the choice of a port and its record one step.
	leasing sync.Mutex

	mu sync.Mutex
	// running has the services by their domain.
	running map[string]*services
}

// New returns a reconciler that runs when mgr does.
func New(mgr manager.Manager, host Host) (*Reconciler, error) {
	r := &Reconciler{Host: host, running: map[string]*services{}}
	owner := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, app client.Object) []reconcile.Request {
		if name := app.GetLabels()[api.NetworkLabel]; name != "" {
			return []reconcile.Request{{NamespacedName: types.NamespacedName{Namespace: api.OperatorNamespace, Name: name}}}
		}
		return nil
	})
	err := builder.ControllerManagedBy(mgr).For(&api.MarketNetwork{}).Watches(&api.MarketBidder{}, owner).Watches(&api.MarketRequester{}, owner).
		Watches(&api.Gateway{}, owner).
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).Complete(r)
	if err != nil {
		return nil, fmt.Errorf("set up the local markets' reconciler: %w", err)
	}
	return r, nil
}

// Resume starts the services of the markets that have run before, so that their apps find them. The manager
// must not have started.
func (r *Reconciler) Resume(ctx context.Context) error {
	var networks api.MarketNetworkList
	if err := r.Objects.List(ctx, &networks, client.InNamespace(api.OperatorNamespace)); err != nil {
		return fmt.Errorf("list the local markets: %w", err)
	}
	for _, network := range networks.Items {
		p := r.begin(&network)
		if p.provisioned() {
			_ = p.start(ctx) // the first pass tries again and reports it
		}
		if status := &network.Status; status.Phase == api.NetworkReady {
			// What the last daemon saw says nothing of this one's apps.
			status.Phase, status.Message = api.NetworkPending, "starting again"
			if err := errors.Join(p.save(ctx), p.doubtApps(ctx)); err != nil {
				r.Log.Warn("the local market's status may be out of date", "market", network.Name, "err", err)
			}
		}
	}
	return nil
}

// Site returns an app's site on the market that has an ingress host.
func (r *Reconciler) Site(_ context.Context, ingressHost, app string) (*ingress.Site, error) {
	if s := r.find(ingressHost); s != nil {
		return s.Site(app)
	}
	return nil, fmt.Errorf("no local market of this machine serves %s now: look at its status, or give the app an endpoint", ingressHost)
}

func (r *Reconciler) find(domain string) *services {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.running[domain]
}

func (r *Reconciler) stop(domain string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.running[domain]; s != nil {
		s.close()
		delete(r.running, domain)
	}
}

// Close stops every market and keeps its state. The manager must have stopped.
func (r *Reconciler) Close() {
	for domain := range r.running {
		r.stop(domain)
	}
}

// A pass is one look at one market.
type pass struct {
	*Reconciler
	network *api.MarketNetwork
	saved   *api.MarketNetworkStatus
	// market is nil while the services do not run.
	market *services
}

func (r *Reconciler) begin(network *api.MarketNetwork) *pass {
	return &pass{Reconciler: r, network: network, saved: network.Status.DeepCopy()}
}

func domainOf(name string) string { return name + ".market.internal" }

// Reconcile makes one pass.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	passing, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	network := new(api.MarketNetwork)
	err := r.Objects.Get(passing, request.NamespacedName, network)
	switch {
	case apierrors.IsNotFound(err):
		if request.Namespace == api.OperatorNamespace {
			r.stop(domainOf(request.Name)) // someone may have taken the finalizer away
		}
		return reconcile.Result{}, nil
	case err != nil:
	case network.DeletionTimestamp != nil:
		err = r.begin(network).tearDown(passing)
	default:
		err = r.begin(network).converge(passing)
	}
	if err != nil && !apierrors.IsConflict(err) && ctx.Err() == nil {
		r.Log.Warn("a pass over the local market failed", "market", request.Name, "err", err)
	}
	if phase := network.Status.Phase; err == nil && (phase == api.NetworkReady || phase == api.NetworkSuspended) {
		return reconcile.Result{RequeueAfter: restInterval}, nil
	}
	return reconcile.Result{RequeueAfter: busyInterval}, nil
}

func (p *pass) converge(ctx context.Context) error {
	network, status := p.network, &p.network.Status
	found := facts{spec: network.Spec}
	switch {
	case network.Namespace != api.OperatorNamespace:
		found.failure = fmt.Errorf("a local market must be in the namespace %s: make it there", api.OperatorNamespace)
	case network.Spec.Profile != api.NetworkProfile:
		found.failure = fmt.Errorf("there is no profile %q: use %s", network.Spec.Profile, api.NetworkProfile)
	case p.provisioned() || !network.Spec.Suspend:
		if controllerutil.AddFinalizer(network, finalizer) {
			if err := p.Objects.Update(ctx, network); err != nil {
				return fmt.Errorf("add the finalizer: %w", err)
			}
		}
		if found.failure = p.start(ctx); apierrors.IsConflict(found.failure) {
			return found.failure
		}
	}
	status.Apps = track(network)
	if found.running = p.market != nil; found.running {
		status.Network, status.BidderPDSURL = p.market.access()
		// The value is published, and each app's name recorded, before any app is made.
		if err := p.save(ctx); err != nil {
			return err
		}
		p.removeUnlisted(ctx)
		found.apps = p.placeApps(ctx)
		status.Components = p.market.probe(ctx)
		found.components = status.Components
	} else {
		for _, app := range status.Apps[:len(network.Spec.Apps)] {
			found.apps = append(found.apps, appFacts{NetworkAppStatus: app})
		}
	}
	v := judge(found)
	status.Phase, status.Message, status.ObservedGeneration = v.phase, v.message, network.Generation
	for _, condition := range v.conditions {
		condition.ObservedGeneration = network.Generation
		meta.SetStatusCondition(&status.Conditions, condition)
	}
	return p.save(ctx)
}

// save writes the status if it has changed.
func (p *pass) save(ctx context.Context) error {
	if equality.Semantic.DeepEqual(p.saved, &p.network.Status) {
		return nil
	}
	if err := p.Objects.Status().Update(ctx, p.network); err != nil {
		return fmt.Errorf("write the status: %w", err)
	}
	p.saved = p.network.Status.DeepCopy()
	return nil
}
