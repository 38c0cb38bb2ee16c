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
		return gateway, func() api.MarketAppStatus {
			status := api.MarketAppStatus{Phase: api.AppPhase(gateway.Status.Phase), Message: gateway.Status.Message, ObservedGeneration: gateway.Status.ObservedGeneration}
			if phase := gateway.Status.Phase; phase == api.GatewayProvisioning || phase == api.GatewayFailed {
				status.Phase = api.AppPending
			}
			return status
		}
	}
	requester := &api.MarketRequester{ObjectMeta: name}
	return requester, func() api.MarketAppStatus { return requester.Status }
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
		case err != nil:
			app.Phase, app.Message = api.AppPending, err.Error()
		case observed().ObservedGeneration < object.GetGeneration():
			app.Phase, app.Message = api.AppPending, notObserved
		default:
			app.Phase, app.Message = observed().Phase, observed().Message
		}
		found[i] = appFacts{NetworkAppStatus: *app, applied: err == nil, foreign: errors.Is(err, errForeign)}
	}
	return found
}

// applyApp writes the object of the i-th app. For a new one it first stores the password.
func (r *Reconciler) applyApp(ctx context.Context, network *api.MarketNetwork, i int, object client.Object, account api.MarketAccount) error {
	_, err := controllerutil.CreateOrPatch(ctx, r.Objects, object, func() error {
		switch exists := object.GetUID() != ""; {
		case exists && !owns(network, object):
			return errForeign
		case !exists && network.Spec.Suspend:
			return errSuspended
		case !exists:
			if err := r.Services.StorePassword(ctx, network, network.Status.Apps[i]); err != nil {
				return err
			}
			object.SetLabels(map[string]string{api.NetworkLabel: network.Name})
		}
		setSpec(object, network, i, account)
		return nil
	})
	return err
}

// setSpec gives the object of the i-th app the spec that it should have.
func setSpec(object client.Object, network *api.MarketNetwork, i int, account api.MarketAccount) {
	wanted, app := network.Spec.Apps[i], network.Status.Apps[i]
	// Bidders and those who rent trust each other. A gateway admits the other accounts that rent.
	var peers, sameSide []string
	for _, other := range network.Status.Apps[:len(network.Spec.Apps)] {
		switch {
		case other.DID == "":
		case (other.Kind == api.KindBidder) != (app.Kind == api.KindBidder):
			peers = append(peers, other.DID)
		default:
			sameSide = append(sameSide, other.DID)
		}
	}
	spec := api.MarketAppSpec{
		Account: account,
		Network: network.Status.Network, Comms: network.Spec.Comms, Endpoint: wanted.Endpoint, Trust: peers,
		Policy: wanted.Policy, PolicyArgs: wanted.PolicyArgs, Suspend: wanted.Suspend || network.Spec.Suspend, Stopped: wanted.Stopped,
	}
	// The client decodes its answer into the object, which must share nothing with the market's.
	switch object := object.(type) {
	case *api.MarketBidder:
		(&api.MarketBidderSpec{MarketAppSpec: spec, Sell: wanted.Sell}).DeepCopyInto(&object.Spec)
	case *api.MarketRequester:
		(&api.MarketRequesterSpec{MarketAppSpec: spec, BidderDIDs: peers}).DeepCopyInto(&object.Spec)
	case *api.Gateway:
		(&api.GatewaySpec{
			Profile: api.NetworkProfile, Suspend: spec.Suspend, Stopped: spec.Stopped, Network: spec.Network, Identity: &spec.Account, Comms: spec.Comms,
			Ingress: spec.Endpoint, Admission: api.Admission{Policy: wanted.Policy, Accounts: sameSide}, BidderDIDs: peers, Options: wanted.Options, Quota: wanted.Quota,
		}).DeepCopyInto(&object.Spec)
	}
}

// deleteApp deletes an app's object and, once that is gone, its password and its entry in the status.
func (r *Reconciler) deleteApp(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) {
	status := &network.Status
	i := slices.IndexFunc(status.Apps, func(other api.NetworkAppStatus) bool { return other.Name == app.Name && other.Kind == app.Kind })
	object, observed := objectOf(app)
	err := r.Objects.Get(ctx, client.ObjectKeyFromObject(object), object)
	if apierrors.IsNotFound(err) || err == nil && !owns(network, object) {
		// A requester that became a gateway, or the reverse, still needs the password.
		sameAccount := func(other api.NetworkAppStatus) bool {
			return other.Name == app.Name && other.Kind != app.Kind && other.Kind != api.KindBidder && app.Kind != api.KindBidder
		}
		if err = nil; !slices.ContainsFunc(status.Apps, sameAccount) {
			err = r.Services.DeletePassword(ctx, network, app)
		}
		if err == nil {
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
