// Package mdns answers for one host name on one link, as RFC 6762 describes.
//
// Its sockets are bound to that link, so a tenant's link never hears from it. It does not probe for a name that
// another machine has.
package mdns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

const port = 5353

// A Responder answers over IPv4 or over IPv6.
type Responder struct {
	conn  *net.UDPConn
	group netip.AddrPort
	done  chan struct{}

	mu   sync.Mutex
	host host
}

// Listen returns a Responder that is silent until Set.
func Listen(link *net.Interface, useIPv6 bool) (*Responder, error) {
	network, group := "udp4", netip.AddrFrom4([4]byte{224, 0, 0, 251})
	if useIPv6 {
		network, group = "udp6", netip.MustParseAddr("ff02::fb")
	}
	listener := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) {
			err = errors.Join(unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.BindToDevice(int(fd), link.Name))
		}), err)
	}}
	packets, err := listener.ListenPacket(context.Background(), network, fmt.Sprintf(":%d", port))
	if err != nil {
		return nil, fmt.Errorf("listen for mDNS: %w", err)
	}
	r := &Responder{conn: packets.(*net.UDPConn), group: netip.AddrPortFrom(group, port), done: make(chan struct{})}
	if target := net.UDPAddrFromAddrPort(r.group); useIPv6 {
		c := ipv6.NewPacketConn(packets)
		err = errors.Join(c.JoinGroup(link, target), c.SetMulticastHopLimit(255), c.SetHopLimit(255), c.SetMulticastLoopback(false))
	} else {
		c := ipv4.NewPacketConn(packets)
		err = errors.Join(c.JoinGroup(link, target), c.SetMulticastTTL(255), c.SetTTL(255), c.SetMulticastLoopback(false))
	}
	if err != nil {
		packets.Close()
		return nil, fmt.Errorf("join the mDNS group: %w", err)
	}
	go r.serve()
	return r, nil
}

// Set gives the name, without .local, and the link's addresses. It announces them if they changed.
func (r *Responder) Set(name string, addresses []netip.Prefix) {
	next := host{name: name + ".local.", addresses: addresses}
	r.mu.Lock()
	defer r.mu.Unlock()
	if next.name != r.host.name || !slices.Equal(addresses, r.host.addresses) {
		r.host = next
		r.send(next.announcement(), r.group)
	}
}

// Close stops the Responder.
func (r *Responder) Close() {
	r.conn.Close()
	<-r.done
}

func (r *Responder) serve() {
	defer close(r.done)
	multicasts, unicasts := rate.NewLimiter(rate.Every(time.Second), 1), rate.NewLimiter(100, 100)
	for packet := make([]byte, 9000); ; {
		n, from, err := r.conn.ReadFromUDPAddrPort(packet)
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			continue
		}
		r.mu.Lock()
		answer, unicast := r.host.answer(packet[:n], from)
		r.mu.Unlock()
		switch {
		case answer == nil:
		case unicast && unicasts.Allow():
			r.send(answer, from)
		case !unicast && multicasts.Allow():
			r.send(answer, r.group)
		}
	}
}

func (r *Responder) send(packet []byte, to netip.AddrPort) {
	// Whoever asked asks again, so a packet that cannot leave now is as good as lost on the way.
	_ = r.conn.SetWriteDeadline(time.Now().Add(time.Second))
	_, _ = r.conn.WriteToUDPAddrPort(packet, to)
}
