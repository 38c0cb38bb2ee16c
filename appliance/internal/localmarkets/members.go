//go:build linux

package localmarkets

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	protocol "github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/internal/refusal"
	"github.com/berth/berth/netns"
)

// keepMembers ends the invitation of every app that the spec does not list as remote.
func (s *Services) keepMembers(ctx context.Context, m *market, network *api.MarketNetwork) error {
	var handles []string
	for _, app := range network.Spec.Apps {
		if app.Remote {
			handles = append(handles, localmarket.Handle(pdsOf(app.Kind), app.Name))
		}
	}
	if err := m.KeepInvitations(ctx, handles); err != nil || len(handles) == 0 {
		return err
	}
	// The other machines' guests look for their relay.
	_, err := s.Link(ctx)
	return err
}

// HasMember reports whether a link key is that of a machine in one of the markets.
func (s *Services) HasMember(key link.Key) bool {
	return slices.ContainsFunc(s.markets.List(), func(m *market) bool { return m.HasMember(key) })
}

// Connected reports whether the machine of a remote app has its tunnel open.
func (s *Services) Connected(network *api.MarketNetwork, app api.NetworkAppStatus) bool {
	return s.markets.Get(domainOf(network.Name)).Connected(app.Name)
}

// Introduce writes the vouches that are missing between a remote app and its peers. No object here could do it for that app.
func (s *Services) Introduce(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus, peers []string) error {
	m := s.markets.Get(domainOf(network.Name))
	vouch := func(voucher string, subjects ...string) error {
		known, err := m.Keys(ctx, voucher, trust.VouchNSID)
		for _, subject := range subjects {
			if err == nil && !slices.Contains(known, subject) {
				err = m.Write(ctx, voucher, trust.VouchNSID, subject, map[string]any{"kind": "vouch", "createdAt": atproto.Now()})
			}
		}
		return err
	}
	err := vouch(app.DID, peers...)
	for _, peer := range peers {
		err = errors.Join(err, vouch(peer, app.DID))
	}
	return err
}

// Dismiss deletes every app's vouch for a remote app, and its offering. Its account and the records of its deals stay.
func (s *Services) Dismiss(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) error {
	m := s.markets.Get(domainOf(network.Name))
	if m == nil || app.DID == "" {
		return nil
	}
	err := errors.Join(m.Write(ctx, app.DID, protocol.OfferingNSID, protocol.Self, nil), m.Write(ctx, app.DID, protocol.HeartbeatNSID, protocol.Self, nil))
	for _, other := range network.Status.Apps {
		if other.DID != "" {
			err = errors.Join(err, m.Write(ctx, other.DID, trust.VouchNSID, app.DID, nil))
		}
	}
	return err
}

// Invite returns a new invitation for a remote app, and ends its earlier one. It may be called while the market changes.
func (s *Services) Invite(ctx context.Context, network *api.MarketNetwork, name string) (api.Invitation, error) {
	m, in, status := s.markets.Get(domainOf(network.Name)), network.Spec.Ingress, network.Status
	i := slices.IndexFunc(network.Spec.Apps, func(app api.NetworkApp) bool { return app.Name == name && app.Remote })
	switch {
	case i < 0:
		return api.Invitation{}, refusal.New(http.StatusNotFound, "market %s has no remote app %.64q", network.Name, name)
	case in == api.NetworkIngress{}:
		return api.Invitation{}, refusal.New(http.StatusConflict, "no other machine can reach market %s: give it an ingress", network.Name)
	case m == nil || network.DeletionTimestamp != nil || status.ObservedGeneration != network.Generation ||
		!meta.IsStatusConditionTrue(status.Conditions, api.ConditionServicesReady):
		return api.Invitation{}, refusal.New(http.StatusConflict, "market %s is not ready for that: it is %s: %s", network.Name, status.Phase, status.Message)
	}
	access, kind := *status.Network.DeepCopy(), network.Spec.Apps[i].Kind
	access.Hosts, access.Dispatcher = nil, m.URL(localmarket.Dispatcher)
	if in.Address != "" {
		access.Hosts = map[string]string{m.Domain(): net.JoinHostPort(in.Address, m.Published().Port)}
	}
	node, err := s.Link(ctx)
	if err != nil {
		return api.Invitation{}, err
	}
	if access.LinkRelay, err = relayTicket(node.Ticket().Peer, in); err != nil {
		return api.Invitation{}, err
	}
	account, err := m.Invite(ctx, pdsOf(kind), name)
	return api.Invitation{
		Format: api.InvitationFormat, Market: network.Name, App: name, Kind: kind, IssuedAt: time.Now().UTC(),
		DID: account.DID, Handle: account.Handle, PDS: account.PDS, Password: account.Password, Network: access,
	}, err
}

// relayTicket keeps only those addresses of this machine's link that the other machine can use, since it opens its guests' fence to each.
func relayTicket(own link.Peer, in api.NetworkIngress) (string, error) {
	own.Addrs = slices.DeleteFunc(slices.Clone(own.Addrs), func(at netip.AddrPort) bool {
		return at.Addr().String() != in.Address && !netns.IsPublic(at.Addr())
	})
	if len(own.Addrs) == 0 {
		problem := "has no public address: put the one that the URL leads to in links.addresses, or set ingress.address"
		if in.Address != "" {
			problem = fmt.Sprintf("is not announced at %s: add that to links.addresses", in.Address)
		}
		return "", refusal.New(http.StatusConflict, "the other machine's guests need this machine's link, which %s", problem)
	}
	return link.Ticket{Peer: own}.String(), nil
}
