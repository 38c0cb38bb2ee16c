//go:build linux

package netns

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/server4"
	"github.com/miekg/dns"
	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"
)

const (
	dhcpPort = dhcpv4.ServerPort
	// maxForwarded bounds one guest's connections to one opening on the host's loopback.
	maxForwarded = 64
)

// A dhcpServer has one address to give, for good, so that a guest keeps it while the daemon is away.
type dhcpServer struct {
	conn   net.PacketConn
	leased chan struct{}
}

func startDHCP(ns *Namespace) (*dhcpServer, error) {
	s := &dhcpServer{leased: make(chan struct{})}
	err := ns.Do(func() (err error) {
		s.conn, err = server4.NewIPv4UDPConn(GuestLink, &net.UDPAddr{Port: dhcpPort})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("serve DHCP in the namespace: %w", err)
	}
	go s.serve()
	return s, nil
}

// serve is not the library's own loop, which starts a goroutine for each packet of a flood.
func (s *dhcpServer) serve() {
	leased := sync.OnceFunc(func() { close(s.leased) })
	packet := make([]byte, 1500)
	for limit := rate.NewLimiter(10, 20); limit.Wait(context.Background()) == nil; {
		size, _, err := s.conn.ReadFrom(packet)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if reply := dhcpReply(packet[:size]); reply != nil {
			// A client asks again if this is lost.
			_, _ = s.conn.WriteTo(reply.ToBytes(), &net.UDPAddr{IP: net.IPv4bcast, Port: dhcpv4.ClientPort})
			if reply.MessageType() == dhcpv4.MessageTypeAck {
				leased()
			}
		}
	}
}

func (s *dhcpServer) close() { s.conn.Close() }

// dhcpReply returns nil for a packet that needs no answer.
func dhcpReply(packet []byte) *dhcpv4.DHCPv4 {
	request, err := dhcpv4.FromBytes(packet)
	if err != nil {
		return nil
	}
	gateway, guest := net.ParseIP(GuestGateway), net.ParseIP(GuestAddress)
	kind := dhcpv4.MessageTypeAck
	switch wanted := request.RequestedIPAddress(); {
	case request.MessageType() == dhcpv4.MessageTypeDiscover:
		kind = dhcpv4.MessageTypeOffer
	case request.MessageType() != dhcpv4.MessageTypeRequest:
		return nil
	case wanted != nil && !wanted.Equal(guest):
		kind = dhcpv4.MessageTypeNak
	}
	options := []dhcpv4.Modifier{dhcpv4.WithMessageType(kind), dhcpv4.WithOption(dhcpv4.OptServerIdentifier(gateway))}
	if kind != dhcpv4.MessageTypeNak {
		options = append(options, dhcpv4.WithYourIP(guest), dhcpv4.WithNetmask(net.CIDRMask(subnetBits, 32)),
			dhcpv4.WithRouter(gateway), dhcpv4.WithDNS(gateway), dhcpv4.WithLeaseTime(math.MaxUint32))
	}
	reply, _ := dhcpv4.NewReplyFromRequest(request, options...)
	return reply
}

// answerFrom answers a question from the most specific entry of hosts, or returns nil if there is none.
func answerFrom(hosts map[string]netip.Addr, question *dns.Msg) *dns.Msg {
	if len(question.Question) != 1 {
		return nil
	}
	asked := question.Question[0]
	best, found := "", netip.Addr{}
	for name, address := range hosts {
		if len(name) > len(best) && dns.IsSubDomain(dns.Fqdn(name), asked.Name) {
			best, found = name, address
		}
	}
	if best == "" {
		return nil
	}
	if found.IsLoopback() {
		found = netip.MustParseAddr(GuestGateway)
	}
	answer := new(dns.Msg).SetReply(question)
	answer.Authoritative, answer.RecursionAvailable = true, true
	if asked.Qtype == dns.TypeA && found.Is4() {
		header := dns.RR_Header{Name: asked.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 30}
		answer.Answer = []dns.RR{&dns.A{Hdr: header, A: found.AsSlice()}}
	}
	return answer
}

// forward makes the gateway stand in for those openings that are on the host's loopback, and for no others.
func (g *Guest) forward(openings []netip.AddrPort) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for to, listener := range g.forwards {
		if !slices.Contains(openings, to) {
			listener.Close()
			delete(g.forwards, to)
		}
	}
	for _, to := range openings {
		if !to.Addr().IsLoopback() || g.forwards[to] != nil {
			continue
		}
		listener, err := g.Listen(to.Port())
		if err != nil {
			return fmt.Errorf("%w; a guest sees all of loopback at one address, so %s needs a port of its own there", err, to)
		}
		g.forwards[to] = listener
		go relay(netutil.LimitListener(listener, maxForwarded), to)
	}
	return nil
}

// relay joins each connection to a new one to the host, until the listener is closed. Then it ends them all.
func relay(listener net.Listener, to netip.AddrPort) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	for {
		near, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(time.Second) // out of descriptors
			continue
		}
		go func() {
			defer near.Close()
			far, err := new(net.Dialer).DialTCP(ctx, "tcp4", netip.AddrPort{}, to)
			if err != nil {
				return
			}
			defer far.Close()
			defer context.AfterFunc(ctx, func() { _ = errors.Join(near.Close(), far.Close()) })()
			go func() {
				_, _ = io.Copy(far, near)
				_ = far.CloseWrite()
			}()
			_, _ = io.Copy(near, far)
		}()
	}
}
