//go:build linux

// Package gateway reconciles Gateway objects. For each it keeps a server open, and a MarketRequester for the gateway's own
// account and for each account that has given it a grant.
package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtime "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/atproto"
)

const (
	finalizer        = api.Group + "/gateway"
	workers          = 8
	reconcileTimeout = 3 * time.Minute
	resyncPeriod     = 30 * time.Second
	// retryPeriod applies after an error, and while a gateway is being provisioned or deleted.
	retryPeriod = 2 * time.Second
)

// Servers is what the reconciler needs of *gateway.Servers, which describes the methods.
type Servers interface {
	Accounts(context.Context, *api.Gateway) ([]string, error)
	Open(context.Context, *api.Gateway, api.MarketAccess) (origin string, err error)
	Serve(context.Context, *api.Gateway) error
	ResolveOperator(context.Context, *api.Gateway) error
	Update(*api.Gateway)
	Stop(types.NamespacedName)
	Erase(context.Context, *api.Gateway) error
	Repo(context.Context, *api.Cluster) (*atproto.Session, error)
	NotifyStreams(namespace string)
}

// Reconciler reconciles the gateways of one appliance.
type Reconciler struct {
	// Objects reads without a cache.
	Objects client.Client
	Cache   client.Reader
	Servers Servers
	Vault   interface{ Check(context.Context) error }
	// Clusters says which clusters this appliance runs. In a group, the others run the rest.
	Clusters interface{ Runs(*api.Cluster) bool }
	// Downloads checks a directory of node agents.
	Downloads interface {
		AgentIn(dir string) (api.Download, error)
	}
	Log *slog.Logger
}

// Register has mgr run the reconciler. The servers add to queue a gateway at which an account has signed in.
func (r *Reconciler) Register(mgr manager.Manager, queue *controller.Queue) error {
	owners := handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, o client.Object) (requests []reconcile.Request) {
		var all api.GatewayList
		_ = r.Cache.List(ctx, &all, client.UnsafeDisableDeepCopy) // the next resync makes up for an error
		for i := range all.Items {
			if g := &all.Items[i]; uses(g, o) {
				requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(g)})
			}
		}
		return requests
	})
	streams := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, o client.Object) []reconcile.Request {
		r.Servers.NotifyStreams(o.GetNamespace())
		return nil
	})
	specs := builder.WithPredicates(predicate.GenerationChangedPredicate{})
	volumes := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		return e.ObjectOld.(*api.Cluster).VolumeBytes() != e.ObjectNew.(*api.Cluster).VolumeBytes()
	}}
	counted := builder.WithPredicates(predicate.Or[client.Object](predicate.GenerationChangedPredicate{}, volumes))
	err := builder.ControllerManagedBy(mgr).For(&api.Gateway{}, specs).
		Watches(&api.MarketRequester{}, owners).Watches(&api.Cluster{}, owners, counted).
		Watches(&api.Cluster{}, streams).Watches(&api.NodeClaim{}, streams).
		WatchesRawSource(queue).WithOptions(runtime.Options{MaxConcurrentReconciles: workers}).Complete(r)
	return errors.Join(err, (&publisher{cache: r.Cache, servers: r.Servers, log: r.Log}).register(mgr))
}

// uses reports whether a cluster or a requester matters to a gateway.
func uses(g *api.Gateway, o client.Object) bool {
	if c, ok := o.(*api.Cluster); ok {
		return quota.Owns(g, c)
	}
	ref := g.Spec.RequesterRef
	return o.GetLabels()[api.GatewayLabel] == string(g.UID) || ref != nil && o.GetNamespace() == g.Namespace && o.GetName() == ref.Name
}

