// Package mdns answers for one host name on one link, as RFC 6762 describes.
//
// Its sockets are bound to that link, so a tenant's link never hears from it. While another machine has the name it is
// silent, and takes no other name, since nobody would know that one.
package mdns

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/sleep"
)

const (
	probes        = 3
	probeInterval = 250 * time.Millisecond
	// retryInterval is the pause before a name that was taken is asked for again.
	retryInterval = 10 * time.Second
)

// A Responder is safe for concurrent use.
type Responder struct {
	changed func()
	// doubt has the name probed for again.
	doubt   chan struct{}
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	sockets [2]*socket // for IPv4 and IPv6
	host    host
	claimed bool
	// heard is the worst since the probes began.
	heard rivalry
	rival netip.Addr
}

// New returns a Responder that is silent until Set. It calls changed when Rival has another answer.
func New(changed func()) *Responder {
	ctx, cancel := context.WithCancel(context.Background())
	r := &Responder{changed: changed, doubt: make(chan struct{}, 1), cancel: cancel}
	r.running.Go(func() { r.claim(ctx) })
	return r
}

// Set gives the name, without .local, the link's addresses, and those of all links. It announces what has changed.
func (r *Responder) Set(link net.Interface, name string, addresses []netip.Prefix, machine []netip.Addr) (errs error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	opened := false
	for i, s := range r.sockets {
		useIPv6 := i == 1
		switch wanted := slices.ContainsFunc(addresses, func(prefix netip.Prefix) bool { return prefix.Addr().Is6() == useIPv6 }); {
		case s != nil && !wanted:
			s.conn.Close()
			r.sockets[i] = nil
		case s == nil && wanted:
			s, err := listen(&link, useIPv6)
			if errs = errors.Join(errs, err); err == nil {
				r.sockets[i], opened = s, true
				r.running.Go(func() { r.serve(s) })
			}
		}
	}
	// A link-local address is of no use without its zone, so it is given out only when there is no other.
	if wider := slices.DeleteFunc(slices.Clone(addresses), func(prefix netip.Prefix) bool { return prefix.Addr().IsLinkLocalUnicast() }); len(wider) > 0 {
		addresses = wider
	}
	before := r.host
	r.host = host{name: name + ".local.", addresses: addresses, machine: machine}
	switch {
	case r.host.name != before.name || len(addresses) == 0 && len(before.addresses) > 0:
		r.claimed, r.rival = false, netip.Addr{}
		channel.Notify(r.doubt)
	case opened:
		r.claimed = false
		channel.Notify(r.doubt)
	case r.claimed && !slices.Equal(addresses, before.addresses):
		r.broadcast(r.host.announcement())
	}
	return errs
}

// Rival returns the address of the machine that has the name, if one does.
func (r *Responder) Rival() netip.Addr {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.rival
}

// Close stops the Responder.
func (r *Responder) Close() {
	r.cancel()
	_ = r.Set(net.Interface{}, "", nil, nil) // it opens nothing
	r.running.Wait()
}

// claim takes the name whenever that is in doubt and nobody else has it.
func (r *Responder) claim(ctx context.Context) {
	for again := (<-chan time.Time)(nil); ; {
		select {
		case <-ctx.Done():
			return
		case <-r.doubt:
		case <-again:
		}
		switch r.probe(ctx) {
		case rivalAnswer:
			again = time.After(retryInterval)
		case strongerProbe:
			// By then the other has the name, and says so.
			again = time.After(time.Second)
		default:
			again = nil
		}
		r.changed()
	}
}

func (r *Responder) probe(ctx context.Context) rivalry {
	// Machines that are turned on together must not probe in step.
	sleep.For(ctx, rand.N(probeInterval))
	for sent := 0; ; sent++ {
		r.mu.Lock()
		if sent == 0 {
			r.heard = noRival
		}
		heard := r.heard
		done := heard > weakerProbe || sent == probes || len(r.doubt) > 0
		if !done {
			r.broadcast(r.host.probe())
		} else if heard <= weakerProbe && len(r.doubt) == 0 {
			r.claimed, r.rival = true, netip.Addr{}
			r.broadcast(r.host.announcement())
		}
		r.mu.Unlock()
		if done || !sleep.For(ctx, probeInterval) {
			return heard
		}
	}
}

// broadcast is called with mu held.
func (r *Responder) broadcast(packet []byte) {
	for _, s := range r.sockets {
		if s != nil && packet != nil {
			s.send(packet, s.group)
		}
	}
}

func (r *Responder) serve(s *socket) {
	// A probe must be answered within its three tries, whatever else was asked just before.
	multicasts, defences, unicasts := rate.NewLimiter(rate.Every(time.Second), 1), rate.NewLimiter(rate.Every(probeInterval), probes), rate.NewLimiter(100, 100)
	for packet := make([]byte, 9000); ; {
		n, from, err := s.conn.ReadFromUDPAddrPort(packet)
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			continue
		}
		switch answer, unicast, heard := r.hear(packet[:n], from); {
		case answer == nil:
		case unicast && unicasts.Allow():
			s.send(answer, from)
		case !unicast && (heard != noRival && defences.Allow() || multicasts.Allow()):
			s.send(answer, s.group)
		}
	}
}

// hear returns an answer only while the name is this machine's.
func (r *Responder) hear(packet []byte, from netip.AddrPort) (answer []byte, unicast bool, heard rivalry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	heard = r.host.rivalry(packet, from)
	r.heard = max(r.heard, heard)
	switch {
	case heard == rivalAnswer && r.claimed:
		// Two networks were joined. Both machines probe again, and the stronger keeps the name.
		r.claimed = false
		channel.Notify(r.doubt)
	case heard == rivalAnswer && (!r.rival.IsValid() || from.Addr().Is4()):
		r.rival = from.Addr().WithZone("")
	case r.claimed:
		answer, unicast = r.host.answer(packet, from)
	}
	return answer, unicast, heard
}
