// Package ingress gives an HTTP handler an https origin: on a port of this machine, where any number of sites
// share a listener by name, or through the dispatcher of a public Berth, for a machine behind NAT.
//
// A port reads each connection's TLS server name before it answers, so it can also pass a connection on unopened.
package ingress

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Certificate finds a site's certificate for a handshake.
type Certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// Site is an origin that is held for one app. It answers 503 until Serve is called.
type Site struct {
	// Origin is https://host or https://host:port.
	Origin string

	certificate Certificate
	// source is nil unless this package looks after the certificate.
	source source
	// take gets the site's connections in place of the front's server, and with below those of every name below too.
	take  func(net.Conn)
	below bool
	// limit is nil for a site whose connections count against the front's own.
	limit   *Limit
	handler atomic.Pointer[http.Handler]
	// broken is set while a site's tunnel cannot be opened again.
	broken  atomic.Pointer[error]
	release func()
}

// A source is where one name's certificate comes from.
type source interface {
	certificate(*tls.ClientHelloInfo) (*tls.Certificate, error)
	// keep looks after the certificate until ctx ends.
	keep(ctx context.Context)
	// tried is closed once there is a certificate or a problem.
	tried() <-chan struct{}
	// problem says why there is no certificate.
	problem() error
	// alert tells the operator what is wrong, also while the certificate is still good, or is empty.
	alert() string
}

func origin(host, port string) string {
	return "https://" + strings.TrimSuffix(net.JoinHostPort(host, port), ":443")
}

// Serve passes the site's requests to handler from now on.
func (s *Site) Serve(handler http.Handler) { s.handler.Store(&handler) }

// Close gives the origin up. It may be called again.
func (s *Site) Close() { s.release() }

// Broken says why requests cannot come down the site's tunnel. It is nil for a site without one.
func (s *Site) Broken() error {
	if err := s.broken.Load(); err != nil {
		return *err
	}
	return nil
}

// Err says why the site has no certificate. It is nil while the first is on its way.
func (s *Site) Err() error {
	if s.source == nil {
		return nil
	}
	return s.source.problem()
}

// onClose adds a last step to Close.
func (s *Site) onClose(step func()) {
	before := s.release
	s.release = sync.OnceFunc(func() {
		before()
		step()
	})
}

// await closes a site that gets no certificate. That shows the failure to the operator, and not to the first peer.
func (s *Site) await(ctx context.Context) (_ *Site, err error) {
	select {
	case <-s.source.tried():
		err = s.Err()
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("get a certificate for %s: %w", s.Origin, err)
	}
	return s, nil
}

func (s *Site) serveHTTP(w http.ResponseWriter, r *http.Request) {
	if handler := s.handler.Load(); handler != nil {
		(*handler).ServeHTTP(w, r)
		return
	}
	refuse(w, http.StatusServiceUnavailable, "Unavailable", "this app is starting")
}

// serveForwarded serves a request that a dispatcher has passed on. Limits per caller need the caller's address.
func (s *Site) serveForwarded(w http.ResponseWriter, r *http.Request) {
	r.RemoteAddr = net.JoinHostPort(r.Header.Get("X-Forwarded-For"), "0")
	s.serveHTTP(w, r)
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