// Reconcile implements reconcile.Reconciler. It schedules its own retries.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	limited, cancel := context.WithTimeout(ctx, reconcileTimeout)
	defer cancel()
	g := new(api.Gateway)
	err := r.Objects.Get(limited, request.NamespacedName, g)
	if err == nil {
		err = r.reconcile(limited, g)
	}
	switch phase := g.Status.Phase; {
	case apierrors.IsNotFound(err):
		r.Servers.Stop(request.NamespacedName)
		return reconcile.Result{}, nil
	case err != nil && ctx.Err() == nil:
		r.Log.Warn("cannot reconcile a gateway", "gateway", request.String(), "err", err)
	case phase != api.GatewayProvisioning && phase != api.GatewayDeleting:
		return reconcile.Result{RequeueAfter: resyncPeriod}, nil
	}
	return reconcile.Result{RequeueAfter: retryPeriod}, nil
}

func (r *Reconciler) reconcile(ctx context.Context, g *api.Gateway) error {
	if err := controller.AddFinalizer(ctx, r.Objects, g, finalizer); err != nil {
		return err
	}
	stored := g.DeepCopy()
	g.Status.Phase = ""
	// A gateway that is being deleted is synced too, because its contracts need its server in order to end.
	err := r.sync(ctx, g)
	if g.DeletionTimestamp != nil {
		if err = r.tearDown(ctx, g); err == nil {
			return controller.RemoveFinalizer(ctx, r.Objects, stored, finalizer)
		}
	}
	phase, message := decidePhase(g, err)
	g.Status.Report(g.Generation, phase, message)
	r.Servers.Update(g)
	if stored.Status.Phase != g.Status.Phase || stored.Status.Message != g.Status.Message {
		r.Log.Info("a gateway changed", "gateway", client.ObjectKeyFromObject(g).String(), "phase", phase, "message", g.Status.Message)
	}
	return controller.PatchStatus(ctx, r.Objects, g, stored)
}

// sync takes the steps in order, and returns why the first incomplete one is so. It updates g's status in memory.
func (r *Reconciler) sync(ctx context.Context, g *api.Gateway) error {
	f := r.observe(ctx, g)
	next := decideServer(g, f)
	g.Status.DID, g.Status.Components = next.did, next.components
	if next.action == stop {
		r.Servers.Stop(client.ObjectKeyFromObject(g))
	}
	if next.action != open {
		return next.notReady
	}
	origin, err := r.Servers.Open(ctx, g, next.network)
	g.Status.Components = append(g.Status.Components, component("api", err))
	if err != nil {
		return fmt.Errorf("waiting for the API: %w", err)
	}
	g.Status.Endpoint, g.Status.Listeners = origin, []api.Listener{{Name: "api", URL: origin}}
	if g.Spec.Profile != api.ProfileRequester && g.Spec.Identity == nil {
		g.Status.DID = atproto.WebDID(origin)
	}

	// The gateway serves even if its requesters cannot be written.
	requesters, errRequesters := r.syncRequesters(ctx, g, f)
	notReady := errors.Join(next.notReady, reportRequesters(g, requesters))
	if g.Status.DID != "" {
		if err := r.Servers.Serve(ctx, g); err != nil {
			return fmt.Errorf("waiting for the API: %w", err)
		}
	}
	if errRequesters != nil {
		return errRequesters
	}
	if f.usageErr == nil {
		g.Status.Usage = usage(g, f)
	}
	if err := errors.Join(notReady, r.attachClusters(ctx, g, f.clusters), f.usageErr); err != nil || createsNothing(g) {
		return err
	}
	err = r.Servers.ResolveOperator(ctx, g)
	g.Status.Components = append(g.Status.Components, component("identity", err))
	return err
}

// attachClusters names the gateway in those of its clusters that name none, so that they rent through its requester.
func (r *Reconciler) attachClusters(ctx context.Context, g *api.Gateway, clusters []api.Cluster) (err error) {
	for _, c := range clusters {
		if c.Spec.Gateway.Name == "" && c.DeletionTimestamp == nil && g.DeletionTimestamp == nil {
			attached := c.DeepCopy()
			attached.Spec.Gateway = api.GatewayRef(client.ObjectKeyFromObject(g))
			if failed := r.Objects.Patch(ctx, attached, client.MergeFrom(&c)); client.IgnoreNotFound(failed) != nil {
				err = fmt.Errorf("attach cluster %s: %w", c.Name, failed)
			}
		}
	}
	return err
}
