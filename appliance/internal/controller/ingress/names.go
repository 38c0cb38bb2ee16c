//go:build linux

package ingress

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	sharedport "github.com/berth/berth/components/ingress"
	"github.com/berth/berth/internal/sleep"
)

const (
	// wakeTime is how long a visitor is held at most, and how long after a wake its pods count as on their way. Nodes may have to be rented.
	wakeTime      = 5 * time.Minute
	handshakeTime = 25 * time.Second
	holdInterval  = 100 * time.Millisecond
	// maxHeld is how many visitors wait for one cluster.
	maxHeld = 256
)

// names are one cluster's on the shared port. They outlast its sleep. Only one goroutine at a time may call set and keep.
type names struct {
	cluster *registry.Entry
	domain  *sharedport.Domain
	tenant  sharedport.Tenant
	proxy   *proxy
	// wake returns why a visitor cannot wake the cluster now.
	wake func() error

	byHost map[string]*name
	held   chan struct{}
	// sleeps is true if visitors wake the cluster, and asleep from its stop until its first plan.
	sleeps, asleep atomic.Bool
	wokeAt         atomic.Pointer[time.Time]
}

type name struct {
	site *sharedport.Site
	// routes is nil for a name that is known only from its record.
	routes         atomic.Pointer[routes.Site]
	ownCertificate bool
	// end ends its requests, since a WebSocket would outlast it.
	end context.CancelFunc
}

// keep gives up all names but those that are wanted.
func (n *names) keep(wanted func(host string) bool) {
	for host, name := range n.byHost {
		if !wanted(host) {
			name.site.Close()
			name.end()
			delete(n.byHost, host)
		}
	}
}

// set serves a host, and returns what is wrong with its certificate. site is nil while the cluster's Ingresses cannot be read.
func (n *names) set(host string, site *routes.Site, ownCertificate bool) (err error) {
	if known := n.byHost[host]; known != nil && known.ownCertificate == ownCertificate {
		known.routes.Store(site)
		return known.site.Err()
	}
	n.keep(func(other string) bool { return other != host })
	ctx, end := context.WithCancel(context.Background())
	added := &name{end: end, ownCertificate: ownCertificate}
	added.routes.Store(site)
	var own sharedport.Certificate
	if ownCertificate {
		own = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return n.certificate(ctx, added) }
	}
	added.site, err = n.domain.AddHost(host, n.tenant, own, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(ctx, cancel)()
		n.serve(w, r.WithContext(request), added)
	}))
	if err != nil {
		end()
		return err
	}
	n.byHost[host] = added
	return added.site.Err()
}

// certificate wakes a cluster that has slept since the daemon's start, since its Secrets are nowhere else.
func (n *names) certificate(ctx context.Context, name *name) (*tls.Certificate, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTime)
	defer cancel()
	for name.routes.Load() == nil {
		if err := n.wake(); err != nil {
			return nil, err
		} else if !sleep.For(ctx, holdInterval) {
			return nil, errors.New("the cluster has not woken")
		}
	}
	return name.routes.Load().Certificate, nil
}

// waking reports whether a path without pods is likely to get some.
func (n *names) waking() bool {
	woke := n.wokeAt.Load()
	return n.sleeps.Load() && (n.asleep.Load() || woke != nil && time.Since(*woke) < wakeTime || n.cluster.Visits.ParkedWithin(wakeTime))
}

// serve holds a visitor while the cluster wakes. One that its last routes refuse does not wake it.
func (n *names) serve(w http.ResponseWriter, r *http.Request, name *name) {
	if site := name.routes.Load(); site != nil && n.proxy.admit(w, r, site) == nil {
		return
	}
	defer n.cluster.Visits.Begin()()
	attempt := func(patient bool) bool {
		site := name.routes.Load()
		return site != nil && !n.asleep.Load() && n.proxy.try(w, r, site, patient)
	}
	if attempt(n.waking()) {
		return
	}
	select {
	case n.held <- struct{}{}:
	default:
		later(w, "This app is waking up, and too many are waiting for it. Try again.", fmt.Sprintf("at most %d visitors wait for a cluster.", maxHeld))
		return
	}
	defer func() { <-n.held }()
	// The server's own limit on reading a request would end it meanwhile.
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
	for began := time.Now(); time.Since(began) < wakeTime; {
		if err := n.wake(); err != nil {
			later(w, "This app is asleep, and cannot be woken now. Try again later.", "its host lacks the memory for it.")
			return
		}
		if !sleep.For(r.Context(), holdInterval) || attempt(n.waking()) {
			return
		}
	}
	later(w, "This app is still waking up. Try again.", "`berth cluster get` and `kubectl get pods` say what it waits for.")
}

func later(w http.ResponseWriter, what, forOwner string) {
	w.Header().Set("Retry-After", "5")
	page(w, http.StatusServiceUnavailable, what, forOwner)
}
