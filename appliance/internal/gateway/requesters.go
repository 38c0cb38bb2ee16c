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

// unready says why a requester is not yet what a gateway needs, or returns nil.
func unready(r *api.MarketRequester) error {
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

// borrow returns the gateway's network. In the profile requester that is the requester's, and so is its DID.
// waiting keeps the gateway from being Ready, and not from serving.
func (p *pass) borrow(ctx context.Context) (network api.MarketAccess, waiting, err error) {
	g := p.g
	if g.Spec.Profile != api.ProfileRequester {
		return g.Spec.Network, nil, nil
	}
	var lender api.MarketRequester
	if err := p.Objects.Get(ctx, client.ObjectKey{Namespace: g.Namespace, Name: g.Spec.RequesterRef.Name}, &lender); apierrors.IsNotFound(err) {
		return network, nil, p.component("requester", fmt.Errorf("waiting for the requester %s, which does not exist", g.Spec.RequesterRef.Name))
	} else if err != nil {
		return network, nil, err
	}
	g.Status.DID = cmp.Or(lender.Status.DID, g.Status.DID)
	if waiting = p.component("requester", unready(&lender)); p.frozen() {
		return lender.Spec.Network, nil, nil
	}
	if g.Status.Endpoint == "" && waiting != nil {
		return network, nil, waiting
	}
	return lender.Spec.Network, waiting, nil
}

// wantedRequesters returns the spec of each that a gateway should have.
func wantedRequesters(g *api.Gateway, granted []string) (map[api.RequesterRef]api.MarketRequesterSpec, error) {
	wanted := map[api.RequesterRef]api.MarketRequesterSpec{}
	if g.Spec.Profile == api.ProfileRequester {
		return wanted, nil
	}
	add := func(ref api.RequesterRef, component string, account api.MarketAccount, trust []string) error {
		// A firehose for each account would cost a connection each, so they are called instead.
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

func (p *pass) requesters(ctx context.Context, from client.Reader) (map[api.RequesterRef]*api.MarketRequester, error) {
	var list api.MarketRequesterList
	if err := from.List(ctx, &list, client.MatchingLabels{api.GatewayLabel: string(p.g.UID)}); err != nil {
		return nil, fmt.Errorf("list the gateway's requesters: %w", err)
	}
	found := map[api.RequesterRef]*api.MarketRequester{}
	for i, r := range list.Items {
		found[api.RequesterRef{Namespace: r.Namespace, Name: r.Name}] = &list.Items[i]
	}
	return found, nil
}

// placeRequesters writes only those that are missing or differ, and removes those that are no longer wanted.
// An account's requester that cannot start is that account's trouble, and keeps no gateway from being Ready.
func (p *pass) placeRequesters(ctx context.Context) (waiting, err error) {
	g := p.g
	granted, errAccounts := p.Records.Accounts(ctx, string(g.UID))
	found, errFound := p.requesters(ctx, p.Cache)
	if err := errors.Join(errAccounts, errFound); err != nil {
		return nil, err
	}
	wanted, err := wantedRequesters(g, granted)
	if err != nil {
		return nil, failure{err}
	}
	for ref, r := range found {
		if _, ok := wanted[ref]; !ok && r.DeletionTimestamp == nil {
			err = cmp.Or(err, client.IgnoreNotFound(p.Objects.Delete(ctx, r)))
		}
	}
	for ref, spec := range wanted {
		r := found[ref]
		if r == nil && p.frozen() {
			continue
		}
		if r == nil || !equality.Semantic.DeepEqual(r.Spec, spec) {
			var unplaced error
			if r, unplaced = p.place(ctx, ref, spec); unplaced != nil {
				err = cmp.Or(err, unplaced)
				continue
			}
		}
		if g.Spec.Suspend && r.Status.ObservedGeneration != r.Generation {
			waiting = errors.New("waiting for the requesters to suspend")
		}
		if ref == quota.OwnRequester(g) {
			if g.Status.DID = r.Status.DID; p.component("requester", unready(r)) != nil && !p.frozen() {
				waiting = unready(r)
			}
		}
	}
	return waiting, err
}

func (p *pass) place(ctx context.Context, ref api.RequesterRef, spec api.MarketRequesterSpec) (*api.MarketRequester, error) {
	r := &api.MarketRequester{ObjectMeta: metav1.ObjectMeta{Namespace: ref.Namespace, Name: ref.Name}}
	_, err := controllerutil.CreateOrPatch(ctx, p.Objects, r, func() error {
		if r.UID != "" && r.Labels[api.GatewayLabel] != string(p.g.UID) {
			return failure{fmt.Errorf("the MarketRequester %s is not this gateway's, and has the name that it needs: give the gateway another", ref.Name)}
		}
		metav1.SetMetaDataLabel(&r.ObjectMeta, api.GatewayLabel, string(p.g.UID))
		spec.DeepCopyInto(&r.Spec)
		return nil
	})
	if apierrors.IsInvalid(err) {
		err = failure{err}
	}
	return r, err
}
