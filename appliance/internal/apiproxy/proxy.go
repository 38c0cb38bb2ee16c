//go:build linux

// Package apiproxy is the stable address in front of a cluster's apiserver.
//
// It terminates TLS, checks each credential against revocations, and forwards requests as the apiserver's authenticating
// proxy. While the apiserver is starting it queues them, and while the cluster is stopped it refuses them.
package apiproxy

import (
	"log"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/berth/berth/appliance/internal/oidc"
	"github.com/berth/berth/components/kube"
)

// The limits of one proxy.
const (
	maxQueued    = 256
	queueTimeout = time.Minute
)

// Outcome is what became of a request.
type Outcome string

// The outcomes.
const (
	Forwarded    Outcome = "passed"
	Unauthorized Outcome = "unauthorized"
	Refused      Outcome = "refused"
)

// Backend is the way to an apiserver.
type Backend struct {
	Address string
	// Trusted may speak for a user, and Plain may not.
	Trusted, Plain http.RoundTripper
}

// Proxy handles one cluster's requests. It starts out paused. It is safe for concurrent use.
type Proxy struct {
	options  Options
	identity *kube.Identity
	count    func(Outcome)
	errorLog *log.Logger
	buffers  bufferPool
	// lookups limits what revoked certificates can make the daemon ask its database.
	lookups  *rate.Limiter
	provider atomic.Pointer[oidc.Provider]
	// documents are those that anyone may read, by their paths.
	documents atomic.Pointer[map[string][]byte]
	// reloading keeps a revocation from falling between the reading of the valid serials and their use.
	reloading sync.Mutex

	mu sync.Mutex
	route
	serials  map[string]bool
	denied   bool
	requests map[*request]struct{}
	// Of the requests, queued are not forwarded yet, and linked came over a node's link. Those keep no cluster awake: its nodes do.
	queued, linked int
	lastEnd        time.Time
}

// A route says what becomes of new requests.
type route struct {
	backend  *Backend // nil unless they are forwarded
	refusing bool
	reason   string        // why they are not forwarded
	hostFull bool          // the host has no memory to start the cluster
	changed  chan struct{} // closed when the route is replaced
}

// Open forwards requests to backend, the queued ones too.
func (p *Proxy) Open(backend Backend) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.backend == nil {
		p.lastEnd = time.Now()
	}
	p.set(route{backend: &backend})
}

// Pause queues new requests. One that waits too long is told the reason.
func (p *Proxy) Pause(reason string) { p.setLocking(route{reason: reason}) }

// PauseForMemory is Pause on a host that is full. A request that waits too long is told to retry.
func (p *Proxy) PauseForMemory(reason string) { p.setLocking(route{reason: reason, hostFull: true}) }

// PauseIfIdle pauses only if no request has been open since a moment, and reports whether it did.
func (p *Proxy) PauseIfIdle(since time.Time, reason string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	idle := len(p.requests) == p.linked && !p.lastEnd.After(since)
	if idle {
		p.set(route{reason: reason})
	}
	return idle
}

// Refuse answers new and queued requests with the reason.
func (p *Proxy) Refuse(reason string) { p.setLocking(route{refusing: true, reason: reason}) }

func (p *Proxy) setLocking(next route) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.set(next)
}

func (p *Proxy) set(next route) {
	close(p.changed)
	next.changed = make(chan struct{})
	p.route = next
}

// Drain ends the requests in flight: watches and streams now, and the others after grace unless they finish.
func (p *Proxy) Drain(grace time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for r := range p.requests {
		switch {
		case !r.forwarded || r.draining != nil:
		case r.longRunning:
			r.abort(errDrained)
		default:
			r.draining = time.AfterFunc(grace, func() { p.abort(errDrained, func(other *request) bool { return other == r }) })
		}
	}
}

// Busy reports whether the apiserver at an address is working on a request that will finish by itself.
func (p *Proxy) Busy(address string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for r := range p.requests {
		if r.forwarded && r.address == address && !r.longRunning {
			return true
		}
	}
	return false
}

// Reload admits only the kubeconfigs whose serials load returns, and ends the open requests of all others.
func (p *Proxy) Reload(load func() ([]string, error)) error {
	p.reloading.Lock()
	defer p.reloading.Unlock()
	serials, err := load()
	if err != nil {
		return err
	}
	p.mu.Lock()
	clear(p.serials)
	for _, serial := range serials {
		p.serials[serial] = true
	}
	p.mu.Unlock()
	p.abort(errRevoked, func(r *request) bool { return r.caller.serial != "" && !p.serials[r.caller.serial] })
	return nil
}

// Revoke stops admitting kubeconfigs, and ends their open requests.
func (p *Proxy) Revoke(serials ...string) {
	p.reloading.Lock()
	defer p.reloading.Unlock()
	p.mu.Lock()
	for _, serial := range serials {
		delete(p.serials, serial)
	}
	p.mu.Unlock()
	p.abort(errRevoked, func(r *request) bool { return slices.Contains(serials, r.caller.serial) })
}

// Deny refuses every client, tokens included, and ends all open requests.
func (p *Proxy) Deny() {
	p.mu.Lock()
	p.denied = true
	p.mu.Unlock()
	p.abort(errDenied, func(*request) bool { return true })
}

func (p *Proxy) abort(cause error, match func(*request) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for r := range p.requests {
		if match(r) {
			r.abort(cause)
		}
	}
}

// Traffic is what a proxy is doing.
type Traffic struct {
	// Open is true while requests are forwarded.
	Open bool
	// InFlight counts the requests that were forwarded and have not ended.
	InFlight int
	// LastActive is when the last authenticated request from outside the cluster ended, or now if one is open.
	LastActive time.Time
}

// Traffic returns the proxy's present state.
func (p *Proxy) Traffic() Traffic {
	p.mu.Lock()
	defer p.mu.Unlock()
	traffic := Traffic{Open: p.backend != nil, InFlight: len(p.requests) - p.queued, LastActive: p.lastEnd}
	if len(p.requests) > p.linked {
		traffic.LastActive = time.Now()
	}
	return traffic
}
