//go:build linux

package netns

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/server4"
	"golang.org/x/time/rate"
)

// A dhcpServer has one address to give, for good, so that a guest keeps it while the daemon is away.
type dhcpServer struct {
	conn   net.PacketConn
	leased chan struct{}
}

func startDHCP(ns *Namespace) (*dhcpServer, error) {
	s := &dhcpServer{leased: make(chan struct{})}
	err := ns.Do(func() (err error) {
		s.conn, err = server4.NewIPv4UDPConn(GuestLink, &net.UDPAddr{Port: dhcpv4.ServerPort})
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
