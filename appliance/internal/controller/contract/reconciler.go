//go:build linux

// Package contract reconciles ComputeContract objects.
//
// A contract's requester takes the steps of the trade, which the pure function next in trade/requester chooses.
// This package calls the requester, reports when it is not running, and cleans up after a contract that has finished.
package contract

import (
	"context"
	"errors"
	"log/slog"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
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
	"github.com/berth/berth/appliance/internal/trade/app"
)

const (
	finalizer = api.Group + "/market"

	firstRetry = 100 * time.Millisecond
	// requesterRetry is the time between reconciles of a contract whose requester is not running.
	requesterRetry = 5 * time.Second
)

// Contracts is what the reconciler needs of *trade.Contracts.
type Contracts interface {
	// Advance calls save after each step, and returns when to call again. It may return app.ErrNoRequester.
	Advance(ctx context.Context, c *api.ComputeContract, save func(context.Context) error) (time.Duration, error)
	Erase(ctx context.Context, c *api.ComputeContract, requester types.UID) error
}

// Reconciler reconciles the contracts of one appliance.
type Reconciler struct {
	// Objects reads without a cache.
	Objects   client.Client
	Contracts Contracts
	// Clock decides when a finished contract has expired.
	Clock interface{ Now() time.Time }
	Log   *slog.Logger
}

// Register has mgr run the reconciler. Requesters add to queue the contracts that can make progress.
func (r *Reconciler) Register(mgr manager.Manager, queue *controller.Queue) error {
	requesterGone := func(ctx context.Context, e event.DeleteEvent, _ workqueue.TypedRateLimitingInterface[reconcile.Request]) {
		contracts, _ := app.ContractsOf(ctx, mgr.GetCache(), e.Object) // each is reconciled after requesterRetry anyway
		for _, c := range contracts {
			queue.Enqueue(client.ObjectKeyFromObject(&c))
		}
	}
	// There are many workers, so that a slow peer delays no other contract.
	options := runtime.Options{
		MaxConcurrentReconciles: 64, RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](firstRetry, time.Minute),
	}
	return builder.ControllerManagedBy(mgr).For(&api.ComputeContract{}, builder.WithPredicates(predicate.GenerationChangedPredicate{})).
		Watches(&api.MarketRequester{}, handler.Funcs{DeleteFunc: requesterGone}).WatchesRawSource(queue).WithOptions(options).Complete(r)
}

// Reconcile implements reconcile.Reconciler.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	c := new(api.ComputeContract)
	if err := r.Objects.Get(ctx, request.NamespacedName, c); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	var requeueAfter time.Duration
	err := controller.AddFinalizer(ctx, r.Objects, c, finalizer)
	if err == nil && !c.Status.Phase.Finished() {
		requeueAfter, err = r.advance(ctx, c)
	}
	if err == nil && c.Status.Phase.Finished() {
		requeueAfter, err = r.cleanUp(ctx, c)
	}
	if apierrors.IsConflict(err) || errors.Is(err, context.Canceled) {
		return reconcile.Result{RequeueAfter: firstRetry}, nil
	} else if err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	return reconcile.Result{RequeueAfter: requeueAfter}, nil
}

// observeRequester returns nil if the contract's MarketRequester does not exist.
func (r *Reconciler) observeRequester(ctx context.Context, c *api.ComputeContract) (*api.MarketRequester, error) {
	requester := new(api.MarketRequester)
	if err := r.Objects.Get(ctx, client.ObjectKey{Namespace: c.Namespace, Name: c.Spec.Requester}, requester); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return requester, nil
}

func (r *Reconciler) advance(ctx context.Context, c *api.ComputeContract) (time.Duration, error) {
	logged := c.Status.Phase
	// The update fails if the contract has changed, so no step follows from an old spec.
	save := func(ctx context.Context) error {
		err := r.Objects.Status().Update(ctx, c)
		if err == nil && logged != c.Status.Phase {
			logged = c.Status.Phase
			r.Log.Info("a contract changed", "contract", client.ObjectKeyFromObject(c).String(), "phase", logged, "message", c.Status.Message)
		}
		return err
	}
	if requeueAfter, err := r.Contracts.Advance(ctx, c, save); !errors.Is(err, app.ErrNoRequester) {
		return requeueAfter, err
	}
	requester, err := r.observeRequester(ctx, c)
	if err != nil {
		return 0, err
	}
	phase, message := statusWithoutRequester(c, requester)
	if message == c.Status.Message {
		return requesterRetry, nil
	}
	if c.Status.Phase, c.Status.Message = phase, message; phase.Finished() {
		c.Status.Contract.FinishedAt = new(metav1.NowMicro())
	}
	return requesterRetry, save(ctx)
}

// cleanUp erases a finished contract's secrets at once, and lets its object go when that is due.
func (r *Reconciler) cleanUp(ctx context.Context, c *api.ComputeContract) (time.Duration, error) {
	requester, err := r.observeRequester(ctx, c)
	if err != nil {
		return 0, err
	}
	if err := r.Contracts.Erase(ctx, c, ptr.Deref(requester, api.MarketRequester{}).UID); err != nil {
		return 0, err
	}
	action, requeueAfter := afterFinish(c, r.Clock.Now())
	switch action {
	case removeFinalizer:
		err = controller.RemoveFinalizer(ctx, r.Objects, c, finalizer)
	case deleteObject:
		err = r.Objects.Delete(ctx, c, client.Preconditions{UID: &c.UID})
	}
	return requeueAfter, err
}
