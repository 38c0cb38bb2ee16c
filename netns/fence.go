//go:build linux

package netns

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/insomniacslk/dhcp/dhcpv4"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/nft"
	"github.com/berth/berth/internal/tcpmss"
)

// A fence says which destinations tenants may reach. The first list that holds an address decides.
type fence struct {
	tenants netip.Prefix   // never reachable
	allowed []netip.Prefix // the operator's openings
	denied  []netip.Prefix // all that is not the public internet

	// These are for guests alone.
	openings []netip.AddrPort
	mail     bool

	// inbound are the ports of the public addresses that lead in.
	inbound []inbound
	public  []netip.Addr
}

func newFence(tenants netip.Prefix, allowed []netip.Prefix, host Host) fence {
	f := fence{tenants: tenants, allowed: allowed, denied: notPublic()}
	// A host's own network may well have public addresses.
	for _, network := range host.Networks {
		covers := func(p netip.Prefix) bool { return p.Bits() <= network.Prefix.Bits() && p.Overlaps(network.Prefix) }
		if network.Local && !slices.ContainsFunc(f.denied, covers) {
			f.denied = append(f.denied, network.Prefix)
		}
	}
	return f
}

func (f fence) equal(other fence) bool {
	return slices.Equal(f.allowed, other.allowed) && slices.Equal(f.denied, other.denied) &&
		slices.Equal(f.openings, other.openings) && f.mail == other.mail &&
		slices.Equal(f.inbound, other.inbound) && slices.Equal(f.public, other.public)
}

// reaches reports whether a cluster, or a guest, can reach an address on any port.
func (f fence) reaches(to netip.Addr, guest bool) bool {
	holds := func(prefix netip.Prefix) bool { return prefix.Contains(to) }
	opened := guest && !to.IsLoopback() && slices.ContainsFunc(f.openings, func(opening netip.AddrPort) bool { return opening.Addr() == to })
	return !holds(f.tenants) && (opened || slices.ContainsFunc(f.allowed, holds) || !slices.ContainsFunc(f.denied, holds))
}

// outbound returns the rules for a new packet that a tenant sent.
func (f fence) outbound(toPublic nft.Rule) []nft.Rule {
	rules := []nft.Rule{
		reject(notIPv4()),
		reject(nft.Address(nft.Destination, f.tenants)),
	}
	for _, prefix := range f.allowed {
		rules = append(rules, nft.Accept(nft.Address(nft.Destination, prefix)))
	}
	for _, prefix := range f.denied {
		rules = append(rules, reject(nft.Address(nft.Destination, prefix)))
	}
	return append(rules, toPublic)
}

// hostChains fence in the links whose names start with links, and leave all other traffic alone.
func (f fence) hostChains(links string) []nft.Chain {
	from, to := nft.Meta(nft.In, []byte(links)...), nft.Meta(nft.Out, []byte(links)...)
	redirect, pass := f.inboundOnHost()
	return []nft.Chain{
		destinationNAT(redirect),
		{Name: "to-host", Rules: slices.Concat([]nft.Rule{nft.Accept(nft.Established())}, f.fromGuests(), f.outbound(reject()))},
		{Name: "to-world", Rules: slices.Concat(f.fromGuests(), f.outbound(nft.Accept()))},
		{Name: "input", Hook: nftables.ChainHookInput, Rules: []nft.Rule{nft.Jump("to-host", from)}},
		{Name: "forward", Hook: nftables.ChainHookForward, Rules: slices.Concat([]nft.Rule{
			clampMSS(from),
			clampMSS(to),
			nft.Jump("to-world", from),
			nft.Accept(to, nft.Established()),
		}, pass, []nft.Rule{nft.Drop(to)})},
		{Name: "postrouting", Hook: nftables.ChainHookPostrouting, Rules: []nft.Rule{nft.Masquerade(from)}},
	}
}

func destinationNAT(rules []nft.Rule) nft.Chain {
	return nft.Chain{Name: "prerouting", Hook: nftables.ChainHookPrerouting, Type: nftables.ChainTypeNAT, Priority: nftables.ChainPriorityNATDest, Rules: rules}
}

// tenantChains repeat the fence inside a namespace, so that a flush on the host opens nothing.
func (f fence) tenantChains(address, gateway netip.Addr) []nft.Chain {
	input := []nft.Rule{
		nft.Accept(nft.Link(nft.In, "lo")),
		nft.Accept(nft.Established()),
		nft.Accept(nft.Address(nft.Source, netip.PrefixFrom(gateway, 32))),
	}
	for _, open := range f.inboundPorts(address) {
		input = append(input, nft.Accept(port(unix.IPPROTO_UDP, open)))
	}
	return []nft.Chain{
		{Name: "input", Hook: nftables.ChainHookInput, Rules: append(input, nft.Drop())},
		{Name: "output", Hook: nftables.ChainHookOutput, Rules: append([]nft.Rule{
			nft.Accept(nft.Link(nft.Out, "lo")),
			nft.Accept(nft.Established()),
		}, f.outbound(nft.Accept())...)},
	}
}

