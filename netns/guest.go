//go:build linux

package netns

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/netutil"

	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"
)

// Every guest sees the same small network, which NAT hides. RFC 7335 sets these addresses aside for use inside
// a host, so they are on no LAN.
const (
	// GuestLink is the tap device that a guest's card is plugged into.
	GuestLink = "tap0"
	// GuestGateway is the guest's router and name server, and the address of Berth's endpoints for it.
	GuestGateway = "192.0.0.1"
	// GuestAddress is the guest's own.
	GuestAddress = "192.0.0.2"
)

// marketResolver is the name server that the user data of the market's other requesters writes into /etc/resolv.conf.
const marketResolver = "172.30.0.1"

// GuestRules are what guests may reach besides the public internet, and how fast.
type GuestRules struct {
	// Openings are reachable by TCP and UDP although they are behind the fence. One on the host's loopback
	// is reached by TCP alone, on the same port of the guest's gateway.
	Openings []netip.AddrPort `json:"openings,omitempty"`
	// Hosts answers guests' DNS questions for a name and for all names below it. A loopback address
	// is given out as the gateway's.
	Hosts map[string]netip.Addr `json:"hosts,omitempty"`
	// Bandwidth caps each guest, in bits per second and in each direction. Zero is no cap.
	Bandwidth int64 `json:"bandwidth,omitempty"`
	// Mail opens TCP port 25.
	Mail bool `json:"mail,omitempty"`
}

// Guest is a tenant whose namespace routes for a virtual machine.
type Guest struct {
	tenant *Tenant
	dhcp   *dhcpServer

	mu       sync.Mutex
	forwards map[netip.AddrPort]net.Listener
}

// AttachGuest makes a namespace on the index-th subnet, which must be one of GuestSubnets, with a tap device
// that only the user owner can open.
func (f *Fabric) AttachGuest(index, owner int) (*Guest, error) {
	ns, err := New()
	if err != nil {
		return nil, err
	}
	return f.joinGuest(index, ns, func(t *Tenant) error {
		if err := t.connect(); err != nil {
			return err
		}
		return t.Do(func() error { return addTap(owner) })
	})
}

// AdoptGuest takes over the namespace that a guest's surviving process is in.
func (f *Fabric) AdoptGuest(index, pid int) (*Guest, error) {
	ns, err := OfProcess(pid)
	if err != nil {
		return nil, err
	}
	return f.joinGuest(index, ns, (*Tenant).checkConnected)
}

func (f *Fabric) joinGuest(index int, ns *Namespace, connect func(*Tenant) error) (*Guest, error) {
	tenant, err := f.join(index, &Tenant{Namespace: ns, guest: true}, connect)
	if err != nil {
		return nil, err
	}
	g := &Guest{tenant: tenant, forwards: map[netip.AddrPort]net.Listener{}}
	if g.dhcp, err = startDHCP(ns); err != nil {
		return nil, errors.Join(err, tenant.Detach())
	}
	f.mu.Lock()
	f.guests[g] = struct{}{}
	err = g.follow(f.rules)
	f.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, g.Detach())
	}
	return g, nil
}

func addTap(owner int) error {
	tap := &netlink.Tuntap{
		LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
		Owner: uint32(owner), Group: uint32(owner),
	}
	tap.Name = GuestLink
	if err := netlink.LinkAdd(tap); err != nil {
		return fmt.Errorf("add a tap device: %w; run `modprobe tun`", err)
	}
	// A guest that continues from saved memory gets a new tap device, and still has the last one's address in its ARP cache.
	if err := netlink.LinkSetHardwareAddr(tap, net.HardwareAddr{0x02, 0x00, 0xc0, 0x00, 0x00, 0x01}); err != nil {
		return fmt.Errorf("give the tap device its hardware address: %w", err)
	}
	if err := raise(GuestLink, netip.MustParseAddr(GuestGateway), subnetBits); err != nil {
		return err
	}
	return sysctl(globalForwarding, forwardingOn)
}

