//go:build linux

package netns

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/nft"
)

const mailPort = 25

// guestExceptions are the rules that come before a guest's packet meets the fence of all tenants.
func (f fence) guestExceptions() (rules []nft.Rule) {
	for _, opening := range f.openings {
		if opening.Addr().IsLoopback() || f.tenants.Contains(opening.Addr()) {
			continue
		}
		for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
			to := nft.Address(nft.Destination, netip.PrefixFrom(opening.Addr(), 32))
			rules = append(rules, nft.Accept(to, port(protocol, opening.Port())))
		}
	}
	if !f.mail {
		rules = append(rules, reject(port(unix.IPPROTO_TCP, mailPort)))
	}
	return rules
}

// fromGuests is guestExceptions for the host, which tells a guest from a cluster by its subnet.
func (f fence) fromGuests() (rules []nft.Rule) {
	first, count := GuestSubnets(f.tenants)
	start, err := Subnet(f.tenants, first)
	if count == 0 || err != nil {
		return nil
	}
	guests := nft.Address(nft.Source, netip.PrefixFrom(start.Addr(), f.tenants.Bits()+guestShare))
	for _, exception := range f.guestExceptions() {
		rules = append(rules, slices.Concat(guests, exception))
	}
	return rules
}

// guestChains make a namespace the fenced router of one guest. The emulator itself reaches nothing but that guest.
func (f fence) guestChains() []nft.Chain {
	fromTap := nft.Link(nft.In, GuestLink)
	guest := nft.Address(nft.Source, netip.MustParsePrefix(GuestAddress+"/32"))
	gateway := nft.Address(nft.Destination, netip.MustParsePrefix(GuestGateway+"/32"))
	return []nft.Chain{
		{Name: "from-guest", Rules: slices.Concat(f.guestExceptions(), f.outbound(nft.Accept()))},
		{Name: "input", Hook: nftables.ChainHookInput, Rules: []nft.Rule{
			nft.Accept(fromTap, gateway),
			nft.Accept(fromTap, port(unix.IPPROTO_UDP, dhcpPort)),
			reject(fromTap),
			nft.Drop(),
		}},
		{Name: "output", Hook: nftables.ChainHookOutput, Rules: []nft.Rule{
			nft.Accept(nft.Link(nft.Out, GuestLink)),
			nft.Accept(nft.Established()),
			nft.Drop(),
		}},
		{Name: "forward", Hook: nftables.ChainHookForward, Rules: []nft.Rule{
			nft.Jump("from-guest", fromTap, guest),
			nft.Accept(nft.Established()),
			nft.Drop(),
		}},
		{Name: "postrouting", Hook: nftables.ChainHookPostrouting, Rules: []nft.Rule{nft.Masquerade(fromTap)}},
	}
}

// port matches a destination port of TCP or UDP.
func port(protocol byte, number uint16) nft.Rule {
	return append(nft.LoadPort(protocol), &expr.Cmp{Register: 1, Data: binaryutil.BigEndian.PutUint16(number)})
}