const mailPort = 25

// guestExceptions are the rules that come before a guest's packet meets the fence of all tenants.
func (f fence) guestExceptions() (rules []nft.Rule) {
	for _, opening := range f.openings {
		if opening.Addr().IsLoopback() || f.tenants.Contains(opening.Addr()) {
			continue
		}
		for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
			rules = append(rules, nft.Accept(destination(protocol, opening)))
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
func (f fence) guestChains(address netip.Addr) []nft.Chain {
	fromTap := nft.Link(nft.In, GuestLink)
	guest := nft.Address(nft.Source, netip.MustParsePrefix(GuestAddress+"/32"))
	gateway := nft.Address(nft.Destination, netip.MustParsePrefix(GuestGateway+"/32"))
	var redirect []nft.Rule
	for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
		asked := destination(protocol, netip.MustParseAddrPort(marketResolver+":53"))
		redirect = append(redirect, nft.DestinationNAT(netip.MustParseAddrPort(GuestGateway+":53"), fromTap, asked))
	}
	forward := []nft.Rule{nft.Jump("from-guest", fromTap, guest), nft.Accept(nft.Established())}
	for _, open := range f.inboundPorts(address) {
		to := netip.AddrPortFrom(netip.MustParseAddr(GuestAddress), open)
		redirect = append(redirect, nft.DestinationNAT(to, nft.Link(nft.In, tenantLink), port(unix.IPPROTO_UDP, open)))
		forward = append(forward, nft.Accept(destination(unix.IPPROTO_UDP, to)))
	}
	return []nft.Chain{
		destinationNAT(redirect),
		{Name: "from-guest", Rules: slices.Concat(f.guestExceptions(), f.outbound(nft.Accept()))},
		{Name: "input", Hook: nftables.ChainHookInput, Rules: []nft.Rule{
			nft.Accept(fromTap, gateway),
			nft.Accept(fromTap, port(unix.IPPROTO_UDP, dhcpv4.ServerPort)),
			reject(fromTap),
			nft.Drop(),
		}},
		{Name: "output", Hook: nftables.ChainHookOutput, Rules: []nft.Rule{
			nft.Accept(nft.Link(nft.Out, GuestLink)),
			nft.Accept(nft.Established()),
			nft.Drop(),
		}},
		{Name: "forward", Hook: nftables.ChainHookForward, Rules: append(forward, nft.Drop())},
		{Name: "postrouting", Hook: nftables.ChainHookPostrouting, Rules: []nft.Rule{nft.Masquerade(fromTap)}},
	}
}

// port matches a destination port of TCP or UDP.
func port(protocol byte, number uint16) nft.Rule {
	return append(nft.LoadPort(protocol), &expr.Cmp{Register: 1, Data: binaryutil.BigEndian.PutUint16(number)})
}

// tableIntact reports whether each of the host's chains still has its rules, and lets other traffic pass.
func tableIntact(name string, chains []nft.Chain) bool {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return false
	}
	defer conn.CloseLasting() //nolint:errcheck // nothing was written
	table := nft.Table{Name: name}.Handle()
	for _, c := range chains {
		found, err := conn.ListChain(table, c.Name)
		if err != nil || drops(found) {
			return false
		}
		if rules, err := conn.GetRules(table, found); err != nil || len(rules) != len(c.Rules) {
			return false
		}
	}
	return true
}

func drops(c *nftables.Chain) bool { return c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop }

// notIPv4 matches the packets of every other family.
func notIPv4() nft.Rule {
	return nft.Rule{&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: []byte{unix.NFPROTO_IPV4}}}
}

// clampMSS lowers the segment size that a new TCP connection announces. A tenant's link is wider than the uplink may be.
func clampMSS(link nft.Rule) nft.Rule {
	const flagsOffset, syn, segmentOption = 13, 0x02, 2
	flags := nft.Rule{&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: flagsOffset, Len: 1}}
	return slices.Concat(link, nft.Meta(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP), nft.Masked(flags, []byte{syn}, expr.CmpOpEq, []byte{syn}), nft.Rule{
		&expr.Immediate{Register: 1, Data: binaryutil.BigEndian.PutUint16(tcpmss.Segment)},
		&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: segmentOption, Offset: 2, Len: 2},
	})
}

// reject answers the packets that match at once, so that a tenant's webhook fails instead of hanging.
func reject(matches ...nft.Rule) nft.Rule {
	return append(slices.Concat(matches...), &expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED})
}
