//go:build linux

package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
	"github.com/berth/berth/appliance/internal/quota"
)

// wantedRequesters returns the spec of each requester that a gateway should have.
func wantedRequesters(g *api.Gateway, granted []string) (map[api.RequesterRef]api.MarketRequesterSpec, error) {
	wanted := map[api.RequesterRef]api.MarketRequesterSpec{}
	if g.Spec.Profile == api.ProfileRequester {
		return wanted, nil
	}
	add := func(ref api.RequesterRef, component string, account api.MarketAccount, trust []string) error {
		// A firehose for each account would cost a connection each, so by default they use XRPC.
		spec := api.MarketRequesterSpec{BidderDIDs: g.Spec.BidderDIDs, MarketAppSpec: api.MarketAppSpec{
			Account: account, Network: g.Spec.Network, Comms: cmp.Or(g.Spec.Comms, api.CommsXRPC), SharedOrigin: g.Status.Endpoint, Trust: trust, Suspend: g.Spec.Suspend,
		}}
		err := quota.Override(g, component, &spec)
		wanted[ref] = spec
		return err
	}
	var err error
	if g.Spec.Identity != nil {
		err = add(quota.OwnRequester(g), quota.Requester, *g.Spec.Identity, g.Spec.BidderDIDs)
	}
	for _, did := range granted {
		err = cmp.Or(err, add(quota.AccountRequester(g, did), quota.AccountRequesters, api.MarketAccount{Handle: did, GrantRef: accounts.GrantPath(g, did)}, nil))
	}
	return wanted, err
}

// syncRequesters deletes the requesters that are no longer wanted, and writes those that are missing or differ.
// It returns the ones that now have their wanted spec.
func (r *Reconciler) syncRequesters(ctx context.Context, g *api.Gateway, f facts) (synced []*api.MarketRequester, err error) {
	if f.requestersErr != nil {
		return nil, f.requestersErr
	}
	wanted, err := wantedRequesters(g, f.accounts)
	if err != nil {
		return nil, quota.Invalid(err)
	}
	for ref, found := range f.requesters {
		if _, ok := wanted[ref]; !ok && found.DeletionTimestamp == nil {
			err = cmp.Or(err, client.IgnoreNotFound(r.Objects.Delete(ctx, found)))
		}
	}
	for ref, spec := range wanted {
		switch found := f.requesters[ref]; {
		case found == nil && createsNothing(g):
		case found != nil && equality.Semantic.DeepEqual(found.Spec, spec):
			synced = append(synced, found)
		default:
			written, failed := r.writeRequester(ctx, g, ref, spec)
			if err = cmp.Or(err, failed); failed == nil {
				synced = append(synced, written)
			}
		}
	}
	return synced, err
}

func (r *Reconciler) writeRequester(ctx context.Context, g *api.Gateway, ref api.RequesterRef, spec api.MarketRequesterSpec) (*api.MarketRequester, error) {
	requester := &api.MarketRequester{ObjectMeta: metav1.ObjectMeta{Namespace: ref.Namespace, Name: ref.Name}}
	_, err := controllerutil.CreateOrPatch(ctx, r.Objects, requester, func() error {
		if requester.UID != "" && requester.Labels[api.GatewayLabel] != string(g.UID) {
			return quota.Invalid(fmt.Errorf("the MarketRequester %s is not this gateway's, and has the name that it needs: give the gateway another", ref.Name))
		}
		metav1.SetMetaDataLabel(&requester.ObjectMeta, api.GatewayLabel, string(g.UID))
		spec.DeepCopyInto(&requester.Spec)
		return nil
	})
	if apierrors.IsInvalid(err) {
		err = quota.Invalid(err)
	}
	return requester, err
}

// reportRequesters copies the DID and the state of the gateway's own requester into g's status, and returns what the
// gateway waits for. An account's requester that cannot start affects only that account, so the gateway is still Ready.
func reportRequesters(g *api.Gateway, requesters []*api.MarketRequester) (notReady error) {
	for _, r := range requesters {
		if g.Spec.Suspend && r.Status.ObservedGeneration != r.Generation {
			notReady = errors.New("waiting for the requesters to suspend")
		}
		if api.RequesterRef(client.ObjectKeyFromObject(r)) == quota.OwnRequester(g) {
			g.Status.DID, g.Status.Components = r.Status.DID, append(g.Status.Components, component("requester", checkReady(r)))
			if !createsNothing(g) {
				notReady = checkReady(r)
			}
		}
	}
	return notReady
}

// checkReady returns why a gateway cannot use a requester yet, or nil.
func checkReady(r *api.MarketRequester) error {
	switch status := r.Status; {
	case status.ObservedGeneration != r.Generation:
		return fmt.Errorf("waiting for the requester %s to act on its settings", r.Name)
	case status.Phase != api.AppReady:
		return fmt.Errorf("waiting for the requester %s, which is %s: %s", r.Name, status.Phase, status.Message)
	case status.DID == "":
		return fmt.Errorf("waiting for the requester %s to have a DID", r.Name)
	}
	return nil
}
