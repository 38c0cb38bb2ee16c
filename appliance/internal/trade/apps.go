//go:build linux

package trade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
)

const (
	firstRetry = 100 * time.Millisecond
	startRetry = 5 * time.Second
	// refusedRetry is the pause after a PDS has said no, since it counts failed logins against the account.
	refusedRetry = 5 * time.Minute
	lookEvery    = time.Minute
	// farewell is how long a deleted app may take to settle its contracts with its peers.
	farewell = 45 * time.Second
)

// An object is a bidder's or a requester's, with what differs between the two.
type object struct {
	client.Object
	kind   api.AppKind
	spec   *api.MarketAppSpec
	status *api.MarketAppStatus
	waker  *waker

	// start fills in the instance. progress shows a step that may take long.
	start func(ctx context.Context, in *instance, progress func(string) error) error
	// describe adds to the status. in is nil unless the app runs.
	describe func(in *instance)
	// retire returns how many contracts are still to be settled. in is nil unless the app runs.
	retire func(ctx context.Context, in *instance) (int, error)
	// forget removes what is left.
	forget func(ctx context.Context) error
}

func (m *Market) reconcileApp(ctx context.Context, request reconcile.Request, o object) (reconcile.Result, error) {
	key := appKey{request.NamespacedName, o.kind}
	if err := m.Objects.Get(ctx, request.NamespacedName, o.Object); err != nil {
		if client.IgnoreNotFound(err) == nil {
			m.stop(key)
		}
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if err := m.hold(ctx, o.Object); err != nil {
		return reconcile.Result{}, err
	}
	saved := o.DeepCopyObject().(client.Object)
	save := func(phase api.AppPhase, message string) error {
		if o.GetDeletionTimestamp() != nil {
			phase = api.AppDeleting
		}
		if phase != o.status.Phase || phase == api.AppPending && app.Brief(message) != o.status.Message {
			m.Log.Info("a market app changed", "app", key.String(), "phase", phase, "message", message)
		}
		o.status.Phase, o.status.Message, o.status.ObservedGeneration = phase, app.Brief(message), o.GetGeneration()
		if equality.Semantic.DeepEqual(saved, o.Object) {
			return nil
		}
		// The answer goes into a copy, so that this pass keeps the spec that it acts on.
		err := m.Objects.Status().Patch(ctx, o.DeepCopyObject().(client.Object), client.MergeFrom(saved))
		saved = o.DeepCopyObject().(client.Object)
		return client.IgnoreNotFound(err)
	}

	in, failure := m.ensure(ctx, key, o, func(step string) error { return save(api.AppPending, step) })
	o.describe(in)
	switch {
	case ctx.Err() != nil:
		return reconcile.Result{}, nil //nolint:nilerr // the daemon is stopping
	case o.GetDeletionTimestamp() != nil:
		if failure != nil && !atproto.Refused(failure) && o.status.DID != "" && time.Since(o.GetDeletionTimestamp().Time) < farewell {
			return reconcile.Result{RequeueAfter: startRetry}, save(api.AppDeleting, "waiting to tell its peers: "+failure.Error())
		}
		open, err := o.retire(ctx, in)
		if (open > 0 || err != nil) && time.Since(o.GetDeletionTimestamp().Time) < farewell {
			return reconcile.Result{RequeueAfter: time.Second / 2}, errors.Join(err, save(api.AppDeleting, fmt.Sprintf("ending %d contracts", open)))
		}
		return reconcile.Result{}, m.remove(ctx, key, o)
	case atproto.Refused(failure) || atproto.Status(failure) == http.StatusTooManyRequests:
		return reconcile.Result{RequeueAfter: refusedRetry}, save(api.AppPending, failure.Error())
	case failure != nil:
		return reconcile.Result{RequeueAfter: startRetry}, save(api.AppPending, failure.Error())
	case in == nil:
		return reconcile.Result{}, save(api.AppPending, "stopped")
	}
	message := strings.Trim(in.notice+"; "+in.Problems(), "; ")
	if o.status.Endpoint = in.Origin; in.Spec.Suspend {
		return reconcile.Result{RequeueAfter: lookEvery}, save(api.AppSuspended, cmp.Or(message, "it takes no new deals"))
	}
	return reconcile.Result{RequeueAfter: lookEvery}, save(api.AppReady, message)
}

// ensure returns the running app of the object's spec, or nil if it is to be stopped or cannot start.
func (m *Market) ensure(ctx context.Context, key appKey, o object, progress func(string) error) (*instance, error) {
	if in := m.instance(key); in != nil && in.uid == o.GetUID() && in.generation == o.GetGeneration() {
		if credential, err := m.credential(ctx, o.spec.Account); err != nil || credential == in.credential {
			return in, nil // a vault that is away stops no app
		}
	}
	m.stop(key)
	// One that never logged in has nothing to settle.
	if deleted := o.GetDeletionTimestamp() != nil; deleted && o.status.DID == "" || !deleted && o.spec.Stopped {
		return nil, nil
	}
	in := &instance{key: key, uid: o.GetUID(), generation: o.GetGeneration()}
	if err := o.start(ctx, in, progress); err != nil {
		in.close()
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.apps[key] = in
	return in, nil
}

func (m *Market) remove(ctx context.Context, key appKey, o object) error {
	m.stop(key)
	if err := o.forget(ctx); err != nil {
		return err
	}
	if err := errors.Join(m.ledgers.Drop(ctx, string(o.GetUID())), m.Vault.Delete(ctx, keysPath(o.GetUID()))); err != nil {
		return err
	}
	return m.letGo(ctx, o.Object)
}

// hold adds the finalizer, before anything is done that it must undo.
func (m *Market) hold(ctx context.Context, o client.Object) error {
	if o.GetDeletionTimestamp() == nil && controllerutil.AddFinalizer(o, finalizer) {
		return m.Objects.Update(ctx, o)
	}
	return nil
}

func (m *Market) letGo(ctx context.Context, o client.Object) error {
	if controllerutil.RemoveFinalizer(o, finalizer) {
		return client.IgnoreNotFound(m.Objects.Update(ctx, o))
	}
	return nil
}
