//go:build linux

package netns

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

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
}

func newFence(tenants netip.Prefix, allowed []netip.Prefix, host Host) fence {
	f := fence{tenants: tenants, allowed: allowed}
	for _, cidr := range []string{
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
		"192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3",
		"168.63.129.16/32", // Azure's platform services, which have a public address
	} {
		f.denied = append(f.denied, netip.MustParsePrefix(cidr))
	}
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
		slices.Equal(f.openings, other.openings) && f.mail == other.mail
}

// reaches reports whether a cluster, or a guest, can reach an address on any port.
func (f fence) reaches(to netip.Addr, guest bool) bool {
	holds := func(prefix netip.Prefix) bool { return prefix.Contains(to) }
	opened := guest && !to.IsLoopback() && slices.ContainsFunc(f.openings, func(opening netip.AddrPort) bool { return opening.Addr() == to })
	return !holds(f.tenants) && (opened || slices.ContainsFunc(f.allowed, holds) || !slices.ContainsFunc(f.denied, holds))
}

// A rule is a run of matches followed by a verdict.
type rule = []expr.Any

// outbound returns the rules for a new packet that a tenant sent.
func (f fence) outbound(toPublic rule) []rule {
	rules := []rule{
		slices.Concat(family(expr.CmpOpNeq), refuse()),
		slices.Concat(address(destination, f.tenants), refuse()),
	}
	for _, prefix := range f.allowed {
		rules = append(rules, slices.Concat(address(destination, prefix), verdict(expr.VerdictAccept)))
	}
	for _, prefix := range f.denied {
		rules = append(rules, slices.Concat(address(destination, prefix), refuse()))
	}
	return append(rules, toPublic)
}

// A chain without a hook is only jumped to.
type chain struct {
	name  string
	hook  *nftables.ChainHook
	rules []rule
}

// hostChains fence in the links whose names start with links, and leave all other traffic alone.
func (f fence) hostChains(links string) []chain {
	from, to := link(expr.MetaKeyIIFNAME, links), link(expr.MetaKeyOIFNAME, links)
	accept := verdict(expr.VerdictAccept)
	jump := func(name string) rule { return rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: name}} }
	return []chain{
		{name: "to-host", rules: slices.Concat([]rule{answers()}, f.fromGuests(), f.outbound(refuse()))},
		{name: "to-world", rules: slices.Concat(f.fromGuests(), f.outbound(accept))},
		{name: "input", hook: nftables.ChainHookInput, rules: []rule{slices.Concat(from, jump("to-host"))}},
		{name: "forward", hook: nftables.ChainHookForward, rules: []rule{
			slices.Concat(from, narrowSegments()),
			slices.Concat(to, narrowSegments()),
			slices.Concat(from, jump("to-world")),
			slices.Concat(to, answers()),
			slices.Concat(to, verdict(expr.VerdictDrop)),
		}},
		{name: "postrouting", hook: nftables.ChainHookPostrouting, rules: []rule{slices.Concat(from, rule{&expr.Masq{}})}},
	}
}

// tenantChains repeat the fence inside a namespace, so that a flush on the host opens nothing.
func (f fence) tenantChains(gateway netip.Addr) []chain {
	accept := verdict(expr.VerdictAccept)
	return []chain{
		{name: "input", hook: nftables.ChainHookInput, rules: []rule{
			slices.Concat(link(expr.MetaKeyIIFNAME, "lo\x00"), accept),
			answers(),
			slices.Concat(address(source, netip.PrefixFrom(gateway, 32)), accept),
			verdict(expr.VerdictDrop),
		}},
		{name: "output", hook: nftables.ChainHookOutput, rules: append([]rule{
			slices.Concat(link(expr.MetaKeyOIFNAME, "lo\x00"), accept),
			answers(),
		}, f.outbound(accept)...)},
	}
}

// replaceTable swaps a table's whole contents in one transaction. With no chains it removes the table.
func replaceTable(name string, chains []chain) error {
	conn, err := nftables.New()
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	table := &nftables.Table{Name: name, Family: nftables.TableFamilyINet}
	conn.DelTable(conn.AddTable(table))
	if len(chains) > 0 {
		conn.AddTable(table)
	}
	for _, c := range chains {
		added := &nftables.Chain{Name: c.name, Table: table, Hooknum: c.hook}
		if c.hook == nftables.ChainHookPostrouting {
			added.Type, added.Priority = nftables.ChainTypeNAT, nftables.ChainPriorityNATSource
		} else if c.hook != nil {
			added.Type, added.Priority = nftables.ChainTypeFilter, nftables.ChainPriorityFilter
		}
		conn.AddChain(added)
		for _, r := range c.rules {
			conn.AddRule(&nftables.Rule{Table: table, Chain: added, Exprs: r})
		}
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("write nftables table %s: %w", name, err)
	}
	return nil
}

// tableIntact reports whether each of the host's chains still has its rules, and lets other traffic pass.
func tableIntact(name string, chains []chain) bool {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return false
	}
	defer conn.CloseLasting() //nolint:errcheck // nothing was written
	table := &nftables.Table{Name: name, Family: nftables.TableFamilyINet}
	for _, c := range chains {
		found, err := conn.ListChain(table, c.name)
		if err != nil || drops(found) {
			return false
		}
		if rules, err := conn.GetRules(table, found); err != nil || len(rules) != len(c.rules) {
			return false
		}
	}
	return true
}

func drops(c *nftables.Chain) bool { return c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop }

// Offsets in the IPv4 header.
const (
	source      = 12
	destination = 16
)

func family(op expr.CmpOp) rule {
	return rule{&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, &expr.Cmp{Op: op, Register: 1, Data: []byte{unix.NFPROTO_IPV4}}}
}

func address(offset uint32, prefix netip.Prefix) rule {
	return append(family(expr.CmpOpEq),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: net.CIDRMask(prefix.Bits(), 32), Xor: make([]byte, 4)},
		&expr.Cmp{Register: 1, Data: prefix.Masked().Addr().AsSlice()})
}

// link matches the start of a link's name, or the whole name if it ends in a zero byte.
func link(key expr.MetaKey, name string) rule {
	return rule{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: []byte(name)}}
}

// answers accepts the packets of connections that were let through before.
func answers() rule {
	states := binaryutil.NativeEndian.PutUint32(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED)
	return rule{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: states, Xor: make([]byte, 4)},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: make([]byte, 4)},
		&expr.Verdict{Kind: expr.VerdictAccept},
	}
}

// narrowSegments lowers the segment size that a new TCP connection announces. A tenant's link is wider than the uplink may be.
func narrowSegments() rule {
	const flagsOffset, syn, segmentOption = 13, 0x02, 2
	return rule{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: flagsOffset, Len: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{syn}, Xor: []byte{0}},
		&expr.Cmp{Register: 1, Data: []byte{syn}},
		&expr.Immediate{Register: 1, Data: binaryutil.BigEndian.PutUint16(tcpmss.Segment)},
		&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: segmentOption, Offset: 2, Len: 2},
	}
}

func verdict(kind expr.VerdictKind) rule { return rule{&expr.Verdict{Kind: kind}} }

// refuse answers at once, so that a tenant's webhook fails instead of hanging.
func refuse() rule {
	return rule{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}}
}
