// Package ingress gives an HTTP handler an https origin: on a port of this machine, where any number of sites
// share a listener by name, or through the dispatcher of a public Berth, for a machine behind NAT.
package ingress

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/acme"
	"golang.org/x/net/netutil"
)

// maxConnections is how many connections one listener holds. Further ones wait.
const maxConnections = 2048

// Certificate finds a site's certificate for a handshake.
type Certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// Site is an origin that is held for one app. It answers 503 until Serve is called.
type Site struct {
	// Origin is https://host or https://host:port.
	Origin string

	certificate Certificate
	handler     atomic.Pointer[http.Handler]
	release     func()
}

// Serve passes the site's requests to handler from now on.
func (s *Site) Serve(handler http.Handler) { s.handler.Store(&handler) }

// Close gives the origin up. It may be called again.
func (s *Site) Close() { s.release() }

func (s *Site) serveHTTP(w http.ResponseWriter, r *http.Request) {
	if handler := s.handler.Load(); handler != nil {
		(*handler).ServeHTTP(w, r)
		return
	}
	refuse(w, http.StatusServiceUnavailable, "Unavailable", "this app is starting")
}

// refuse answers in XRPC's form, since the market's peers are the callers.
func refuse(w http.ResponseWriter, status int, name, message string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, `{"error":%q,"message":%q}`, name, message)
}

func newServer(handler http.HandlerFunc, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler: handler, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		ReadHeaderTimeout: 30 * time.Second, ReadTimeout: time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
	}
}

// Front ends TLS on one listener, and passes each request to the site that it names.
type Front struct {
	server  *http.Server
	serving sync.WaitGroup

	mu    sync.Mutex
	sites map[string]*Site
}

// NewFront serves a listener until Close.
func NewFront(listener net.Listener, log *slog.Logger) *Front {
	f := &Front{sites: map[string]*Site{}}
	f.server = newServer(f.route, log)
	f.server.TLSConfig = &tls.Config{GetCertificate: f.certificate, NextProtos: []string{"h2", "http/1.1", acme.ALPNProto}}
	f.serving.Go(func() { _ = f.server.ServeTLS(netutil.LimitListener(listener, maxConnections), "", "") })
	return f
}

// Close ends the listener and its connections.
func (f *Front) Close() {
	_ = f.server.Close()
	f.serving.Wait()
}

// Add holds a host name for a site. "*.name" stands for every name one label below that has no site of its own.
// port is the one that peers dial.
func (f *Front) Add(host, port string, certificate Certificate) (*Site, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sites[host] != nil {
		return nil, fmt.Errorf("another app has the name %s: give each its own", host)
	}
	site := &Site{Origin: "https://" + strings.TrimSuffix(net.JoinHostPort(host, port), ":443"), certificate: certificate}
	site.release = sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.sites, host)
	})
	f.sites[host] = site
	return site, nil
}

func (f *Front) find(host string) *Site {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	host = strings.ToLower(strings.Trim(host, ".[]"))
	f.mu.Lock()
	defer f.mu.Unlock()
	if site := f.sites[host]; site != nil {
		return site
	}
	_, parent, _ := strings.Cut(host, ".")
	return f.sites["*."+parent]
}

func (f *Front) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if site := f.find(hello.ServerName); site != nil {
		return site.certificate(hello)
	}
	return nil, fmt.Errorf("no site has the name %.80q", hello.ServerName)
}

func (f *Front) route(w http.ResponseWriter, r *http.Request) {
	if site := f.find(r.Host); site != nil {
		site.serveHTTP(w, r)
		return
	}
	refuse(w, http.StatusNotFound, "NotFound", "no app has this name now")
}