// SetGuestRules puts rules in force for the guests that are attached, and for those to come.
func (f *Fabric) SetGuestRules(rules GuestRules) error {
	for _, opening := range rules.Openings {
		if !opening.Addr().Is4() {
			return fmt.Errorf("cannot open %s to guests: they have only IPv4", opening)
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.rules = rules
	errs := []error{f.refresh()}
	for guest := range f.guests {
		errs = append(errs, guest.follow(rules))
	}
	return errors.Join(errs...)
}

// follow applies the rules that are not the fence's.
func (g *Guest) follow(rules GuestRules) error {
	hosts := maps.Clone(rules.Hosts)
	for name, address := range hosts {
		if address.IsLoopback() {
			hosts[name] = netip.MustParseAddr(GuestGateway)
		}
	}
	g.tenant.hosts.Store(&hosts)
	return errors.Join(g.forward(rules.Openings), g.tenant.Do(func() error {
		return errors.Join(shape(GuestLink, rules.Bandwidth), shape(tenantLink, rules.Bandwidth))
	}))
}

// shape caps what leaves by a link.
func shape(name string, bitsPerSecond int64) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("find link %s: %w", name, err)
	}
	attributes := netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT}
	if bitsPerSecond == 0 {
		_ = netlink.QdiscDel(&netlink.Tbf{QdiscAttrs: attributes}) // it fails where there is no cap
		return nil
	}
	rate := uint64(max(bitsPerSecond/8, 1))
	// The bucket holds 10 ms of traffic, and the queue 50 ms more.
	burst := uint32(min(max(rate/100, 16<<10), 64<<20))
	bucket := &netlink.Tbf{QdiscAttrs: attributes, Rate: rate, Buffer: netlink.Xmittime(rate, burst), Limit: 6 * burst}
	if err := netlink.QdiscReplace(bucket); err != nil {
		return fmt.Errorf("cap the bandwidth of link %s: %w; run `modprobe sch_tbf`", name, err)
	}
	return nil
}

// maxForwarded bounds one guest's connections to one opening on the host's loopback.
const maxForwarded = 64

// forward makes the gateway stand in for those openings that are on the host's loopback, and for no others.
func (g *Guest) forward(openings []netip.AddrPort) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for to, listener := range g.forwards {
		if !slices.Contains(openings, to) {
			listener.Close()
			delete(g.forwards, to)
		}
	}
	for _, to := range openings {
		if !to.Addr().IsLoopback() || g.forwards[to] != nil {
			continue
		}
		listener, err := g.Listen(to.Port())
		if err != nil {
			return fmt.Errorf("%w; a guest reaches all of the host's loopback addresses through one gateway address, so %s needs a port number that no other opening uses", err, to)
		}
		g.forwards[to] = listener
		go Relay(netutil.LimitListener(listener, maxForwarded), to)
	}
	return nil
}

// Relay joins each connection to a new one to the host, until the listener is closed. Then it ends them all.
func Relay(listener net.Listener, to netip.AddrPort) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	accept.Each(listener, func(near net.Conn) {
		go func() {
			defer near.Close()
			far, err := new(net.Dialer).DialTCP(ctx, "tcp4", netip.AddrPort{}, to)
			if err != nil {
				return
			}
			defer far.Close()
			defer context.AfterFunc(ctx, func() { _ = errors.Join(near.Close(), far.Close()) })()
			duplex.Relay(far, near, near)
		}()
	})
}

// Namespace is where the guest's process must run.
func (g *Guest) Namespace() *Namespace { return g.tenant.Namespace }

// Leased is closed once the guest has taken its address by DHCP.
func (g *Guest) Leased() <-chan struct{} { return g.dhcp.leased }

// Listen opens a TCP port of the gateway, which nobody but this guest can reach.
func (g *Guest) Listen(port uint16) (listener net.Listener, err error) {
	err = g.tenant.Do(func() error {
		listener, err = net.Listen("tcp4", fmt.Sprintf("%s:%d", GuestGateway, port))
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open a port to the guest: %w", err)
	}
	return listener, nil
}

// Detach cuts the guest off and lets go of its namespace. It may be called again after a failure.
func (g *Guest) Detach() error {
	g.tenant.fabric.mu.Lock()
	delete(g.tenant.fabric.guests, g)
	g.tenant.fabric.mu.Unlock()
	g.dhcp.conn.Close()
	return errors.Join(g.forward(nil), g.tenant.Detach())
}
