//go:build linux

// Package front is the stable listener ahead of a cluster's apiserver.
//
// It ends TLS, checks each credential against revocations, and passes requests on as the apiserver's
// authenticating proxy. While the apiserver is away it holds them, and while the cluster is down it refuses them.
package front

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
)

// The limits of one front.
const (
	maxConnections = 4096
	maxHeld        = 256
	maxHeaderBytes = 64 << 10
	holdTimeout    = time.Minute
)

// Options describe a front.
type Options struct {
	Listener net.Listener
	Identity *kube.Identity
	// Names returns the names that the certificate should carry now, and its lifetime.
	Names func() ([]string, time.Duration)
	// Serials are the kubeconfigs that have not been revoked.
	Serials []string
	// Denied shuts everyone out.
	Denied bool
	// Wake is called for each authenticated request that has to be held. It must not block.
	Wake func()
	// Count is told what became of each request.
	Count func(Outcome)
	Log   *slog.Logger
	// Vault, if set, gets the owner's requests for the cluster's own vault.
	Vault http.Handler
}

// Outcome is what became of a request.
type Outcome string

// The outcomes.
const (
	Passed       Outcome = "passed"
	Unauthorized Outcome = "unauthorized"
	Refused      Outcome = "refused"
)

// Backend is the way to an apiserver.
type Backend struct {
	Address string
	// Trusted may speak for a user, and Plain may not.
	Trusted, Plain http.RoundTripper
}

// Front is one cluster's listener. It starts out holding requests. It is safe for concurrent use.
type Front struct {
	options Options
	server  *http.Server
	buffers bufferPool
	// handed has the connections that come by a link or by the shared port.
	handed *ingress.Queue

	mu       sync.Mutex
	backend  *Backend // nil unless requests are passed on
	refusing bool
	reason   string        // why they are not
	queued   bool          // the host is too full to start the cluster
	changed  chan struct{} // closed and replaced when any of those changes
	serials  map[string]bool
	denied   bool
	requests map[*request]struct{}
	held     int
	lastEnd  time.Time
}

// Serve answers on the listener until Close.
func Serve(options Options) *Front {
	f := &Front{
		options: options, reason: "the cluster is starting", changed: make(chan struct{}),
		serials: map[string]bool{}, denied: options.Denied, requests: map[*request]struct{}{}, handed: ingress.NewQueue(),
	}
	f.AdmitOnly(options.Serials)
	certificate := &pki.Serving{CA: options.Identity.ServerCA, Name: "front", Wanted: options.Names}
	f.server = &http.Server{
		Handler:     f,
		ConnContext: withPeer,
		// A certificate is checked with each request, where a refusal can give its reason.
		TLSConfig:                    &tls.Config{GetCertificate: certificate.GetCertificate, ClientAuth: tls.RequestClientCert, MinVersion: tls.VersionTLS12},
		ReadHeaderTimeout:            15 * time.Second,
		IdleTimeout:                  90 * time.Second,
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		// The watch of a client that vanished would keep the cluster awake.
		HTTP2:    &http.HTTP2Config{SendPingTimeout: time.Minute, MaxConcurrentStreams: 1000},
		ErrorLog: slog.NewLogLogger(options.Log.Handler(), slog.LevelDebug),
	}
	// The link limits each node's connections, so strangers on the port crowd no node out.
	for _, listener := range []net.Listener{netutil.LimitListener(options.Listener, maxConnections), f.handed} {
		go func() {
			if err := f.server.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
				options.Log.Error("the front stopped serving", "err", err)
			}
		}()
	}
	return f
}

// Open passes requests to backend, the held ones too.
func (f *Front) Open(backend Backend) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.backend == nil {
		f.lastEnd = time.Now()
	}
	f.set(&backend, false, "")
}

// Hold makes new requests wait. One that waits too long is told the reason.
func (f *Front) Hold(reason string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.set(nil, false, reason)
}

// Queue is Hold for a host that is full. A request that waits too long is told to come again.
func (f *Front) Queue(reason string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.set(nil, false, reason)
	f.queued = true
}

// HoldIfIdle is Hold on the condition that no request has been open since a moment, and reports whether that was so.
func (f *Front) HoldIfIdle(since time.Time, reason string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	idle := len(f.requests) == 0 && !f.lastEnd.After(since)
	if idle {
		f.set(nil, false, reason)
	}
	return idle
}

// Refuse answers new and held requests with the reason.
func (f *Front) Refuse(reason string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.set(nil, true, reason)
}

func (f *Front) set(backend *Backend, refusing bool, reason string) {
	f.backend, f.refusing, f.reason, f.queued = backend, refusing, reason, false
	close(f.changed)
	f.changed = make(chan struct{})
}

// Drain ends the requests in flight: watches and streams now, and the others after grace unless they finish.
func (f *Front) Drain(grace time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for r := range f.requests {
		switch {
		case !r.passed || r.draining != nil:
		case r.lasting:
			r.cut(errDrained)
		default:
			r.draining = time.AfterFunc(grace, func() { f.cut(errDrained, func(other *request) bool { return other == r }) })
		}
	}
}

// Awaits reports whether the apiserver at an address owes a request an answer that will end by itself.
func (f *Front) Awaits(address string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	for r := range f.requests {
		if r.passed && r.address == address && !r.lasting {
			return true
		}
	}
	return false
}

// Admit lets a new kubeconfig in.
func (f *Front) Admit(serial string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.serials[serial] = true
}

// AdmitOnly lets these kubeconfigs in, and ends the open requests of all others.
func (f *Front) AdmitOnly(serials []string) {
	f.mu.Lock()
	clear(f.serials)
	for _, serial := range serials {
		f.serials[serial] = true
	}
	f.mu.Unlock()
	f.cut(errRevoked, func(r *request) bool { return r.caller.serial != "" && !f.serials[r.caller.serial] })
}

// Revoke shuts a kubeconfig out and ends its open requests.
func (f *Front) Revoke(serial string) {
	f.mu.Lock()
	delete(f.serials, serial)
	f.mu.Unlock()
	f.cut(errRevoked, func(r *request) bool { return r.caller.serial == serial })
}

// Deny shuts everyone out, tokens included, and ends all open requests.
func (f *Front) Deny() {
	f.mu.Lock()
	f.denied = true
	f.mu.Unlock()
	f.cut(errDenied, func(*request) bool { return true })
}

func (f *Front) cut(cause error, match func(*request) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for r := range f.requests {
		if match(r) {
			r.cut(cause)
		}
	}
}

// Traffic is what a front is doing.
type Traffic struct {
	// Open is true while requests are passed on.
	Open bool
	// InFlight counts the requests that were passed on and have not ended.
	InFlight int
	// LastActive is when the last authenticated request ended, or now if one is open.
	LastActive time.Time
}

// Traffic returns the front's present state.
func (f *Front) Traffic() Traffic {
	f.mu.Lock()
	defer f.mu.Unlock()
	traffic := Traffic{Open: f.backend != nil, InFlight: len(f.requests) - f.held, LastActive: f.lastEnd}
	if len(f.requests) > 0 {
		traffic.LastActive = time.Now()
	}
	return traffic
}

// Close ends every request and gives up the port.
func (f *Front) Close() {
	f.Refuse("the front is closing")
	// The server does not know of upgraded connections any more.
	f.cut(errDrained, func(*request) bool { return true })
	f.server.Close()
	f.options.Listener.Close()
	f.handed.Close()
}
