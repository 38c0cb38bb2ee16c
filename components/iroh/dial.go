//go:build linux

package iroh

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// flushTime is how long a closed connection's dumbpipe has to send what was written last.
const flushTime = time.Second

// ErrNotPublic reports a ticket whose relay is not dialled.
var ErrNotPublic = errors.New("it is not a public address")

// Conn is a stream to an endpoint. dumbpipe does not say when it has connected, so a failure to connect is an error of Read.
type Conn struct {
	net.Conn
	socket   *net.UnixConn
	reader   *bufio.Reader
	dumbpipe *dumbpipe
	release  func()
}

// Read reports why dumbpipe has failed, in place of the end of the stream.
func (c *Conn) Read(into []byte) (int, error) {
	n, err := c.reader.Read(into)
	return n, c.explain(err)
}

// Write reports why dumbpipe has failed, in place of a broken pipe.
func (c *Conn) Write(from []byte) (int, error) {
	n, err := c.socket.Write(from)
	return n, c.explain(err)
}

func (c *Conn) explain(err error) error {
	if err == nil || errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	c.dumbpipe.stop(flushTime)
	if <-c.dumbpipe.ended; c.dumbpipe.err != nil {
		return c.dumbpipe.err
	}
	return err
}

// CloseWrite ends the stream towards the peer.
func (c *Conn) CloseWrite() error { return c.socket.CloseWrite() }

// Close may be called again.
func (c *Conn) Close() error {
	go c.release()
	return c.socket.Close()
}

// DialSession connects to a service that speaks first, as sshd does, and returns once it has. ctx needs a deadline.
func (h *Host) DialSession(ctx context.Context, ticket Ticket) (*Conn, error) {
	done, err := h.admitSession(ticket.Key)
	if err != nil {
		return nil, err
	}
	conn, err := h.dial(ctx, ticket, done)
	if err != nil {
		return nil, unreachable(ticket, err)
	}
	keep := context.AfterFunc(ctx, func() { conn.Close() })
	if _, err = conn.reader.Peek(1); !keep() {
		err = ctx.Err()
	} else if err != nil {
		err = conn.explain(err)
		conn.Close()
	}
	if err != nil {
		return nil, unreachable(ticket, err)
	}
	return conn, nil
}

func (h *Host) admitSession(peer Key) (done func(), err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	same := slices.DeleteFunc(slices.Clone(h.sessions), func(other Key) bool { return other != peer })
	if len(h.sessions) >= maxSessions || len(same) >= maxPeerSessions {
		return nil, fmt.Errorf("at most %d sessions over iroh can be open, and %d to one guest: end one first", maxSessions, maxPeerSessions)
	}
	h.sessions = append(h.sessions, peer)
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		at := slices.Index(h.sessions, peer)
		h.sessions = slices.Delete(h.sessions, at, at+1)
	}, nil
}

func unreachable(ticket Ticket, cause error) error {
	ticket.Addrs = publicOnly(ticket.Addrs)
	return fmt.Errorf("no answer from the iroh endpoint %x %s: %w", ticket.Key[:5], ticket.route(), cause)
}

// dial calls done once the connection's process has ended, or at once if it fails.
func (h *Host) dial(ctx context.Context, ticket Ticket, done func()) (_ *Conn, err error) {
	defer func() {
		if err != nil {
			done()
		}
	}()
	if ticket, err = h.dialable(ticket); err != nil {
		return nil, err
	}
	socket, stream, err := socketPair()
	if err != nil {
		return nil, fmt.Errorf("make a socket pair: %w", err)
	}
	defer stream.Close()
	// Without a key dumbpipe makes one, and prints it.
	seed := make([]byte, ed25519.SeedSize)
	rand.Read(seed)
	started, err := h.run(ctx, h.options.DialUser, seed, stream, "connect", "--", ticket.String())
	if err != nil {
		socket.Close()
		return nil, err
	}
	return &Conn{Conn: socket, socket: socket, reader: bufio.NewReader(socket), dumbpipe: started, release: sync.OnceFunc(func() {
		started.stop(flushTime)
		done()
	})}, nil
}

// dialable leaves out what the fence would stop, so that it costs no time-out. The fence still decides about a relay's name.
func (h *Host) dialable(ticket Ticket) (Ticket, error) {
	for _, relay := range ticket.Relays {
		parsed, _ := url.Parse(relay) // ParseTicket has checked it
		if address, err := netip.ParseAddr(parsed.Hostname()); err == nil && !netns.IsPublic(address) || parsed.Hostname() == "localhost" {
			return ticket, ErrNotPublic
		}
	}
	ticket.Addrs = publicOnly(ticket.Addrs)
	h.mu.Lock()
	defer h.mu.Unlock()
	// The fence hides the host's own addresses, and a listener of this host is in the same namespace.
	for port, listener := range h.listeners {
		if listener.key == ticket.Key && len(ticket.Relays) == 0 {
			ticket.Addrs = []netip.AddrPort{netip.AddrPortFrom(h.network.Address, port)}
		}
	}
	return ticket, nil
}

func publicOnly(addrs []netip.AddrPort) []netip.AddrPort {
	return slices.DeleteFunc(slices.Clone(addrs), func(addr netip.AddrPort) bool { return !netns.IsPublic(addr.Addr()) })
}

// socketPair returns our end, and the one for a process.
func socketPair() (*net.UnixConn, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "iroh"), os.NewFile(uintptr(pair[1]), "iroh")
	defer ours.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		theirs.Close()
		return nil, nil, err
	}
	return conn.(*net.UnixConn), theirs, nil
}
