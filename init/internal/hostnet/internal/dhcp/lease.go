package dhcp

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"

	"github.com/berth/berth/appliance/config/netconfig"
)

// Lease is what a server granted. It is never changed. Its times are monotonic, so setting the clock does not move them.
type Lease struct {
	// Address is unset if a server of DHCPv6 gives only the other settings.
	Address     netip.Prefix
	Routes      []netconfig.Route
	DNS         netconfig.DNS
	TimeServers []netip.Addr
	MTU         int
	Expires     time.Time

	server        net.IP
	server6       dhcpv6.DUID
	renew, rebind time.Time
}

// Expired reports whether the address may no longer be used.
func (l *Lease) Expired() bool { return !time.Now().Before(l.Expires) }

// retryAfter is RFC 2131's pause after a renewal without an answer: half of the time to the next deadline, but
// at least a minute, and never past it.
func (l *Lease) retryAfter(now time.Time) time.Duration {
	left := l.rebind.Sub(now)
	if left <= 0 {
		left = l.Expires.Sub(now)
	}
	return min(max(left/2, time.Minute), left)
}

// lasting sets the times of a new lease. The lower bounds keep a faulty server from setting the pace.
func (l *Lease) lasting(asked time.Time, lifetime, renew, rebind time.Duration) *Lease {
	lifetime = max(lifetime, 10*time.Second)
	if rebind < 2*time.Second || rebind >= lifetime {
		rebind = lifetime / 8 * 7
	}
	if renew < time.Second || renew > rebind {
		renew = min(lifetime/2, rebind)
	}
	l.Expires, l.renew, l.rebind = asked.Add(lifetime), asked.Add(renew), asked.Add(rebind)
	return l
}

func newLease(ack *dhcpv4.DHCPv4, asked time.Time) (*Lease, error) {
	own := addresses(ack.YourIPAddr)
	if len(own) == 0 || !own[0].IsGlobalUnicast() && !own[0].IsLinkLocalUnicast() {
		return nil, fmt.Errorf("the DHCP server offered %s, which is not a usable address", ack.YourIPAddr)
	}
	bits, _ := ack.SubnetMask().Size()
	if bits == 0 {
		bits, _ = ack.YourIPAddr.DefaultMask().Size()
	}
	lease := &Lease{
		Address:     netip.PrefixFrom(own[0], bits),
		Routes:      routes(ack),
		DNS:         netconfig.DNS{Servers: addresses(ack.DNS()...), Search: searchDomains(ack)},
		TimeServers: addresses(ack.NTPServers()...),
		server:      ack.ServerIdentifier(),
	}
	// Below 1280 the kernel turns IPv6 off, and some routers announce 576 for no reason.
	if mtu, err := dhcpv4.GetUint16(dhcpv4.OptionInterfaceMTU, ack.Options); err == nil && mtu >= 1280 {
		lease.MTU = int(mtu)
	}
	return lease.lasting(asked, ack.IPAddressLeaseTime(time.Hour), ack.IPAddressRenewalTime(0), ack.IPAddressRebindingTime(0)), nil
}

// routes follows RFC 3442: classless routes, if there are any, replace the router.
func routes(ack *dhcpv4.DHCPv4) (all []netconfig.Route) {
	for _, classless := range ack.ClasslessStaticRoute() {
		to, err := netip.ParsePrefix(classless.Dest.String())
		if err != nil {
			continue
		}
		route := netconfig.Route{To: to.Masked()}
		if via := addresses(classless.Router); len(via) > 0 {
			route.Via = via[0]
		}
		all = append(all, route)
	}
	if routers := addresses(ack.Router()...); len(all) == 0 && len(routers) > 0 {
		all = append(all, netconfig.Route{To: netip.PrefixFrom(netip.IPv4Unspecified(), 0), Via: routers[0]})
	}
	return all
}

func searchDomains(ack *dhcpv4.DHCPv4) []string {
	names := strings.Fields(ack.DomainName())
	if list := ack.DomainSearch(); list != nil {
		names = list.Labels
	}
	return slices.DeleteFunc(names, func(name string) bool { return !netconfig.IsDomain(name) })
}

func addresses(ips ...net.IP) (valid []netip.Addr) {
	for _, ip := range ips {
		if address, ok := netip.AddrFromSlice(ip.To4()); ok && !address.IsUnspecified() {
			valid = append(valid, address)
		}
	}
	return valid
}
