//go:build linux

package iroh

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
	"github.com/berth/berth/netns"
)

// startTimeout leaves room for the five seconds that dumbpipe waits for a relay.
const startTimeout = time.Minute

// ErrNoRelay reports that peers would have no way to a listener.
var ErrNoRelay = errors.New("none of iroh's relays (*.relay.n0.iroh.link, port 443) answers, and this machine has no public address: check its uplink and its DNS")

// Listener gets a connection for each stream that a peer opens. dumbpipe does not say who that is, so all have one address.
type Listener struct {
	net.Listener
	// Ticket has the listener's relay. Only if none answers does it have the host's public addresses.
	Ticket Ticket

	host    *Host
	network *netns.Tenant
	seed    []byte
	key     Key
	port    uint16
	// stop ends the process, and running waits for that.
	stop    context.CancelFunc
	running sync.WaitGroup
	closing sync.Once
}

// Listen returns once peers can dial the endpoint that has a key.
func (h *Host) Listen(ctx context.Context, key ed25519.PrivateKey) (_ *Listener, err error) {
	life, stop := context.WithCancel(context.Background())
	l := &Listener{host: h, seed: key.Seed(), key: Key(key.Public().(ed25519.PublicKey)), stop: stop}
	if l.network, err = h.namespace(); err == nil {
		err = h.register(l)
	}
	if err != nil {
		stop()
		return nil, err
	}
	if err := l.open(ctx, life); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// register gives a listener its UDP port. That follows from its key, so that a ticket with addresses outlasts a restart.
func (h *Host) register(l *Listener) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	ports, first := h.options.Ports, int(binary.BigEndian.Uint16(l.key[:]))
	if room := min(ports.Count, maxListeners); len(h.listeners) >= room {
		return fmt.Errorf("this machine has room for %d iroh endpoints: remove one first", room)
	}
	for ; l.port == 0 || h.listeners[l.port] != nil; first++ {
		l.port = uint16(ports.First + first%ports.Count)
	}
	h.listeners[l.port] = l
	return nil
}

func (l *Listener) open(ctx, life context.Context) error {
	err := l.network.Do(func() (err error) {
		l.Listener, err = net.Listen("tcp4", "127.0.0.1:0")
		return err
	})
	if err != nil {
		return fmt.Errorf("open a port for dumbpipe: %w", err)
	}
	started, printed, err := l.start(ctx)
	if err != nil {
		return err
	}
	l.running.Go(func() { l.keep(life, started) })
	if l.Ticket = (Ticket{Key: l.key, Relays: printed.Relays}); len(printed.Relays) > 0 {
		return nil
	}
	for _, address := range l.host.options.Fabric.Host().Public() {
		l.Ticket.Addrs = append(l.Ticket.Addrs, netip.AddrPortFrom(address, l.port))
	}
	if len(l.Ticket.Addrs) == 0 {
		return ErrNoRelay
	}
	return l.network.OpenUDP(l.port, l.port)
}

// start returns a dumbpipe that listens, and the ticket that it has printed.
func (l *Listener) start(ctx context.Context) (*dumbpipe, Ticket, error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, Ticket{}, err
	}
	defer null.Close()
	started, err := l.host.run(ctx, l.host.options.ListenUser, l.seed, null,
		"listen-tcp", "--host", l.Addr().String(), "--ipv4-addr", fmt.Sprint("0.0.0.0:", l.port))
	if err != nil {
		return nil, Ticket{}, err
	}
	select {
	case text := <-started.tickets:
		var printed Ticket
		if printed, err = ParseTicket(text); err == nil {
			return started, printed, nil
		}
	case <-started.ended:
		err = cmp.Or(started.err, errors.New("dumbpipe has ended"))
	case <-time.After(startTimeout):
		err = fmt.Errorf("dumbpipe printed no ticket within %s", startTimeout)
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	started.stop(0)
	return nil, Ticket{}, fmt.Errorf("listen on iroh: %w", err)
}

// keep starts dumbpipe again when it ends. The ticket stays good even if the relay is then another, since n0's DNS has that.
func (l *Listener) keep(life context.Context, running *dumbpipe) {
	delays := retry.Policy{First: time.Second, Max: time.Minute}
	for {
		select {
		case <-life.Done():
			running.stop(0)
			return
		case <-running.ended:
		}
		err := cmp.Or(running.err, errors.New("dumbpipe has ended"))
		for failures := 1; err != nil; failures++ {
			if !sleep.For(life, delays.Delay(failures)) {
				return
			}
			l.host.options.Log.Warn("an iroh endpoint has stopped listening, and is started again", "err", err)
			running, _, err = l.start(life)
		}
	}
}

// Close ends the endpoint. It may be called again.
func (l *Listener) Close() (err error) {
	l.closing.Do(func() {
		l.stop()
		l.running.Wait()
		if l.Listener != nil {
			l.Listener.Close()
		}
		err = l.network.CloseUDP(l.port)
		l.host.mu.Lock()
		defer l.host.mu.Unlock()
		delete(l.host.listeners, l.port)
	})
	return err
}
