package hostnet

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/init/internal/hostnet/internal/dhcp"
	"github.com/berth/berth/init/internal/hostnet/internal/mdns"
)

// A port is a link that carries addresses: any that is not in a bond or a bridge.
type port struct {
	index int
	link  netconfig.Link

	name    string
	carrier bool
	want    addressing     // as last applied, so that it can be taken back
	usable  []netip.Prefix // what the kernel has, from any source

	responder    *mdns.Responder // nil until it is needed
	dhcp4, dhcp6 leaseholder
}

// syncPort brings one port to its settings. It takes from routes those whose gateway is on this link.
func (r *reconciler) syncPort(ctx context.Context, p *port, hostname string, routes *[]netconfig.Route) {
	link, err := netlink.LinkByIndex(p.index)
	if err != nil {
		return // it is gone, and the kernel is about to say so
	}
	attrs := link.Attrs()
	p.name, p.carrier = attrs.Name, attrs.RawFlags&unix.IFF_LOWER_UP != 0
	resolvers := r.kernel.follow(p.index, p.name)
	r.bringUp(link, p.link)
	client := dhcp.Client{Link: p.name, MAC: attrs.HardwareAddr, Hostname: hostname}
	p.dhcp4.sync(ctx, p.carrier && p.link.DHCP != nil, client, r.changed)

	lease, _ := p.dhcp4.leased()
	lease6, _ := p.dhcp6.leased()
	want := address(p.link, p.index, lease, lease6)
	want.dns = joinDNS(want.dns, netconfig.DNS{Servers: resolvers})
	*routes = slices.DeleteFunc(*routes, func(route netconfig.Route) bool {
		here := covers(want.addresses, route.Via)
		if here {
			want.routes = append(want.routes, route)
		}
		return here
	})
	r.setMTU(link, want.mtu)
	r.apply(p, link, want)
	// DHCPv6 is spoken from a link-local address, which takes a moment to become usable.
	client.IPv6 = true
	p.dhcp6.sync(ctx, p.carrier && p.link.DHCP6 != nil && p.has(func(a netip.Addr) bool { return a.Is6() && a.IsLinkLocalUnicast() }), client, r.changed)
}

func (r *reconciler) bringUp(link netlink.Link, settings netconfig.Link) {
	attrs := link.Attrs()
	// With 1, advertisements would be ignored as soon as the daemon turns forwarding on.
	acceptRA := "2"
	if settings.IgnoreRA {
		acceptRA = "0"
	}
	r.sysctl("ipv6", attrs.Name, "accept_ra", acceptRA)
	// A card that lost its cable must not keep the default route from one that has one.
	r.sysctl("ipv4", attrs.Name, "ignore_routes_with_linkdown", "1")
	// Otherwise the first address takes the others of its network with it when it goes.
	r.sysctl("ipv4", attrs.Name, "promote_secondaries", "1")
	if mac, err := net.ParseMAC(settings.MAC); err == nil && !slices.Equal(mac, attrs.HardwareAddr) {
		if !r.check(errors.Join(netlink.LinkSetDown(link), netlink.LinkSetHardwareAddr(link, mac)), "set the MAC address of %s", attrs.Name) {
			return // to bring it up again would wake us for ever
		}
		attrs.Flags &^= net.FlagUp
	}
	if attrs.Flags&net.FlagUp == 0 {
		r.check(netlink.LinkSetUp(link), "bring %s up", attrs.Name)
	}
}

func (r *reconciler) sysctl(family, link, name, value string) {
	file := filepath.Join("/proc/sys/net", family, "conf", link, name)
	// The file is missing if the kernel has no IPv6.
	if old, err := os.ReadFile(file); !errors.Is(err, fs.ErrNotExist) && string(old) != value+"\n" {
		r.check(os.WriteFile(file, []byte(value), 0), "set %s on %s", name, link)
	}
}

// setMember gives a bridge's member its own settings. A bond gives its members theirs.
func (r *reconciler) setMember(index int, settings netconfig.Link) {
	if link, err := netlink.LinkByIndex(index); err == nil {
		r.bringUp(link, settings)
		r.setMTU(link, settings.MTU)
	}
}

