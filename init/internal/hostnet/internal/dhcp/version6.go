package dhcp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/insomniacslk/dhcp/dhcpv6/nclient6"
	"github.com/insomniacslk/dhcp/iana"

	"github.com/berth/berth/appliance/config/netconfig"
)

// settingsTime is how long a lease without an address lasts. Each renewal of one asks for an address again.
const settingsTime = time.Hour

// version6 follows RFC 8415. Routes and the length of a network's prefix come from routers, which the kernel hears.
type version6 Client

// acquire settles for name servers alone where no server hands out addresses.
func (c version6) acquire(ctx context.Context, before *Lease) (*Lease, error) {
	offer, err := c.exchange(ctx, dhcpv6.MessageTypeSolicit, c.association(before))
	if err != nil && !errors.Is(err, ErrNoAnswer) {
		return nil, err
	}
	asked := time.Now()
	if err == nil && granted(offer) != nil {
		reply, err := c.exchange(ctx, dhcpv6.MessageTypeRequest, dhcpv6.OptServerID(offer.Options.ServerID()), offer.Options.OneIANA())
		if err != nil {
			return nil, err
		}
		return newLease6(reply, asked)
	}
	if before != nil && before.Address.IsValid() && !before.Expired() {
		return nil, ErrNoAnswer
	}
	reply, err := c.exchange(ctx, dhcpv6.MessageTypeInformationRequest)
	if err != nil {
		return nil, err
	}
	return settings6(reply).lasting(asked, settingsTime, 0, 0), nil
}

// renew asks the lease's own server, and after the rebinding time any.
func (c version6) renew(ctx context.Context, lease *Lease) (*Lease, error) {
	if !lease.Address.IsValid() {
		return c.acquire(ctx, nil)
	}
	ctx, cancel := context.WithDeadline(ctx, lease.Expires)
	defer cancel()
	asked, kind, options := time.Now(), dhcpv6.MessageTypeRebind, []dhcpv6.Option{c.association(lease)}
	if asked.Before(lease.rebind) {
		kind, options = dhcpv6.MessageTypeRenew, append(options, dhcpv6.OptServerID(lease.server6))
	}
	reply, err := c.exchange(ctx, kind, options...)
	if err != nil {
		return nil, err
	}
	return newLease6(reply, asked)
}

// association asks for one address, and for the lease's if there is one.
func (c version6) association(lease *Lease) *dhcpv6.OptIANA {
	association := &dhcpv6.OptIANA{IaId: [4]byte(c.MAC[len(c.MAC)-4:])}
	if lease != nil && lease.Address.IsValid() {
		association.Options.Add(&dhcpv6.OptIAAddress{IPv6Addr: lease.Address.Addr().AsSlice()})
	}
	return association
}

// exchange sends three times, after 0, 1 and 3 seconds.
func (c version6) exchange(ctx context.Context, kind dhcpv6.MessageType, options ...dhcpv6.Option) (*dhcpv6.Message, error) {
	// The identifier has no time in it, so that a server knows the machine again after a restart.
	request, err := dhcpv6.NewMessage(dhcpv6.WithClientID(&dhcpv6.DUIDLL{HWType: iana.HWTypeEthernet, LinkLayerAddr: c.MAC}),
		dhcpv6.WithOption(dhcpv6.OptElapsedTime(0)),
		dhcpv6.WithRequestedOptions(dhcpv6.OptionDNSRecursiveNameServer, dhcpv6.OptionDomainSearchList, dhcpv6.OptionNTPServer, dhcpv6.OptionSNTPServerList))
	if err != nil {
		return nil, fmt.Errorf("make a DHCPv6 request: %w", err)
	}
	request.MessageType, request.Options.Options = kind, append(request.Options.Options, options...)
	if c.Hostname != "" && kind != dhcpv6.MessageTypeInformationRequest {
		dhcpv6.WithFQDN(0, c.Hostname)(request)
	}
	client, err := nclient6.New(c.Link, nclient6.WithTimeout(time.Second), nclient6.WithRetry(3))
	if err != nil {
		return nil, fmt.Errorf("open a DHCPv6 socket: %w", err)
	}
	defer client.Close()
	wanted := dhcpv6.MessageTypeReply
	if kind == dhcpv6.MessageTypeSolicit {
		wanted = dhcpv6.MessageTypeAdvertise
	}
	answer, err := client.SendAndRead(ctx, nclient6.AllDHCPRelayAgentsAndServers, request, func(m *dhcpv6.Message) bool {
		return m.MessageType == wanted && m.Options.ServerID() != nil
	})
	if errors.Is(err, nclient6.ErrNoResponse) || errors.Is(err, context.DeadlineExceeded) {
		return nil, ErrNoAnswer
	}
	return answer, err
}

// granted returns the first address that may be used. A server takes one back by giving it no lifetime.
func granted(answer *dhcpv6.Message) *dhcpv6.OptIAAddress {
	if association := answer.Options.OneIANA(); association != nil {
		for _, address := range association.Options.Addresses() {
			if address.ValidLifetime > 0 && address.IPv6Addr.IsGlobalUnicast() && address.IPv6Addr.To4() == nil {
				return address
			}
		}
	}
	return nil
}

func newLease6(reply *dhcpv6.Message, asked time.Time) (*Lease, error) {
	address := granted(reply)
	if address == nil {
		return nil, errRefused
	}
	lease, association := settings6(reply), reply.Options.OneIANA()
	lease.Address, lease.server6 = netip.PrefixFrom(addresses6(address.IPv6Addr)[0], 128), reply.Options.ServerID()
	return lease.lasting(asked, address.ValidLifetime, association.T1, association.T2), nil
}

func settings6(reply *dhcpv6.Message) *Lease {
	options := reply.Options
	lease := &Lease{DNS: netconfig.DNS{Servers: addresses6(options.DNS()...)}, TimeServers: addresses6(append(options.NTPServers(), options.SNTP()...)...)}
	if list := options.DomainSearchList(); list != nil {
		lease.DNS.Search = slices.DeleteFunc(list.Labels, func(name string) bool { return !netconfig.IsDomain(name) })
	}
	return lease
}

func addresses6(ips ...net.IP) (valid []netip.Addr) {
	for _, ip := range ips {
		if address, ok := netip.AddrFromSlice(ip); ok && !address.IsUnspecified() {
			valid = append(valid, address)
		}
	}
	return valid
}
