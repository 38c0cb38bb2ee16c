//go:build linux

package netns

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/nft"
	"github.com/berth/berth/netns/internal/resolver"
)

// ResolverAddress is where programs in a tenant's namespace find DNS.
const ResolverAddress = "127.0.0.1"

// Tenant is a fenced namespace that is joined to the host by a veth pair.
type Tenant struct {
	*Namespace
	// Address is the namespace's own, which only the host can reach.
	Address netip.Addr

	fabric   *Fabric
	link     string
	gateway  netip.Addr
	resolver *resolver.Resolver
	guest    bool
	// node is the number of a cluster's local node, or zero.
	node int
	// publicOnly leaves the operator's openings out of the fence.
	publicOnly bool
	// The resolver reads these without the fabric's lock. Only a guest has hosts.
	fence atomic.Pointer[fence]
	hosts atomic.Pointer[map[string]netip.Addr]
	names atomic.Pointer[func(string) (netip.Addr, bool)]
}

// Attach makes a new namespace on the index-th subnet.
func (f *Fabric) Attach(index int) (*Tenant, error) {
	ns, err := New()
	if err != nil {
		return nil, err
	}
	return f.join(index, &Tenant{Namespace: ns}, (*Tenant).connect)
}

// AttachPublic makes the one namespace for programs that dial where strangers tell them to. It reaches the public internet,
// and none of the operator's openings.
func (f *Fabric) AttachPublic() (*Tenant, error) {
	f.mu.Lock()
	within := f.fence.tenants
	first, count := GuestSubnets(within)
	index := first + count
	taken := slices.ContainsFunc(slices.Collect(maps.Keys(f.tenants)), func(t *Tenant) bool { return t.link == linkName(f.appliance, index) })
	f.mu.Unlock()
	if index == Subnets(within) || taken {
		return nil, fmt.Errorf("the range %s has no subnet left: widen network.range", within)
	}
	ns, err := New()
	if err != nil {
		return nil, err
	}
	return f.join(index, &Tenant{Namespace: ns, publicOnly: true}, (*Tenant).connect)
}

// Adopt takes over the namespace that a surviving process is in. It fails if that is not on the index-th subnet.
func (f *Fabric) Adopt(index, pid int) (*Tenant, error) {
	ns, err := OfProcess(pid)
	if err != nil {
		return nil, err
	}
	return f.join(index, &Tenant{Namespace: ns}, (*Tenant).checkConnected)
}

func (f *Fabric) join(index int, t *Tenant, connect func(*Tenant) error) (*Tenant, error) {
	// No range has subnets enough to need the first digit of a link's number.
	t.fabric, t.link = f, linkName(f.appliance, t.node<<12|index)
	err := f.enrol(t, index)
	if err == nil {
		err = connect(t)
	}
	if err == nil {
		err = t.Do(t.startResolver)
	}
	if err != nil {
		return nil, errors.Join(err, t.Detach())
	}
	return t, nil
}

// startResolver opens its sockets inside the namespace, so the fence needs no opening for DNS.
func (t *Tenant) startResolver() (err error) {
	address := ResolverAddress
	if t.guest {
		address = GuestGateway
	} else if t.node > 0 {
		address = t.Address.String() // pods may be given the node's name server
	}
	t.resolver, err = resolver.Start(address+":53", t.fabric.upstream, func() resolver.View {
		view := resolver.View{Reachable: func(to netip.Addr) bool { return t.fence.Load().reaches(to, t.guest) }}
		if hosts := t.hosts.Load(); hosts != nil {
			view.Hosts = *hosts
		}
		if names := t.names.Load(); names != nil {
			view.Names = *names
		}
		return view
	})
	return err
}

// ResolveWith has the tenant's name server ask lookup first, with a name in lower case and without the last dot.
// An answer opens no way to its address.
func (t *Tenant) ResolveWith(lookup func(name string) (netip.Addr, bool)) { t.names.Store(&lookup) }

// enrol gives a tenant its addresses and its fence, before it has a way out.
func (f *Fabric) enrol(t *Tenant, index int) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	subnet, err := Subnet(f.fence.tenants, index)
	if err != nil {
		return err
	}
	t.gateway, t.Address = subnet.Addr().Next(), subnet.Addr().Next().Next()
	if t.node > 0 {
		t.gateway, t.Address = nodeAddresses(subnet, t.node)
	}
	f.tenants[t] = struct{}{}
	return t.enclose(f.fence)
}

func (t *Tenant) enclose(with fence) error {
	if t.publicOnly {
		with.allowed = nil
	}
	t.fence.Store(&with)
	chains := with.tenantChains(t.Address, t.gateway)
	if t.guest {
		chains = with.guestChains(t.Address)
	} else if t.node > 0 {
		chains = with.nodeChains()
	}
	return t.Do(func() error { return nft.Replace(nft.Table{Name: tenantTable, Chains: chains}) })
}

func (t *Tenant) connect() error {
	// The kernel takes a moment to remove the link of a namespace that has just ended.
	if err := RemoveLink(t.link); err != nil {
		return err
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = t.link, tenantLink, netlink.NsFd(t.FD())
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("add veth link %s: %w", t.link, err)
	}
	bits := subnetBits
	if t.node > 0 {
		bits = nodeBits
	}
	if err := errors.Join(raise(t.link, t.gateway, bits), ForwardFrom(t.link)); err != nil {
		return err
	}
	return t.Do(func() error {
		if err := raise(tenantLink, t.Address, bits); err != nil {
			return err
		}
		if err := netlink.RouteAdd(&netlink.Route{Gw: t.gateway.AsSlice()}); err != nil {
			return fmt.Errorf("add the default route: %w", err)
		}
		return nil
	})
}

func (t *Tenant) checkConnected() error {
	link, err := netlink.LinkByName(t.link)
	if err != nil {
		return fmt.Errorf("find link %s: %w", t.link, err)
	}
	addresses, err := netlink.AddrList(link, netlink.FAMILY_V4)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("read the address of link %s: %w", t.link, err)
	}
	if len(addresses) > 0 && prefixOf(addresses[0].IPNet).Addr() != t.gateway {
		return fmt.Errorf("link %s is on another subnet than %s", t.link, t.gateway)
	}
	return nil
}

// Detach cuts the namespace off and lets go of it. It may be called again after a failure.
func (t *Tenant) Detach() error {
	t.fabric.mu.Lock()
	delete(t.fabric.tenants, t)
	t.fabric.mu.Unlock()
	if t.resolver != nil {
		t.resolver.Close()
	}
	defer t.Close()
	return errors.Join(t.closeInbound(func(uint16) bool { return true }), RemoveLink(t.link))
}

func raise(name string, address netip.Addr, bits int) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("find link %s: %w", name, err)
	}
	// A kernel without IPv6 has no such setting.
	if err := sysctl("ipv6/conf/"+name+"/disable_ipv6", "1"); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	// A tenant may send from its own subnet only.
	if err := sysctl("ipv4/conf/"+name+"/rp_filter", "1"); err != nil {
		return err
	}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: netipx.PrefixIPNet(netip.PrefixFrom(address, bits))}); err != nil {
		return fmt.Errorf("give link %s its address: %w", name, err)
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("bring up link %s: %w", name, err)
	}
	return nil
}

// RemoveLink removes a link of the calling thread's network namespace, if it is there.
func RemoveLink(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err == nil || errors.Is(err, unix.ENODEV) || errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil
	}
	return fmt.Errorf("remove link %s: %w", name, err)
}
