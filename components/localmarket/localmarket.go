//go:build linux

// Package localmarket runs the services of a private market in process: a PLC directory, a relay, two PDSes and a
// dispatcher that gives each app a host name. All are behind one TLS port, under a certificate authority of the
// market's own. Their state is one database and one secret. Apps on other machines join by an invitation.
package localmarket

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/localmarket/internal/pds"
	"github.com/berth/berth/components/localmarket/internal/plc"
	"github.com/berth/berth/components/localmarket/internal/repos"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/postgres"
)

// The services, by the first label of their host names. Alice is the requesters' PDS and Bob the bidders'.
const (
	PLC        = "plc"
	Relay      = "relay"
	Alice      = "alice"
	Bob        = "bob"
	Dispatcher = "dispatcher"
)

// Services returns the names of all.
func Services() []string { return []string{PLC, Relay, Alice, Bob, Dispatcher} }

const certificateLifetime = 30 * 24 * time.Hour

// Secrets are what a market must be given again at each start.
type Secrets struct {
	// Seed is what the accounts' keys and passwords follow from.
	Seed []byte    `json:"seed"`
	CA   *pki.Pair `json:"ca"`
}

// NewSecrets returns those of a new market.
func NewSecrets() (Secrets, error) {
	ca, err := pki.NewCA("Berth local market")
	secrets := Secrets{Seed: make([]byte, 32), CA: ca}
	rand.Read(secrets.Seed)
	return secrets, err
}

// Options are what a market is made from. Domain and Listener's port are in DID documents, so they must not change.
type Options struct {
	// Domain has the services and the apps one label below it. No DNS knows it: peers use Hosts.
	Domain string
	// Listener is a TCP port on one address. The market closes it.
	Listener net.Listener
	DB       *postgres.Pool
	Secrets  Secrets
	// Changed, unless nil, is called when a member's tunnel has opened or ended. It must not block.
	Changed func()
	Log     *slog.Logger
}

// Market is a running market. It is safe for concurrent use.
type Market struct {
	own       Origin
	published atomic.Pointer[Origin]
	address   netip.AddrPort
	ca        *pki.Pair
	serving   *pki.Serving
	front     *ingress.Front
	store     *repos.Store
	pdses     map[string]*pds.Server
	limiters  map[string]*limiter
	members   members
	stop      context.CancelFunc
}

// Start returns once the services answer.
func Start(ctx context.Context, o Options) (*Market, error) {
	directory, errDirectory := plc.Open(ctx, o.DB)
	store, errStore := repos.Open(ctx, o.DB)
	invitations, errInvitations := pds.OpenInvitations(ctx, o.DB)
	if err := cmp.Or(errDirectory, errStore, errInvitations); err != nil {
		_ = o.Listener.Close()
		return nil, err
	}
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	address := netip.MustParseAddrPort(o.Listener.Addr().String())
	m := &Market{
		own: Origin{o.Domain, strconv.Itoa(int(address.Port()))}, address: address, ca: o.Secrets.CA, store: store, stop: stop,
		pdses: map[string]*pds.Server{}, limiters: map[string]*limiter{},
		members: members{invitations: invitations, changed: func() {}, tunnels: map[string]*ingress.Tunnel{}},
	}
	if m.Publish(m.own); o.Changed != nil {
		m.members.changed = o.Changed
	}
	m.serving = &pki.Serving{CA: m.ca, Name: "local market", Wanted: func() ([]string, time.Duration) {
		return []string{m.host("*"), "*." + handles(Alice), "*." + handles(Bob)}, certificateLifetime
	}}

	relay := xrpc.NewMux(o.Log)
	store.Mount(serving, relay, "")
	services := map[string]http.Handler{PLC: directory.Handler(o.Log), Relay: relay, Dispatcher: m.dispatcher(serving, o.Log)}
	for _, name := range []string{Alice, Bob} {
		m.pdses[name] = &pds.Server{Name: name, Origin: m.own.URL(name), Seed: o.Secrets.Seed, Store: store, Directory: directory, Invitations: invitations}
		services[name] = m.pdses[name].Handler(serving, o.Log)
	}
	sites := map[string]http.Handler{}
	for name, handler := range services {
		m.limiters[name] = newLimiter()
		if sites[m.host(name)] = m.limiters[name].guard(handler); m.pdses[name] != nil {
			sites["*."+handles(name)] = sites[m.host(name)]
		}
	}
	sites[m.host("*")] = m.limiters[Dispatcher].guard(&m.members)
	m.front = ingress.NewFront(o.Listener, o.Log)
	for host, handler := range sites {
		site, _ := m.front.Add(host, m.own.Port, m.serving.GetCertificate) // the names differ
		site.Serve(handler)
	}
	return m, nil
}

