//go:build linux

// Package endpoint gives each market app its origin, from the source that the app's spec chooses, and its way to its peers.
package endpoint

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/vault"
)

// maxIrohStreams bounds the connections to one iroh endpoint.
const maxIrohStreams = 256

// ErrNone reports that a spec asks for no endpoint. A requester can do without one.
var ErrNone = errors.New("no endpoint is set: give endpoint.url, or set endpoint.iroh, which needs no name or open port")

// Sources are where a machine gets origins.
type Sources struct {
	Fronts *ingress.Fronts
	// Link returns the machine's node, and opens it at the first call.
	Link func(context.Context) (*link.Node, error)
	// Local returns an app's site on the local market that has an ingress host.
	Local func(ctx context.Context, ingressHost, app string) (*ingress.Site, error)
	// Shared returns the site of the shared port's own name.
	Shared func(context.Context) (*ingress.Site, error)
	Iroh   *iroh.Host
	// Limits are those of the PDSes, which all apps and gateways on the machine share.
	Limits *atproto.Limits
	// Vault has the passwords with which apps open their tunnels.
	Vault vault.Vault
	Log   *slog.Logger
}

// Dial returns a way to the peers of a market. The configured origins are dialled even if they are not public.
func Dial(access api.MarketAccess, configured ...string) (*atproto.Network, error) {
	for _, stream := range access.Streams {
		configured = append(configured, "http"+strings.TrimPrefix(stream, "ws"))
	}
	return atproto.NewNetwork(atproto.Access{PLCURL: access.PLCURL, Origins: append(configured, access.Relays...), Hosts: access.Hosts, CABundle: access.CABundle})
}

// Open returns the site of an app, whose name is a DNS label. The caller announces its Origin, calls Serve,
// and closes it when the app stops. Any error but ErrNone is worth trying again.
func (s Sources) Open(ctx context.Context, app string, spec api.MarketAppSpec) (*ingress.Site, error) {
	switch wanted := spec.Endpoint; {
	case wanted.Iroh:
		return nil, errors.New("endpoint.iroh is for bidders and requesters: browsers need an https origin, so give endpoint.url")
	case wanted.SharedPort:
		return s.Shared(ctx)
	case wanted.Dispatcher:
		node, err := s.Link(ctx)
		if err != nil {
			return nil, err
		}
		relay := node.Ticket().Relay
		if relay == nil {
			return nil, errors.New("endpoint.dispatcher needs links.relay: set it to the ticket that `berth link show` prints on a public Berth")
		}
		return ingress.Dispatched(ctx, node, *relay, app, s.Log)
	case wanted != api.MarketEndpoint{}:
		site, err := s.Fronts.Open(ctx, ingress.Public{
			URL: wanted.URL, Listen: wanted.Listen, CertFile: wanted.CertFile, KeyFile: wanted.KeyFile, ACMEDirectory: wanted.ACMEDirectory,
		})
		if err != nil {
			return nil, fmt.Errorf("endpoint: %w", err)
		}
		return site, nil
	case spec.Network.Dispatcher != "":
		return s.join(ctx, spec)
	case spec.Network.IngressHost != "":
		return s.Local(ctx, spec.Network.IngressHost, app)
	}
	return nil, ErrNone
}

// join returns the site that another machine's private market gives an invited app.
func (s Sources) join(ctx context.Context, spec api.MarketAppSpec) (*ingress.Site, error) {
	password, err := s.Vault.Get(ctx, spec.Account.PasswordRef)
	if err != nil {
		return nil, fmt.Errorf("read the invitation's password from the vault: %w; run `berth market join` again", err)
	}
	node, err := s.Link(ctx)
	if err != nil {
		return nil, err
	}
	access := spec.Network
	return localmarket.Join(ctx, localmarket.Membership{
		Dispatcher: access.Dispatcher, Address: access.Hosts[access.IngressHost], CABundle: access.CABundle,
		Handle: spec.Account.Handle, Password: string(password), LinkKey: node.Ticket().Key,
	}, s.Log)
}

// OpenIroh is Open for a bidder or a requester with endpoint.iroh. The key is that of its endpoint.
func (s Sources) OpenIroh(ctx context.Context, key ed25519.PrivateKey) (*ingress.Site, error) {
	listener, err := s.Iroh.Listen(ctx, key)
	if err != nil {
		return nil, fmt.Errorf("endpoint: %w", err)
	}
	return ingress.Plain(listener.Ticket.Origin(), listener, maxIrohStreams, s.Log), nil
}
