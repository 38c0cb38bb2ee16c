//go:build linux

package podnet

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// A vethPair joins a namespace to the node, with one address at each end. The namespace sends everything to the gateway.
type vethPair struct {
	outer, inner string
	mtu          int
	gateway      netip.Addr
	address      netip.Prefix
}

func (p vethPair) connect(ns *netns.Namespace) error {
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.MTU, veth.PeerName, veth.PeerNamespace = p.outer, p.mtu, p.inner, netlink.NsFd(ns.FD())
	// udev would replace a random address, after the pod may have learnt it.
	veth.HardwareAddr = net.HardwareAddr{0x02, 'b', 'e', 'r', 't', 'h'}
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("add veth link %s: %w", p.outer, err)
	}
	// The node must not take a router advertisement from a pod. A kernel without IPv6 has no such setting.
	if err := os.WriteFile("/proc/sys/net/ipv6/conf/"+p.outer+"/disable_ipv6", []byte("1"), 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("turn off IPv6 on link %s: %w", p.outer, err)
	}
	return cmp.Or(netns.ForwardFrom(p.outer), raise(p.outer, netip.PrefixFrom(p.gateway, 32), p.address.Addr()), ns.Do(func() error {
		if err := raise(p.inner, p.address, p.gateway); err != nil {
			return err
		}
		if err := netlink.RouteAdd(&netlink.Route{Gw: p.gateway.AsSlice()}); err != nil {
			return fmt.Errorf("add the default route: %w", err)
		}
		return nil
	}))
}

// raise gives one end its address, and a route to the other end alone.
func raise(name string, own netip.Prefix, peer netip.Addr) error {
	end, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("find link %s: %w", name, err)
	}
	if err := cmp.Or(
		netlink.AddrAdd(end, &netlink.Addr{IPNet: netipx.PrefixIPNet(own), Flags: unix.IFA_F_NOPREFIXROUTE}),
		netlink.LinkSetUp(end),
		netlink.RouteReplace(&netlink.Route{LinkIndex: end.Attrs().Index, Dst: netipx.AddrIPNet(peer), Scope: netlink.SCOPE_LINK}),
	); err != nil {
		return fmt.Errorf("configure link %s: %w", name, err)
	}
	return nil
}
