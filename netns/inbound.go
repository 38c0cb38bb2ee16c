//go:build linux

package netns

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/nft"
)

// Ports is a run of port numbers.
type Ports struct{ First, Count int }

// An inbound is a UDP port of the host's public addresses that leads into a tenant's namespace, or on to its guest.
type inbound struct {
	port uint16
	to   netip.AddrPort
}

// OpenUDP leads a port of the host's public addresses to a port in the namespace, until CloseUDP or Detach.
func (t *Tenant) OpenUDP(port, inside uint16) error {
	f := t.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, attached := f.tenants[t]; !attached {
		return errors.New("open a UDP port: the namespace is gone")
	}
	f.inbound[port] = netip.AddrPortFrom(t.Address, inside)
	return f.refresh()
}

// CloseUDP undoes OpenUDP, if that was called.
func (t *Tenant) CloseUDP(port uint16) error {
	return t.closeInbound(func(open uint16) bool { return open == port })
}

func (t *Tenant) closeInbound(matches func(port uint16) bool) error {
	f := t.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	before := len(f.inbound)
	for port, to := range f.inbound {
		if to.Addr() == t.Address && matches(port) {
			delete(f.inbound, port)
		}
	}
	if len(f.inbound) == before {
		return nil
	}
	return f.refresh()
}

// OpenUDP leads a port of the host's public addresses to a port of the guest, until Detach.
func (g *Guest) OpenUDP(port, inside uint16) error { return g.tenant.OpenUDP(port, inside) }

// admit sets the ports that are open. While none is, a change of the host's addresses changes no rule.
func (f *fence) admit(open map[uint16]netip.AddrPort, host Host) {
	for port, to := range open {
		f.inbound, f.public = append(f.inbound, inbound{port, to}), host.Public()
	}
	slices.SortFunc(f.inbound, func(a, b inbound) int { return cmp.Compare(a.port, b.port) })
}

// inboundOnHost returns the host's rules that redirect the open ports, and those that let the redirected packets pass.
func (f fence) inboundOnHost() (redirect, pass []nft.Rule) {
	for _, open := range f.inbound {
		for _, address := range f.public {
			redirect = append(redirect, nft.DestinationNAT(open.to, destination(unix.IPPROTO_UDP, netip.AddrPortFrom(address, open.port))))
		}
		pass = append(pass, nft.Accept(destination(unix.IPPROTO_UDP, open.to)))
	}
	return redirect, pass
}

// inboundPorts returns those that are open in the namespace that has an address.
func (f fence) inboundPorts(address netip.Addr) (ports []uint16) {
	for _, open := range f.inbound {
		if open.to.Addr() == address {
			ports = append(ports, open.to.Port())
		}
	}
	return ports
}

// destination matches the packets of TCP or UDP that go to an address and a port.
func destination(protocol byte, to netip.AddrPort) nft.Rule {
	return slices.Concat(nft.Address(nft.Destination, netip.PrefixFrom(to.Addr(), 32)), port(protocol, to.Port()))
}
