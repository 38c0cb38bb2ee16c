//go:build linux

package marketnetwork

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/vault"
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

func pdsOf(kind api.AppKind) string {
	if kind == api.KindBidder {
		return localmarket.Bob
	}
	return localmarket.Alice
}

func (p *pass) passwordPath(app api.NetworkAppStatus) string {
	return p.vaultPath(pdsOf(app.Kind) + "/" + app.Name)
}

func (p *pass) owns(object client.Object) bool {
	return object.GetLabels()[api.NetworkLabel] == p.network.Name
}

// placeApps makes or updates the object of each listed app, and notes how it is doing.
func (p *pass) placeApps(ctx context.Context) []appFacts {
	apps := p.network.Status.Apps[:len(p.network.Spec.Apps)]
	// Accounts come first, so that each app starts with the DIDs of all its peers.
	accounts, faults := make([]localmarket.Account, len(apps)), make([]error, len(apps))
	for i := range apps {
		if faults[i] = errSuspended; !p.network.Spec.Suspend || apps[i].DID != "" {
			accounts[i], faults[i] = p.market.Account(ctx, pdsOf(apps[i].Kind), apps[i].Name)
			apps[i].DID = cmp.Or(accounts[i].DID, apps[i].DID)
		}
	}
	found := make([]appFacts, len(apps))
	for i := range apps {
		app := &apps[i]
		object, observed := objectOf(*app)
		err := faults[i]
		if err == nil {
			_, err = controllerutil.CreateOrPatch(ctx, p.Objects, object, func() error { return p.describe(ctx, object, i, accounts[i]) })
		}
		switch {
		case err != nil:
			app.Phase, app.Message = api.AppPending, err.Error()
		case observed().ObservedGeneration < object.GetGeneration():
			app.Phase, app.Message = api.AppPending, notObserved
		default:
			app.Phase, app.Message = observed().Phase, observed().Message
		}
		found[i] = appFacts{NetworkAppStatus: *app, placed: err == nil, foreign: errors.Is(err, errForeign)}
	}
	return found
}

// describe gives the object of the i-th app the spec that it should have. For a new one it stores the password.
func (p *pass) describe(ctx context.Context, object client.Object, i int, account localmarket.Account) error {
	network, wanted, app := p.network, p.network.Spec.Apps[i], p.network.Status.Apps[i]
	if object.GetUID() == "" {
		if network.Spec.Suspend {
			return errSuspended
		}
		if err := p.Vault.Create(ctx, p.passwordPath(app), []byte(account.Password)); err != nil && !errors.Is(err, vault.ErrExists) {
			return fmt.Errorf("store its password: %w", err)
		}
		object.SetLabels(map[string]string{api.NetworkLabel: network.Name})
	} else if !p.owns(object) {
		return errForeign
	}
	// Bidders are the peers of all who rent, and a gateway admits those.
	var peers, fellows []string
	for _, other := range network.Status.Apps[:len(network.Spec.Apps)] {
		switch {
		case other.DID == "":
		case (other.Kind == api.KindBidder) != (app.Kind == api.KindBidder):
			peers = append(peers, other.DID)
		default:
			fellows = append(fellows, other.DID)
		}
	}
	spec := api.MarketAppSpec{
		Account: api.MarketAccount{Handle: account.Handle, PDS: account.PDS, PasswordRef: p.passwordPath(app)},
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
			Ingress: spec.Endpoint, Admission: api.Admission{Policy: wanted.Policy, Accounts: fellows}, BidderDIDs: peers, Options: wanted.Options, Quota: wanted.Quota,
		}).DeepCopyInto(&object.Spec)
	}
	return nil
}

// doubtApps marks the apps' statuses as out of date, until each app has started and writes its own.
func (p *pass) doubtApps(ctx context.Context) (err error) {
	for _, app := range p.network.Status.Apps {
		object, _ := objectOf(app)
		patch := client.RawPatch(types.MergePatchType, []byte(`{"status":{"observedGeneration":0}}`))
		err = errors.Join(err, client.IgnoreNotFound(p.Objects.Status().Patch(ctx, object, patch)))
	}
	return err
}

// remove deletes an app's object and, once that is gone, its password and its entry in the status.
// Its account stays, so an app that is listed again has the same DID.
func (p *pass) remove(ctx context.Context, app api.NetworkAppStatus) {
	status := &p.network.Status
	i := slices.IndexFunc(status.Apps, func(other api.NetworkAppStatus) bool { return other.Name == app.Name && other.Kind == app.Kind })
	object, observed := objectOf(app)
	err := p.Objects.Get(ctx, client.ObjectKeyFromObject(object), object)
	if apierrors.IsNotFound(err) || err == nil && !p.owns(object) {
		// A requester that became a gateway, or the reverse, has the same account.
		heir := func(other api.NetworkAppStatus) bool {
			return other.Kind != app.Kind && p.passwordPath(other) == p.passwordPath(app)
		}
		if err = nil; !slices.ContainsFunc(status.Apps, heir) {
			err = p.Vault.Delete(ctx, p.passwordPath(app))
		}
		if err == nil {
			status.Apps = slices.Delete(status.Apps, i, i+1)
			return
		}
	} else if err == nil && object.GetDeletionTimestamp() == nil {
		err = client.IgnoreNotFound(p.Objects.Delete(ctx, object))
	}
	if status.Apps[i].Phase, status.Apps[i].Message = api.AppDeleting, observed().Message; err != nil {
		status.Apps[i].Message = err.Error()
	}
}

func (p *pass) removeUnlisted(ctx context.Context) {
	for _, app := range slices.Clone(p.network.Status.Apps[len(p.network.Spec.Apps):]) {
		p.remove(ctx, app)
	}
}
