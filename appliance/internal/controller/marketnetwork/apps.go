//go:build linux

package marketnetwork

import (
	"cmp"
	"context"
	"errors"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
)

var (
	errForeign   = errors.New("an object that this market did not make has its name: delete that")
	errSuspended = errors.New("it is not made while the market is suspended")
)

// objectOf returns an app's empty object, and what reads the status from it.
func objectOf(app api.NetworkAppStatus) (client.Object, func() api.MarketAppStatus) {
	name := metav1.ObjectMeta{Namespace: app.Namespace, Name: app.Name}
	switch app.Kind {
	case api.KindBidder:
		bidder := &api.MarketBidder{ObjectMeta: name}
		return bidder, func() api.MarketAppStatus { return bidder.Status.MarketAppStatus }
	case api.KindGateway:
		gateway := &api.Gateway{ObjectMeta: name}
		return gateway, func() api.MarketAppStatus { return asApp(gateway.Status) }
	case api.KindSSHGateway:
		ssh := &api.SshGateway{ObjectMeta: name}
		return ssh, func() api.MarketAppStatus { return asApp(ssh.Status) }
	}
	requester := &api.MarketRequester{ObjectMeta: name}
	return requester, func() api.MarketAppStatus { return requester.Status }
}

func asApp(gateway api.GatewayStatus) api.MarketAppStatus {
	status := api.MarketAppStatus{Phase: api.AppPhase(gateway.Phase), Message: gateway.Message, ObservedGeneration: gateway.ObservedGeneration}
	if gateway.Phase == api.GatewayProvisioning {
		status.Phase = api.AppPending
	}
	return status
}

func owns(network *api.MarketNetwork, object client.Object) bool {
	return object.GetLabels()[api.NetworkLabel] == network.Name
}

// applyApps creates or updates the object of each app in the spec, and copies its state into the market's status.
func (r *Reconciler) applyApps(ctx context.Context, network *api.MarketNetwork) []appFacts {
	apps := network.Status.Apps[:len(network.Spec.Apps)]
	// Accounts come first, so that each app starts with the DIDs of all its peers.
	accounts, errs := make([]api.MarketAccount, len(apps)), make([]error, len(apps))
	for i := range apps {
		if errs[i] = errSuspended; !network.Spec.Suspend || apps[i].DID != "" {
			var did string
			accounts[i], did, errs[i] = r.Services.Account(ctx, network, apps[i])
			apps[i].DID = cmp.Or(did, apps[i].DID)
		}
	}
	found := make([]appFacts, len(apps))
	for i := range apps {
		app := &apps[i]
		object, observed := objectOf(*app)
		err := errs[i]
		if err == nil {
			err = r.applyApp(ctx, network, i, object, accounts[i])
		}
		switch {
		case quota.IsInvalid(err):
			app.Phase, app.Message = api.AppFailed, err.Error()
		case err != nil:
			app.Phase, app.Message = api.AppPending, err.Error()
		case app.Remote && r.Services.Connected(network, *app):
			app.Phase, app.Message = api.AppReady, ""
		case app.Remote:
			app.Phase, app.Message = api.AppPending, "its machine is not connected"
		case observed().ObservedGeneration < object.GetGeneration():
			app.Phase, app.Message = api.AppPending, notObserved
		default:
			app.Phase, app.Message = observed().Phase, observed().Message
		}
		found[i] = appFacts{NetworkAppStatus: *app, applied: err == nil, foreign: errors.Is(err, errForeign)}
	}
	return found
}

// applyApp writes the object of the i-th app. For a new one it first stores the password. A remote app has only its vouches.
func (r *Reconciler) applyApp(ctx context.Context, network *api.MarketNetwork, i int, object client.Object, account api.MarketAccount) error {
	app := network.Status.Apps[i]
	if app.Remote {
		return r.Services.Introduce(ctx, network, app, peersOf(network, app))
	}
	_, err := controllerutil.CreateOrPatch(ctx, r.Objects, object, func() error {
		switch exists := object.GetUID() != ""; {
		case exists && !owns(network, object):
			return errForeign
		case !exists && network.Spec.Suspend:
			return errSuspended
		case !exists && hasPassword(app):
			if err := r.Services.StorePassword(ctx, network, app); err != nil {
				return err
			}
			fallthrough
		case !exists:
			object.SetLabels(map[string]string{api.NetworkLabel: network.Name})
		}
		return setSpec(object, network, i, account)
	})
	if _, patched := network.Spec.Overrides[app.Name]; patched && apierrors.IsInvalid(err) {
		err = quota.Invalid(err)
	}
	if app.Kind == api.KindSSHGateway {
		// A key that is taken off the list stops counting, whatever else is wrong.
		err = errors.Join(err, r.Services.SetSSHKeys(ctx, network, app, network.Spec.Apps[i].SSH.AuthorizedKeys))
	}
	return err
}

// deleteApp deletes an app's object and, once that is gone, what else it has and its entry in the status.
func (r *Reconciler) deleteApp(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) {
	status := &network.Status
	i := slices.IndexFunc(status.Apps, func(other api.NetworkAppStatus) bool { return isSameApp(app, other) })
	object, observed := objectOf(app)
	var err error
	if !app.Remote {
		err = r.Objects.Get(ctx, client.ObjectKeyFromObject(object), object)
	}
	if apierrors.IsNotFound(err) || err == nil && !owns(network, object) {
		if err = r.releaseAccount(ctx, network, app); err == nil {
			status.Apps = slices.Delete(status.Apps, i, i+1)
			return
		}
	} else if err == nil && object.GetDeletionTimestamp() == nil {
		err = client.IgnoreNotFound(r.Objects.Delete(ctx, object))
	}
	if status.Apps[i].Phase, status.Apps[i].Message = api.AppDeleting, observed().Message; err != nil {
		status.Apps[i].Message = err.Error()
	}
}

// releaseAccount undoes what was done with the account of an app that has gone, unless its successor needs the same.
// A requester that became a gateway, for one, has the same account and password.
func (r *Reconciler) releaseAccount(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) error {
	successor := func(needs func(api.NetworkAppStatus) bool) bool {
		return slices.ContainsFunc(network.Status.Apps, func(other api.NetworkAppStatus) bool {
			return other.Name == app.Name && !isSameApp(app, other) && (other.Kind == api.KindBidder) == (app.Kind == api.KindBidder) && needs(other)
		})
	}
	switch {
	case hasPassword(app) && !successor(hasPassword):
		return r.Services.DeletePassword(ctx, network, app)
	case network.DeletionTimestamp != nil || app.DID == "":
		// The accounts go with the database.
	case app.Remote && !successor(hasPassword):
		return r.Services.Dismiss(ctx, network, app)
	case app.Kind == api.KindSSHGateway && !successor(func(other api.NetworkAppStatus) bool { return other.Kind == app.Kind }):
		return r.Services.SetSSHKeys(ctx, network, app, nil)
	}
	return nil
}

// hasPassword reports whether an app logs in from this machine.
func hasPassword(app api.NetworkAppStatus) bool { return !app.Remote && app.Kind != api.KindSSHGateway }
