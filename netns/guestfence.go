//go:build linux

package netns

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const mailPort = 25

// guestExceptions are the rules that come before a guest's packet meets the fence of all tenants.
func (f fence) guestExceptions() (rules []rule) {
	for _, opening := range f.openings {
		if opening.Addr().IsLoopback() || f.tenants.Contains(opening.Addr()) {
			continue
		}
		for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
			to := address(destination, netip.PrefixFrom(opening.Addr(), 32))
			rules = append(rules, slices.Concat(to, port(protocol, opening.Port()), verdict(expr.VerdictAccept)))
		}
	}
	if !f.mail {
		rules = append(rules, slices.Concat(port(unix.IPPROTO_TCP, mailPort), refuse()))
	}
	return rules
}

// fromGuests is guestExceptions for the host, which tells a guest from a cluster by its subnet.
func (f fence) fromGuests() (rules []rule) {
	first, count := GuestSubnets(f.tenants)
	start, err := Subnet(f.tenants, first)
	if count == 0 || err != nil {
		return nil
	}
	guests := address(source, netip.PrefixFrom(start.Addr(), f.tenants.Bits()+guestShare))
	for _, exception := range f.guestExceptions() {
		rules = append(rules, slices.Concat(guests, exception))
	}
	return rules
}

// guestChains make a namespace the fenced router of one guest. The emulator itself reaches nothing but that guest.
func (f fence) guestChains() []chain {
	accept, drop := verdict(expr.VerdictAccept), verdict(expr.VerdictDrop)
	fromTap := link(expr.MetaKeyIIFNAME, GuestLink+"\x00")
	guest := address(source, netip.MustParsePrefix(GuestAddress+"/32"))
	gateway := address(destination, netip.MustParsePrefix(GuestGateway+"/32"))
	return []chain{
		{name: "from-guest", rules: slices.Concat(f.guestExceptions(), f.outbound(accept))},
		{name: "input", hook: nftables.ChainHookInput, rules: []rule{
			slices.Concat(fromTap, gateway, accept),
			slices.Concat(fromTap, port(unix.IPPROTO_UDP, dhcpPort), accept),
			slices.Concat(fromTap, refuse()),
			drop,
		}},
		{name: "output", hook: nftables.ChainHookOutput, rules: []rule{
			slices.Concat(link(expr.MetaKeyOIFNAME, GuestLink+"\x00"), accept),
			answers(),
			drop,
		}},
		{name: "forward", hook: nftables.ChainHookForward, rules: []rule{
			slices.Concat(fromTap, guest, rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: "from-guest"}}),
			answers(),
			drop,
		}},
		{name: "postrouting", hook: nftables.ChainHookPostrouting, rules: []rule{slices.Concat(fromTap, rule{&expr.Masq{}})}},
	}
}

// port matches a destination port of TCP or UDP.
func port(protocol byte, number uint16) rule {
	return rule{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Register: 1, Data: []byte{protocol}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
		&expr.Cmp{Register: 1, Data: binaryutil.BigEndian.PutUint16(number)},
	}
}
