//go:build linux

package apiproxy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/fairshare"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"
)

const (
	maxConnections = 4096
	// maxRelayed is lower, so that unauthenticated clients of one appliance leave room for those of the others.
	maxRelayed     = maxConnections / 4
	maxHeaderBytes = 64 << 10
)

// SharedPort is the one port on which each cluster can also be reached, by a name of its own.
type SharedPort interface {
	Host(label string) string
	Origin(label string) string
	// Route passes the connections for a label to receive, until remove is called.
	Route(label, account string, receive func(net.Conn)) (remove func(), err error)
	// Publish serves a label of an instance with the port's own certificate, until remove is called.
	Publish(label, instance, account string, handler http.Handler) (remove func(), err error)
}

// Endpoints makes the endpoints of one appliance's clusters.
type Endpoints struct {
	Config func() *config.Config
	// Names returns the names by which clients reach this host, the one for kubeconfigs first. PeerNames returns those of its group.
	Names, PeerNames func() []string
	// Shared is nil unless there is a shared port.
	Shared SharedPort
	Listen func(address string) (net.Listener, error)
	// Count is told what became of each request.
	Count func(Outcome)
}

// Address returns where a cluster with a port listens.
func (e *Endpoints) Address(port int) string {
	return net.JoinHostPort(e.Config().Network.Bind, strconv.Itoa(port))
}

// URL returns a cluster's address for kubeconfigs.
func (e *Endpoints) URL(label string, port int) string {
	if e.Shared != nil {
		return e.Shared.Origin(label)
	}
	return "https://" + net.JoinHostPort(e.Names()[0], strconv.Itoa(port))
}

// PortFree reports whether no program listens on a port.
func (e *Endpoints) PortFree(port int) bool {
	listener, err := e.Listen(e.Address(port))
	return err == nil && listener.Close() == nil
}

// Options describe one cluster's endpoint.
type Options struct {
	// Label is its name on the shared port, where its connections count against the limit of Account.
	Label, Account string
	// Wake is called for each authenticated request that has to be queued. It must not block.
	Wake func()
	// Share, if set, is charged for the proxy's work.
	Share *fairshare.Account
	// Vault, if set, gets the requests for the cluster's own vault.
	Vault Vault
	// Record, if set, is given each certificate from the cluster's own signer that has no valid record. It must call Reload.
	Record func(context.Context, *x509.Certificate) error
	Log    *slog.Logger
}

// New returns an endpoint that does not listen yet.
func (e *Endpoints) New(options Options) *Endpoint {
	return &Endpoint{all: e, Proxy: &Proxy{
		options: options, count: e.Count, errorLog: slog.NewLogLogger(options.Log.Handler(), slog.LevelDebug),
		route:   route{reason: "the cluster is starting", changed: make(chan struct{})},
		lookups: rate.NewLimiter(10, 50), serials: map[string]bool{}, requests: map[*request]struct{}{},
	}}
}

// Endpoint is a cluster's port on this appliance, and its name on the shared port. Only its owner may call Serve, Relay and Close.
type Endpoint struct {
	Proxy *Proxy

	all                        *Endpoints
	listening                  atomic.Pointer[Listening]
	removeShared, removeIssuer func()
}

// Listening describes an endpoint that listens.
type Listening struct {
	Port     int
	Identity *kube.Identity
	// RelayTo is set if the connections go on to another appliance.
	RelayTo string

	receive func(net.Conn)
	close   func()
}

// Listening returns nil while the endpoint does not listen.
func (e *Endpoint) Listening() *Listening { return e.listening.Load() }

