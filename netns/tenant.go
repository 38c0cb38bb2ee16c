//go:build linux

package netns

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Tenant is a fenced namespace that is joined to the host by a veth pair.
type Tenant struct {
	*Namespace
	// Address is the namespace's own, which only the host can reach.
	Address netip.Addr

	fabric   *Fabric
	link     string
	gateway  netip.Addr
	resolver *resolver
	guest    bool
}

// Attach makes a new namespace on the index-th subnet.
func (f *Fabric) Attach(index int) (*Tenant, error) {
	ns, err := New()
	if err != nil {
		return nil, err
	}
	return f.join(index, &Tenant{Namespace: ns}, (*Tenant).connect)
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
	t.fabric, t.link = f, linkName(f.appliance, index)
	err := f.enrol(t, index)
	if err == nil {
		err = connect(t)
	}
	if err == nil && t.guest {
		t.resolver, err = startResolver(t.Namespace, GuestGateway)
	} else if err == nil {
		t.resolver, err = startResolver(t.Namespace, ResolverAddress)
	}
	if err != nil {
		return nil, errors.Join(err, t.Detach())
	}
	return t, nil
}

// enrol gives a tenant its addresses and its fence, before it has a way out.
func (f *Fabric) enrol(t *Tenant, index int) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	subnet, err := Subnet(f.fence.tenants, index)
	if err != nil {
		return err
	}
	t.gateway, t.Address = subnet.Addr().Next(), subnet.Addr().Next().Next()
	f.tenants[t] = struct{}{}
	return t.enclose(f.fence)
}

func (t *Tenant) enclose(with fence) error {
	chains := with.tenantChains(t.gateway)
	if t.guest {
		chains = with.guestChains()
	}
	return t.Do(func() error { return replaceTable(tenantTable, chains) })
}

func (t *Tenant) connect() error {
	// The kernel takes a moment to remove the link of a namespace that has just ended.
	if err := removeLink(t.link); err != nil {
		return err
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = t.link, tenantLink, netlink.NsFd(t.FD())
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("add veth link %s: %w", t.link, err)
	}
	if err := raise(t.link, t.gateway); err != nil {
		return err
	}
	return t.Do(func() error {
		if err := raise(tenantLink, t.Address); err != nil {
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
		t.resolver.close()
	}
	defer t.Close()
	return removeLink(t.link)
}

func raise(name string, address netip.Addr) error {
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
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNetOf(address, subnetBits)}); err != nil {
		return fmt.Errorf("give link %s its address: %w", name, err)
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("raise link %s: %w", name, err)
	}
	return nil
}

func removeLink(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err == nil || errors.Is(err, unix.ENODEV) || errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil
	}
	return fmt.Errorf("remove link %s: %w", name, err)
}
