//go:build linux

package netns

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	tenantTable = "berth"
	tenantLink  = "eth0"
	forwarding  = "ipv4/ip_forward"
	// checkInterval bounds how long the fence lags behind the host's networks, or behind another tool's flush.
	checkInterval = 3 * time.Second
)

// Fabric is one appliance's side of the host's network: its nftables table and its tenants' links.
type Fabric struct {
	appliance string
	log       *slog.Logger

	mu         sync.Mutex
	host       Host
	fence      fence
	tenants    map[*Tenant]struct{}
	guests     map[*Guest]struct{}
	rules      GuestRules
	repairedAt time.Time
}

// OpenFabric puts up the appliance's fence and turns on forwarding, which NAT needs.
func OpenFabric(appliance string, subnets netip.Prefix, allow []netip.Prefix, log *slog.Logger) (*Fabric, error) {
	f := &Fabric{appliance: appliance, log: log, fence: fence{tenants: subnets}, tenants: map[*Tenant]struct{}{}, guests: map[*Guest]struct{}{}}
	if err := f.Allow(allow); err != nil {
		return nil, err
	}
	// With probing, TCP finds its way through a path that drops large packets in silence.
	if err := errors.Join(sysctl(forwarding, "1"), sysctl("ipv4/tcp_mtu_probing", "1")); err != nil {
		return nil, err
	}
	return f, nil
}

// Host returns the host's network as it was last read.
func (f *Fabric) Host() Host {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.host
}

// RepairedAt returns when the fence was last put back after another program's change, or zero.
func (f *Fabric) RepairedAt() time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.repairedAt
}

// Allow replaces the operator's openings in the fence.
func (f *Fabric) Allow(allow []netip.Prefix) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.refresh(allow)
}

// Keep holds the fence in step with the host until ctx ends. It calls moved when the host's addresses change.
func (f *Fabric) Keep(ctx context.Context, moved func()) {
	for tick := time.Tick(checkInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		f.mu.Lock()
		before := f.host.Addresses
		err := errors.Join(f.refresh(f.fence.allowed), sysctl(forwarding, "1"))
		changed := !slices.Equal(before, f.host.Addresses)
		f.mu.Unlock()
		if err != nil {
			f.log.Error("cannot refresh the fence", "err", err)
		}
		if changed {
			moved()
		}
	}
}

func (f *Fabric) refresh(allow []netip.Prefix) error {
	host, err := ReadHost()
	if err != nil {
		return err
	}
	f.host = host
	next := newFence(f.fence.tenants, allow, host)
	next.openings, next.mail = f.rules.Openings, f.rules.Mail
	chains := next.hostChains(linkPrefix + f.appliance)
	if next.equal(f.fence) {
		if tableIntact(f.table(), chains) {
			return nil
		}
		f.repairedAt = time.Now()
		f.log.Warn("another program changed Berth's nftables table; writing it again", "table", f.table())
		return replaceTable(f.table(), chains)
	}
	errs := []error{replaceTable(f.table(), chains)}
	for tenant := range f.tenants {
		errs = append(errs, tenant.enclose(next))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	f.fence = next
	return nil
}

// Close removes the appliance's table. Its tenants must be detached, and Keep must have returned.
func (f *Fabric) Close() error { return replaceTable(f.table(), nil) }

func (f *Fabric) table() string { return "berth-" + f.appliance }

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

// sysctl changes a setting of the calling thread's network namespace.
func sysctl(name, value string) error {
	if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0o644); err != nil {
		return fmt.Errorf("change a kernel setting: %w", err)
	}
	return nil
}
