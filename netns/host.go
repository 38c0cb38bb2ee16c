//go:build linux

package netns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
)

// linkPrefix starts the name of every appliance's veth links on the host.
const linkPrefix = "bt"

// HostNetwork is a network that the host is on, or has a route to.
type HostNetwork struct {
	Prefix netip.Prefix
	Link   string
	// Local is true of a network that is reached without a gateway.
	Local bool
}

func (n HostNetwork) String() string { return fmt.Sprintf("%s on %s", n.Prefix, n.Link) }

// Host is what the host's IPv4 network looks like, without Berth's own links.
type Host struct {
	// Addresses has the address of the default route's link first, and no loopback address.
	Addresses []netip.Addr
	Networks  []HostNetwork
}

// ReadHost reads the host's addresses and routes. It sends no packet.
func ReadHost() (Host, error) {
	for attempt := 0; ; attempt++ {
		host, err := readHost()
		// The kernel interrupts a listing when links change under it.
		if !errors.Is(err, netlink.ErrDumpInterrupted) || attempt == 10 {
			return host, err
		}
	}
}

func readHost() (Host, error) {
	links, errLinks := netlink.LinkList()
	addresses, errAddresses := netlink.AddrList(nil, netlink.FAMILY_V4)
	routes, errRoutes := netlink.RouteList(nil, netlink.FAMILY_V4)
	if err := errors.Join(errLinks, errAddresses, errRoutes); err != nil {
		return Host{}, fmt.Errorf("read the host's network: %w", err)
	}
	names := map[int]string{}
	for _, link := range links {
		if name := link.Attrs().Name; link.Type() != "veth" || !isTenantLink(name) {
			names[link.Attrs().Index] = name
		}
	}

	var host Host
	uplink, metric := 0, 0
	for _, route := range routes {
		name, known := names[route.LinkIndex]
		switch prefix := prefixOf(route.Dst); {
		case !known:
		case prefix.Bits() >= 8:
			host.Networks = append(host.Networks, HostNetwork{Prefix: prefix, Link: name, Local: route.Gw == nil})
		case uplink == 0 || route.Priority < metric:
			// A VPN covers the default route with a few very wide ones, which are no networks either.
			uplink, metric = route.LinkIndex, route.Priority
		}
	}
	var others []netip.Addr
	for _, address := range addresses {
		prefix := prefixOf(address.IPNet)
		name, known := names[address.LinkIndex]
		if !known || prefix.Addr().IsLoopback() {
			continue
		}
		host.Networks = append(host.Networks, HostNetwork{Prefix: prefix.Masked(), Link: name, Local: true})
		if address.LinkIndex == uplink {
			host.Addresses = append(host.Addresses, prefix.Addr())
		} else {
			others = append(others, prefix.Addr())
		}
	}
	host.Addresses = slices.Concat(host.Addresses, others)
	return host, nil
}

// Public returns those of the addresses that are on the public internet.
func (h Host) Public() []netip.Addr {
	return slices.DeleteFunc(slices.Clone(h.Addresses), func(address netip.Addr) bool { return !IsPublic(address) })
}

// Overlap returns a network of the host's that shares an address with prefix.
func (h Host) Overlap(prefix netip.Prefix) (HostNetwork, bool) {
	for _, network := range h.Networks {
		if network.Prefix.Overlaps(prefix) {
			return network, true
		}
	}
	return HostNetwork{}, false
}

func isTenantLink(name string) bool {
	return len(name) == len(linkName("01234567", 0)) && strings.HasPrefix(name, linkPrefix)
}

func linkName(appliance string, index int) string {
	return fmt.Sprintf("%s%s%04x", linkPrefix, appliance, index)
}

func prefixOf(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	address, _ := netip.AddrFromSlice(network.IP)
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(address.Unmap(), bits)
}
