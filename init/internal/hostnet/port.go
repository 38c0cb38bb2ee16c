package hostnet

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/init/internal/hostnet/internal/dhcp"
	"github.com/berth/berth/init/internal/hostnet/internal/mdns"
)

// A port is a link that carries addresses: a card that is in no bond, a bond or a VLAN.
type port struct {
	index int
	link  netconfig.Link

	name    string
	carrier bool
	want    addressing     // as last applied, so that it can be taken back
	usable  []netip.Prefix // what the kernel has, from any source

	responders [2]*mdns.Responder // over IPv4 and IPv6
	client     dhcp.Client
	stopClient func() // nil unless the client runs

	mu       sync.Mutex // the client's goroutine writes what follows
	lease    *dhcp.Lease
	leaseErr error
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
	p.syncClient(ctx, dhcp.Client{Link: p.name, MAC: attrs.HardwareAddr, Hostname: hostname}, r.changed)

	lease, _ := p.leased()
	want := address(p.link, p.index, lease)
	want.dns = joinDNS(want.dns, netconfig.DNS{Servers: resolvers})
	*routes = slices.DeleteFunc(*routes, func(route netconfig.Route) bool {
		here := covers(want.addresses, route.Via)
		if here {
			want.routes = append(want.routes, route)
		}
		return here
	})
	if want.mtu != 0 && want.mtu != attrs.MTU {
		r.check(netlink.LinkSetMTU(link, want.mtu), "set the MTU of %s to %d", p.name, want.mtu)
	}
	r.apply(p, link, want)
	r.respond(p, hostname)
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

// syncClient runs the DHCP client while the link has a carrier. A lease outlasts it, until that expires.
func (p *port) syncClient(ctx context.Context, client dhcp.Client, changed func()) {
	wanted := p.link.DHCP != nil && p.carrier
	if p.stopClient != nil && (!wanted || !reflect.DeepEqual(client, p.client)) {
		p.stopClient()
		p.stopClient = nil
	}
	if !wanted || p.stopClient != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	lease, _ := p.leased()
	var running sync.WaitGroup
	running.Go(func() {
		client.Run(ctx, lease, func(lease *dhcp.Lease, err error) {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.lease, p.leaseErr = lease, err
			changed()
		})
	})
	p.client, p.stopClient = client, func() { cancel(); running.Wait() }
}

// leased returns the lease that holds, or else why the last exchange gave none.
func (p *port) leased() (*dhcp.Lease, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lease == nil || p.lease.Expired() {
		return nil, p.leaseErr
	}
	return p.lease, nil
}

// waiting reports whether the port wants a lease and has none.
func (p *port) waiting() bool {
	lease, _ := p.leased()
	return p.link.DHCP != nil && lease == nil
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
	// Down, it also loses what it had from routers. A bond's member is the bond's to run.
	if link.Attrs().MasterIndex == 0 {
		r.check(netlink.LinkSetDown(link), "take %s down", p.name)
	}
}

// respond answers mDNS over each family in which the port has an address.
func (r *reconciler) respond(p *port, hostname string) {
	// A link-local address is of no use without its zone, so it is given out only when there is no other.
	addresses := slices.DeleteFunc(slices.Clone(p.usable), func(prefix netip.Prefix) bool { return prefix.Addr().IsLinkLocalUnicast() })
	if len(addresses) == 0 {
		addresses = p.usable
	}
	for i, responder := range p.responders {
		useIPv6 := i == 1
		wanted := hostname != "" && p.carrier && slices.ContainsFunc(p.usable, func(prefix netip.Prefix) bool { return prefix.Addr().Is6() == useIPv6 })
		if responder != nil && !wanted {
			responder.Close()
			responder = nil
		} else if responder == nil && wanted {
			var err error
			responder, err = mdns.Listen(&net.Interface{Index: p.index, Name: p.name}, useIPv6)
			r.check(err, "answer as %s.local on %s", hostname, p.name)
		}
		if p.responders[i] = responder; responder != nil {
			responder.Set(hostname, addresses)
		}
	}
}

func (p *port) stop() {
	if p.stopClient != nil {
		p.stopClient()
	}
	for _, responder := range p.responders {
		if responder != nil {
			responder.Close()
		}
	}
}