func (m *Market) dispatcher(serving context.Context, log *slog.Logger) http.Handler {
	mux := xrpc.NewMux(log)
	mux.Route("GET /.well-known/did.json", func(r *http.Request) (any, error) {
		return identity.DIDDocument{DID: syntax.DID("did:web:" + strings.ReplaceAll(strings.ToLower(r.Host), ":", "%3A"))}, nil
	})
	mux.HandleFunc("GET "+tunnelPath, func(w http.ResponseWriter, r *http.Request) {
		if err := m.serveTunnel(serving, w, r); err != nil {
			mux.Fail(w, r, err)
		}
	})
	return mux
}

// Close stops the services and every app's site.
func (m *Market) Close() {
	m.stop()
	m.front.Close()
}

func handles(pds string) string           { return pds + ".test" }
func (m *Market) host(name string) string { return name + "." + m.own.Domain }

// Handle returns that of an app's account. pds is Alice or Bob.
func Handle(pds, app string) string { return app + "." + handles(pds) }

// URL returns the published origin of a service or an app.
func (m *Market) URL(name string) string { return m.Published().URL(name) }

// Domain returns the published name that the services and apps are below.
func (m *Market) Domain() string { return m.Published().Domain }

// CABundle returns the certificate that peers must trust, in PEM.
func (m *Market) CABundle() string { return string(m.ca.CertPEM()) }

// Hosts maps the names that the market serves on its own port, with all their subdomains, to its address and port.
func (m *Market) Hosts() map[string]string {
	address := m.address.String()
	return map[string]string{m.own.Domain: address, handles(Alice): address, handles(Bob): address}
}

// Client returns a client that reaches this market and nothing else.
func (m *Market) Client() *http.Client {
	return &http.Client{Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: m.ca.Pool()}, IdleConnTimeout: time.Minute,
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, m.address.String())
		},
	}}
}

// Site holds the published origin of an app on this machine.
func (m *Market) Site(app string) (*ingress.Site, error) {
	site, err := m.front.Add(m.host(app), m.own.Port, m.serving.GetCertificate)
	if err == nil {
		site.Origin = m.URL(app)
	}
	return site, err
}

// Account is what an app logs in with.
type Account struct {
	DID, Handle, Password string
	// PDS is the origin of its server.
	PDS string
}

// Account returns the account <name>.alice.test or <name>.bob.test, and makes it at the first call. pds is Alice or Bob.
// From then on its DID document names the published origin.
func (m *Market) Account(ctx context.Context, pds, name string) (Account, error) {
	server, origin := m.pdses[pds], m.URL(pds)
	handle, err := syntax.ParseHandle(Handle(pds, name))
	if err != nil {
		return Account{}, fmt.Errorf("%.80q cannot be part of a handle: %w", name, err)
	}
	handle = handle.Normalize()
	did, err := server.Account(ctx, handle, origin)
	if err != nil {
		return Account{}, fmt.Errorf("make the account %s: %w", handle, err)
	}
	return Account{DID: did.String(), Handle: handle.String(), Password: server.Password(handle), PDS: origin}, nil
}