// Serve passes requests to the proxy. It can be repeated.
func (e *Endpoint) Serve(port int, identity *kube.Identity) error {
	if e.Listening() != nil {
		return e.share()
	}
	listener, err := e.listen(port)
	if err != nil {
		return err
	}
	// An instance's keys never change, and handlers from before a Close may still be reading them.
	if e.Proxy.identity == nil {
		e.Proxy.identity = identity
	}
	certificate := &pki.Serving{CA: identity.ServerCA, Name: "front", Wanted: e.certificateNames}
	server := &http.Server{
		Handler:     e.Proxy,
		ConnContext: withPeer,
		// A certificate is checked with each request, where a refusal can give its reason.
		TLSConfig:                    &tls.Config{GetCertificate: certificate.GetCertificate, ClientAuth: tls.RequestClientCert, MinVersion: tls.VersionTLS12},
		ReadHeaderTimeout:            15 * time.Second,
		IdleTimeout:                  90 * time.Second,
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		// The watch of a client that vanished would keep the cluster awake.
		HTTP2:    &http.HTTP2Config{SendPingTimeout: time.Minute, MaxConcurrentStreams: 1000},
		ErrorLog: e.Proxy.errorLog,
	}
	// Nodes' links and the shared port have limits of their own, so a flood on this port does not lock them out.
	received := ingress.NewQueue()
	for _, listener := range []net.Listener{netutil.LimitListener(listener, maxConnections), received} {
		go func() {
			if err := server.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
				e.Proxy.options.Log.Error("the cluster's API proxy stopped serving", "err", err)
			}
		}()
	}
	e.listening.Store(&Listening{Port: port, Identity: identity, receive: received.Put, close: func() {
		e.Proxy.Refuse("the cluster's API proxy is closing")
		// The server does not know of upgraded connections any more.
		e.Proxy.abort(errDrained, func(*request) bool { return true })
		_, _, _ = server.Close(), listener.Close(), received.Close()
	}})
	return e.share()
}

// Relay passes connections on to the appliance that runs the cluster. It does not terminate TLS, so that appliance checks everything.
func (e *Endpoint) Relay(port int, identity *kube.Identity, to string) error {
	e.Close()
	listener, err := e.listen(port)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	receive := func(conn net.Conn) { go relay(ctx, conn, to) }
	go accept.Each(netutil.LimitListener(listener, maxRelayed), receive)
	e.listening.Store(&Listening{Port: port, Identity: identity, RelayTo: to, receive: receive, close: func() {
		cancel()
		_ = listener.Close()
	}})
	return e.share()
}

func relay(ctx context.Context, conn net.Conn, to string) {
	defer conn.Close()
	server, err := (&net.Dialer{Timeout: 5 * time.Second}).DialContext(ctx, "tcp", to)
	if err != nil {
		return
	}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { _, _ = server.Close(), conn.Close() })()
	duplex.Relay(server, conn, conn)
}

func (e *Endpoint) listen(port int) (net.Listener, error) {
	listener, err := e.all.Listen(e.all.Address(port))
	if err != nil {
		return nil, fmt.Errorf("listen for the cluster's clients: %w; port %d is this cluster's, so stop the program that has it, or check network.bind and listen", err, port)
	}
	return listener, nil
}

func (e *Endpoint) certificateNames() ([]string, time.Duration) {
	var shared []string
	if e.all.Shared != nil {
		shared = []string{e.all.Shared.Host(e.Proxy.options.Label)}
	}
	return slices.Concat(e.all.Names(), e.all.PeerNames(), shared, kube.InClusterNames()), time.Duration(e.all.Config().Certificates.Lifetime)
}

func (e *Endpoint) share() (err error) {
	if e.all.Shared == nil || e.removeShared != nil {
		return nil
	}
	if e.removeShared, err = e.all.Shared.Route(e.Proxy.options.Label, e.Proxy.options.Account, e.Listening().receive); err != nil {
		return fmt.Errorf("take the cluster's name on the shared port: %w", err)
	}
	return nil
}

// ReceiveFromNode serves a connection that came over a node's link. That node's certificate counts only on such a connection,
// so it is of no use to another node, nor once the link is cut.
func (e *Endpoint) ReceiveFromNode(conn net.Conn, node string) {
	if listening := e.Listening(); listening != nil {
		listening.receive(&nodeConn{Conn: conn, node: node})
	} else {
		_ = conn.Close()
	}
}

type nodeConn struct {
	net.Conn
	node string
}

// Close ends every request, and gives up the port and the name.
func (e *Endpoint) Close() {
	e.unpublish()
	if e.removeShared != nil {
		e.removeShared()
		e.removeShared = nil
	}
	if listening := e.listening.Swap(nil); listening != nil {
		listening.close()
	}
}
