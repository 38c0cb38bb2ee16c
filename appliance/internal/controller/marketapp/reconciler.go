//go:build linux

// Package marketapp reconciles MarketBidder and MarketRequester objects. It keeps one app running for each, restarts it
// when its spec or its credential changes, and ends its contracts before the object goes.
package marketapp

import (
	"context"
	"errors"
	"log/slog"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtime "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/trade/app"
)

const finalizer = api.Group + "/market"

// Apps runs the apps of one kind. Package trade has one for bidders and one for requesters.
type Apps[T client.Object] interface {
	// Observe has no side effects. It may add to the status of the object in memory.
	Observe(context.Context, T) app.State
	// Prepare takes the quick steps before Start. If Start may take long, progress says what it does.
	Prepare(context.Context, T) (progress string, err error)
	// Start sets the DID in the object's status once it has logged in, even if it then fails.
	Start(context.Context, T) error
	Stop(context.Context, T)
	// EndContracts returns how many contracts have yet to end.
	EndContracts(context.Context, T) (open int, err error)
	// Erase deletes what a stopped app has stored.
	Erase(context.Context, T) error
}

// Reconciler reconciles one kind. T is *api.MarketBidder or *api.MarketRequester.
type Reconciler[T client.Object] struct {
	// Kind is an empty object.
	Kind T
	// Objects reads without a cache.
	Objects client.Client
	Apps    Apps[T]
	Log     *slog.Logger
}

// Register has mgr run the reconciler. queue asks for reconciles that no change of a spec causes.
func (r *Reconciler[T]) Register(mgr manager.Manager, queue *controller.Queue) error {
	// There are many workers, so that a slow PDS delays no other app.
	options := runtime.Options{
		MaxConcurrentReconciles: 64, RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](100*time.Millisecond, resyncPeriod),
	}
	return builder.ControllerManagedBy(mgr).For(r.Kind, builder.WithPredicates(predicate.GenerationChangedPredicate{})).
		WatchesRawSource(queue).WithOptions(options).Complete(r)
}

// Reconcile implements reconcile.Reconciler.
func (r *Reconciler[T]) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	object := r.Kind.DeepCopyObject().(T)
	if err := r.Objects.Get(ctx, request.NamespacedName, object); apierrors.IsNotFound(err) {
		object.SetNamespace(request.Namespace)
		object.SetName(request.Name)
		r.Apps.Stop(ctx, object)
		return reconcile.Result{}, nil
	} else if err != nil {
		return reconcile.Result{}, err
	}
	if err := controller.AddFinalizer(ctx, r.Objects, object, finalizer); err != nil {
		return reconcile.Result{}, err
	}
	stored := object.DeepCopyObject().(T)

	f := r.observe(ctx, object)
	if action := nextAction(f); action != keep {
		r.Apps.Stop(ctx, object)
		var err error
		if action == restart {
			err = r.start(ctx, object, &stored)
		}
		f = r.observe(ctx, object)
		f.startErr = err
	}
	if ctx.Err() != nil {
		return reconcile.Result{}, nil //nolint:nilerr // the daemon is stopping
	}
	if f.deleting && !awaitsLogin(f) {
		f.openContracts, f.endErr = r.Apps.EndContracts(ctx, object)
	}

	next := decide(f)
	if next.erase {
		r.Apps.Stop(ctx, object)
		if err := r.Apps.Erase(ctx, object); err != nil {
			return reconcile.Result{}, err
		}
		return reconcile.Result{}, controller.RemoveFinalizer(ctx, r.Objects, object, finalizer)
	}
	if _, status := commonFields(object); f.Running && !f.deleting {
		status.Endpoint = f.Origin
	}
	return reconcile.Result{RequeueAfter: next.requeueAfter}, errors.Join(f.endErr, r.report(ctx, object, &stored, next.phase, reasonOf(f, next.phase), next.message))
}

// commonFields returns the parts of the spec and the status that both kinds have.
func commonFields(object client.Object) (*api.MarketAppSpec, *api.MarketAppStatus) {
	if bidder, ok := object.(*api.MarketBidder); ok {
		return &bidder.Spec.MarketAppSpec, &bidder.Status.MarketAppStatus
	}
	requester := object.(*api.MarketRequester)
	return &requester.Spec.MarketAppSpec, &requester.Status
}

func (r *Reconciler[T]) observe(ctx context.Context, object T) facts {
	spec, status := commonFields(object)
	f := facts{State: r.Apps.Observe(ctx, object), stopped: spec.Stopped, loggedIn: status.DID != ""}
	if deleted := object.GetDeletionTimestamp(); deleted != nil {
		f.deleting, f.overdue = true, time.Since(deleted.Time) >= deletionTimeout
	}
	return f
}

func (r *Reconciler[T]) start(ctx context.Context, object T, stored *T) error {
	progress, err := r.Apps.Prepare(ctx, object)
	// A retry keeps showing why the last attempt failed.
	_, status := commonFields(object)
	retrying := status.Phase == api.AppPending && status.ObservedGeneration == object.GetGeneration()
	if err == nil && progress != "" && !retrying && object.GetDeletionTimestamp() == nil {
		err = r.report(ctx, object, stored, api.AppPending, reasonProvisioning, progress)
	}
	if err != nil {
		return err
	}
	return r.Apps.Start(ctx, object)
}

// report writes the status, and updates stored to match.
func (r *Reconciler[T]) report(ctx context.Context, object T, stored *T, phase api.AppPhase, reason, message string) error {
	_, status := commonFields(object)
	if phase != status.Phase || phase == api.AppPending && app.Brief(message) != status.Message {
		r.Log.Info("a market app changed", "app", client.ObjectKeyFromObject(object).String(), "phase", phase, "message", message)
	}
	status.Phase, status.Message, status.ObservedGeneration = phase, app.Brief(message), object.GetGeneration()
	ready := metav1.Condition{Type: api.ConditionReady, Status: metav1.ConditionFalse, Reason: reason, Message: status.Message, ObservedGeneration: status.ObservedGeneration}
	if phase == api.AppReady {
		ready.Status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&status.Conditions, ready)
	err := controller.PatchStatus(ctx, r.Objects, object, *stored)
	*stored = object.DeepCopyObject().(T)
	return client.IgnoreNotFound(err)
}
