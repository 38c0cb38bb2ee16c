package ingress

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"sync"
	"time"

	"github.com/berth/berth/components/link"
)

const (
	// dispatchService is where a peer asks for an origin. It keeps that origin while it keeps the stream open.
	dispatchService = "dispatch"
	// siteService, with the app's name after it, is where the dispatcher takes that app's requests.
	siteService = "site-"
	// maxSitesPerPeer also bounds the certificates that one peer can have ordered at a time.
	maxSitesPerPeer = 16
	maxMessage      = 4 << 10
	// leaseTimeout leaves time for an ACME order.
	leaseTimeout = 2 * time.Minute
)

type leaseRequest struct {
	App string `json:"app"`
}

type leaseAnswer struct {
	Origin string `json:"origin,omitempty"`
	Error  string `json:"error,omitempty"`
}

// Dispatcher gives the apps of known peers origins below its own name, and passes their requests down a link.
// It ends their TLS, so it can read them. A peer's Domain it carries unopened.
type Dispatcher struct {
	Fronts *Fronts
	Link   link.Link
	// Public returns the origin that apps get their names below. Its URL is empty if none are given out.
	Public func() Public
	Serves func(link.Key) bool

	mu     sync.Mutex
	leases map[link.Key]map[string]*lease
}

type lease struct {
	end   context.CancelFunc
	ended chan struct{}
}

// Start serves until stop is called.
func (d *Dispatcher) Start() (stop func(), err error) {
	apps, err := d.Link.Listen(dispatchService)
	if err != nil {
		return nil, err
	}
	ports, err := d.Link.Listen(carryService)
	if err != nil {
		return nil, errors.Join(err, apps.Close())
	}
	d.leases = map[link.Key]map[string]*lease{}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	serve := func(streams net.Listener, hold func(context.Context, *link.Conn, Public) error) {
		for conn, err := streams.Accept(); err == nil; conn, err = streams.Accept() {
			running.Go(func() {
				defer conn.Close()
				public, err := d.admit(conn.(*link.Conn).Peer())
				if err == nil {
					err = hold(ctx, conn.(*link.Conn), public)
				}
				if err != nil {
					_ = json.NewEncoder(conn).Encode(leaseAnswer{Error: err.Error()})
				}
			})
		}
	}
	running.Go(func() { serve(apps, d.hold) })
	running.Go(func() { serve(ports, d.carry) })
	return func() {
		cancel()
		_, _ = apps.Close(), ports.Close()
		running.Wait()
	}, nil
}

// admit returns the origin that a peer gets its names below.
func (d *Dispatcher) admit(peer link.Key) (Public, error) {
	public := d.Public()
	if !d.Serves(peer) {
		return public, fmt.Errorf("it does not know this machine: add %s to links.peers there", peer)
	}
	if public.URL == "" {
		return public, errors.New("it does not assign host names to other machines: set links.dispatcher there")
	}
	return public, nil
}

// labelOf has 80 bits of a key, which keep one peer from taking another's names.
func labelOf(peer link.Key) string { return peer.String()[:16] }

// hold serves one app for as long as its stream is open.
func (d *Dispatcher) hold(ctx context.Context, conn *link.Conn, public Public) error {
	peer := conn.Peer()
	ctx, end := context.WithCancel(ctx)
	defer end()
	context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Now()) })
	tardy := time.AfterFunc(leaseTimeout, end)
	var request leaseRequest
	if err := json.NewDecoder(io.LimitReader(conn, maxMessage)).Decode(&request); err != nil {
		return fmt.Errorf("read the request: %w", err)
	}
	if ok, _ := regexp.MatchString(`^[a-z0-9][a-z0-9-]{0,45}$`, request.App); !ok {
		return fmt.Errorf("%.64q cannot be part of a host name: use at most 46 lowercase letters, digits and dashes", request.App)
	}
	release, err := d.take(peer, request.App, end)
	if err != nil {
		return err
	}
	defer release()
	site, err := d.Fronts.openBelow(ctx, public, request.App+"-"+labelOf(peer)+".")
	if err != nil {
		return err
	}
	defer site.Close()
	tardy.Stop()
	down := newTransport(func(ctx context.Context) (net.Conn, error) {
		return d.Link.Dial(ctx, link.Ticket{Peer: link.Peer{Key: peer}}, siteService+request.App)
	})
	defer down.CloseIdleConnections()
	site.Serve(d.proxy(peer, down, end))
	if err := json.NewEncoder(conn).Encode(leaseAnswer{Origin: site.Origin}); err != nil {
		return err
	}
	_, _ = conn.Read(make([]byte, 2))
	return nil
}

// take ends an earlier lease of the same name, which a peer that crashed has left behind.
func (d *Dispatcher) take(peer link.Key, app string, end context.CancelFunc) (release func(), err error) {
	d.mu.Lock()
	earlier, mine := d.leases[peer][app], &lease{end: end, ended: make(chan struct{})}
	if earlier == nil && len(d.leases[peer]) >= maxSitesPerPeer {
		d.mu.Unlock()
		return nil, fmt.Errorf("it assigns one machine at most %d host names", maxSitesPerPeer)
	}
	if d.leases[peer] == nil {
		d.leases[peer] = map[string]*lease{}
	}
	d.leases[peer][app] = mine
	d.mu.Unlock()
	if earlier != nil {
		earlier.end()
		<-earlier.ended
	}
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.leases[peer][app] == mine {
			delete(d.leases[peer], app)
		}
		close(mine.ended)
	}, nil
}

func (d *Dispatcher) proxy(peer link.Key, down http.RoundTripper, end func()) http.Handler {
	proxy := newProxy(down)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !d.Serves(peer) {
			end()
			refuseAway(w)
			return
		}
		proxy.ServeHTTP(w, r)
	})
}
