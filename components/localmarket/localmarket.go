//go:build linux

// Package localmarket runs the services of a private market in process: a PLC directory, a relay, two PDSes and a
// dispatcher that gives each app a host name. All are behind one TLS port, under a certificate authority of the
// market's own. Their state is one database and one secret.
package localmarket

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strconv"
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
	Log      *slog.Logger
}

// Market is a running market.
type Market struct {
	domain  string
	address netip.AddrPort
	ca      *pki.Pair
	serving *pki.Serving
	front   *ingress.Front
	pdses   map[string]*pds.Server
	stop    context.CancelFunc
}

// Start returns once the services answer.
func Start(ctx context.Context, o Options) (*Market, error) {
	directory, err := plc.Open(ctx, o.DB)
	var store *repos.Store
	if err == nil {
		store, err = repos.Open(ctx, o.DB)
	}
	if err != nil {
		_ = o.Listener.Close()
		return nil, err
	}
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	m := &Market{domain: o.Domain, address: netip.MustParseAddrPort(o.Listener.Addr().String()), ca: o.Secrets.CA, stop: stop, pdses: map[string]*pds.Server{}}
	m.serving = &pki.Serving{CA: m.ca, Name: "local market", Wanted: func() ([]string, time.Duration) {
		return []string{"*." + m.domain, "*." + handles(Alice), "*." + handles(Bob)}, certificateLifetime
	}}

	relay := xrpc.NewMux(o.Log)
	store.Mount(serving, relay, "")
	dispatcher := xrpc.NewMux(o.Log)
	dispatcher.Route("GET /.well-known/did.json", func(*http.Request) (any, error) {
		return identity.DIDDocument{DID: syntax.DID("did:web:" + m.host(Dispatcher) + "%3A" + m.port())}, nil
	})
	// An app that is down gets a 404 from the front, which callers try again, and not a failed handshake.
	sites := map[string]http.Handler{
		m.host(PLC): directory.Handler(o.Log), m.host(Relay): relay, m.host(Dispatcher): dispatcher, m.host("*"): http.NotFoundHandler(),
	}
	for _, name := range []string{Alice, Bob} {
		m.pdses[name] = &pds.Server{Name: name, Origin: m.URL(name), Seed: o.Secrets.Seed, Store: store, Directory: directory}
		sites[m.host(name)] = m.pdses[name].Handler(serving, o.Log)
		sites["*."+handles(name)] = sites[m.host(name)]
	}
	m.front = ingress.NewFront(o.Listener, o.Log)
	for host, handler := range sites {
		site, _ := m.front.Add(host, m.port(), m.serving.GetCertificate) // the names differ
		site.Serve(handler)
	}
	return m, nil
}

// Close stops the services and every app's site.
func (m *Market) Close() {
	m.stop()
	m.front.Close()
}

func handles(pds string) string           { return pds + ".test" }
func (m *Market) host(name string) string { return name + "." + m.domain }
func (m *Market) port() string            { return strconv.Itoa(int(m.address.Port())) }

// URL returns the origin of a service or an app.
func (m *Market) URL(name string) string { return "https://" + m.host(name) + ":" + m.port() }

// Domain returns the name that the services and apps are below.
func (m *Market) Domain() string { return m.domain }

// CABundle returns the certificate that peers must trust, in PEM.
func (m *Market) CABundle() string { return string(m.ca.CertPEM()) }

// Hosts maps the names that the market serves, with all their subdomains, to its address and port.
func (m *Market) Hosts() map[string]string {
	address := m.address.String()
	return map[string]string{m.domain: address, handles(Alice): address, handles(Bob): address}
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

// Site holds the origin https://<app>.<domain> for an app.
func (m *Market) Site(app string) (*ingress.Site, error) {
	return m.front.Add(m.host(app), m.port(), m.serving.GetCertificate)
}

// Account is what an app logs in with.
type Account struct {
	DID, Handle, Password string
	// PDS is the origin of its server.
	PDS string
}

// Account returns the account <name>.alice.test or <name>.bob.test, and makes it at the first call. pds is Alice or Bob.
func (m *Market) Account(ctx context.Context, pds, name string) (Account, error) {
	server := m.pdses[pds]
	handle, err := syntax.ParseHandle(name + "." + handles(pds))
	if err != nil {
		return Account{}, fmt.Errorf("%.80q cannot be part of a handle: %w", name, err)
	}
	handle = handle.Normalize()
	did, err := server.Account(ctx, handle)
	if err != nil {
		return Account{}, fmt.Errorf("make the account %s: %w", handle, err)
	}
	return Account{DID: did.String(), Handle: handle.String(), Password: server.Password(handle), PDS: server.Origin}, nil
}
