package dhcp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"
	"github.com/insomniacslk/dhcp/dhcpv4/server4"
)

// version4 follows RFC 2131.
type version4 Client

func (c version4) modifiers() []dhcpv4.Modifier {
	modifiers := []dhcpv4.Modifier{
		dhcpv4.WithOption(dhcpv4.OptClientIdentifier(append([]byte{1}, c.MAC...))),
		dhcpv4.WithRequestedOptions(dhcpv4.OptionSubnetMask, dhcpv4.OptionClasslessStaticRoute, dhcpv4.OptionRouter,
			dhcpv4.OptionDomainName, dhcpv4.OptionDomainNameServer, dhcpv4.OptionDNSDomainSearchList,
			dhcpv4.OptionInterfaceMTU, dhcpv4.OptionNTPServers),
	}
	if c.Hostname != "" {
		modifiers = append(modifiers, dhcpv4.WithOption(dhcpv4.OptHostName(c.Hostname)))
	}
	return modifiers
}

// open makes a client that sends three times, after 0, 1 and 3 seconds. It takes conn over.
func (c version4) open(conn net.PacketConn, err error) (*nclient4.Client, error) {
	if err != nil {
		return nil, fmt.Errorf("open a DHCP socket: %w", err)
	}
	return nclient4.NewWithConn(conn, c.MAC, nclient4.WithTimeout(time.Second), nclient4.WithRetry(3))
}

// acquire has a raw socket, which sees all of the link's traffic, for no longer than the exchange.
func (c version4) acquire(ctx context.Context, before *Lease) (*Lease, error) {
	client, err := c.open(nclient4.NewRawUDPConn(c.Link, nclient4.ClientPort))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	discover := c.modifiers()
	if before != nil {
		discover = append(discover, dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(before.Address.Addr().AsSlice())))
	}
	offer, err := client.DiscoverOffer(ctx, discover...)
	if err != nil {
		return nil, translate(err)
	}
	asked := time.Now()
	granted, err := client.RequestFromOffer(ctx, offer, c.modifiers()...)
	if err != nil {
		return nil, translate(err)
	}
	return newLease(granted.ACK, asked)
}

// renew asks the lease's own server, and after the rebinding time any. The library's Renew does neither: it sends
// from 0.0.0.0 to everyone, and listens only to the first server.
func (c version4) renew(ctx context.Context, lease *Lease) (*Lease, error) {
	ctx, cancel := context.WithDeadline(ctx, lease.Expires)
	defer cancel()
	client, err := c.open(server4.NewIPv4UDPConn(c.Link, &net.UDPAddr{Port: nclient4.ClientPort}))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	request, err := dhcpv4.New(append(c.modifiers(), dhcpv4.WithMessageType(dhcpv4.MessageTypeRequest),
		dhcpv4.WithHwAddr(c.MAC), dhcpv4.WithClientIP(lease.Address.Addr().AsSlice()))...)
	if err != nil {
		return nil, fmt.Errorf("make a DHCP request: %w", err)
	}
	asked, server := time.Now(), &net.UDPAddr{IP: lease.server, Port: nclient4.ServerPort}
	if lease.server == nil || !asked.Before(lease.rebind) {
		server.IP = net.IPv4bcast
	}
	answer, err := client.SendAndRead(ctx, server, request, nclient4.IsMessageType(dhcpv4.MessageTypeAck, dhcpv4.MessageTypeNak))
	if err != nil {
		return nil, translate(err)
	}
	if answer.MessageType() == dhcpv4.MessageTypeNak {
		return nil, errRefused
	}
	return newLease(answer, asked)
}

func translate(err error) error {
	if _, refused := errors.AsType[*nclient4.ErrNak](err); refused {
		return errRefused
	}
	if errors.Is(err, nclient4.ErrNoResponse) || errors.Is(err, context.DeadlineExceeded) {
		return ErrNoAnswer
	}
	return err
}