func (r *reconciler) setMTU(link netlink.Link, mtu int) {
	if mtu != 0 && mtu != link.Attrs().MTU {
		r.check(netlink.LinkSetMTU(link, mtu), "set the MTU of %s to %d", link.Attrs().Name, mtu)
	}
}

func (p *port) has(like func(netip.Addr) bool) bool {
	return slices.ContainsFunc(p.usable, func(prefix netip.Prefix) bool { return like(prefix.Addr()) })
}

// waiting reports whether the port wants a lease and has none, and why. Many files ask for DHCPv6 where there is no
// such server, so that counts only on a link without any other address.
func (p *port) waiting() (bool, error) {
	if p.link.DHCP != nil {
		lease, err := p.dhcp4.leased()
		return lease == nil, err
	}
	_, err := p.dhcp6.leased()
	return p.link.DHCP6 != nil && !p.has(netip.Addr.IsGlobalUnicast), err
}

// apply takes back what the port had and want has not, and adds what the kernel lacks.
func (r *reconciler) apply(p *port, link netlink.Link, want addressing) {
	// The kernel drops routes and addresses by itself too, so a removal that fails has nothing to remove.
	for _, route := range p.want.routes {
		if !slices.Contains(want.routes, route) {
			_ = netlink.RouteDel(kernelRoute(route, p.index, p.want.addresses))
		}
	}
	for _, prefix := range p.want.addresses {
		if !slices.Contains(want.addresses, prefix) {
			_ = netlink.AddrDel(link, &netlink.Addr{IPNet: netipx.PrefixIPNet(prefix)})
		}
	}
	for _, prefix := range want.addresses {
		r.check(unlessPresent(netlink.AddrAdd(link, &netlink.Addr{IPNet: netipx.PrefixIPNet(prefix)})), "give %s the address %s", p.name, prefix)
	}
	for _, route := range want.routes {
		r.check(unlessPresent(netlink.RouteAppend(kernelRoute(route, p.index, want.addresses))), "add the route to %s on %s", route.To, p.name)
	}
	p.want = want
	present, err := netlink.AddrList(link, netlink.FAMILY_ALL)
	if err != nil {
		// A tenant's address that changes meanwhile interrupts the list.
		r.changed()
		return
	}
	p.usable = nil
	for _, a := range present {
		prefix, err := netip.ParsePrefix(a.IPNet.String())
		switch {
		case err != nil:
		case a.Flags&unix.IFA_F_DADFAILED != 0 && slices.Contains(want.addresses, prefix):
			r.check(errors.New("another machine has it"), "give %s the address %s", p.name, prefix)
		case a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DEPRECATED) == 0:
			p.usable = append(p.usable, prefix)
		}
	}
}

// unlessPresent also forgives a link that is down: it is coming up, or has a fault of its own.
func unlessPresent(err error) error {
	if errors.Is(err, unix.EEXIST) || errors.Is(err, unix.ENETDOWN) {
		return nil
	}
	return err
}

func (r *reconciler) withdraw(p *port) {
	link, err := netlink.LinkByIndex(p.index)
	if err != nil {
		return
	}
	r.apply(p, link, addressing{})
	// Down, it also loses what it had from routers. A member is its bond's or bridge's to run.
	if link.Attrs().MasterIndex == 0 {
		r.check(netlink.LinkSetDown(link), "take %s down", p.name)
	}
}

// respond answers mDNS with the port's addresses. machine has those of all ports.
func (r *reconciler) respond(p *port, hostname string, machine []netip.Addr) {
	if p.responder == nil {
		p.responder = mdns.New(r.changed)
	}
	addresses := p.usable
	if hostname == "" || !p.carrier {
		addresses = nil
	}
	r.check(p.responder.Set(net.Interface{Index: p.index, Name: p.name}, hostname, addresses, machine), "answer as %s.local on %s", hostname, p.name)
}

func (p *port) stop() {
	p.dhcp4.stop()
	p.dhcp6.stop()
	if p.responder != nil {
		p.responder.Close()
	}
}
