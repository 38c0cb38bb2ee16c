//go:build linux

package qemu

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/netns"
)

// An iroh endpoint in a guest is reached through its relay. One that has found no relay knows only the guest's private address.
// If the host has a public one, a UDP port of that leads to the endpoint, and takes the private address's place in the ticket.

// directPort returns the port of the host and that of the guest, if the guest's address needs them and the host has one to give.
func (g *guest) directPort(address string) (outside, inside uint16, ok bool) {
	ticket, err := iroh.ParseTicket(address)
	own := slices.IndexFunc(ticket.Addrs, func(addr netip.AddrPort) bool { return addr.Addr().String() == netns.GuestAddress })
	if err != nil || len(ticket.Relays) > 0 || own < 0 {
		return 0, 0, false
	}
	first, _ := netns.GuestSubnets(g.host.options.Range)
	ports, number := g.host.options.Ports, g.snapshot().Subnet-first
	if number < 0 || number >= ports.Count {
		return 0, 0, false
	}
	return uint16(ports.First + number), ticket.Addrs[own].Port(), true
}

// openDirectPort lasts as long as the guest's network.
func (g *guest) openDirectPort(network *netns.Guest, address string) error {
	if outside, inside, ok := g.directPort(address); ok {
		return network.OpenUDP(outside, inside)
	}
	return nil
}

// publicAddress returns a reported address as a requester must dial it.
func (g *guest) publicAddress(address string) string {
	outside, _, ok := g.directPort(address)
	if !ok {
		return address
	}
	public := g.host.options.Fabric.Host().Public()
	if len(public) == 0 {
		return address
	}
	ticket, _ := iroh.ParseTicket(address) // directPort has parsed it
	return iroh.Ticket{Key: ticket.Key, Addrs: []netip.AddrPort{netip.AddrPortFrom(public[0], outside)}}.Origin()
}
