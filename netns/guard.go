//go:build linux

package netns

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/nft"
)

const guardTable = "berth-forwarding"

// The guard's routing rules come shortly before the main table's, so that a VPN's rules still decide the way.
const (
	localPriority = 32100 + iota
	rangePriority
	linkPriority
)

// A guard drops what would be forwarded from some links, unless it is for one of Berth's ranges.
//
// It is an nftables table and also a list of routing rules, since firewall tools flush the one and network managers the other.
type guard struct {
	links  []string
	ranges []netip.Prefix
}

func (g guard) sorted() guard {
	slices.Sort(g.links)
	slices.SortFunc(g.ranges, netip.Prefix.Compare)
	return guard{links: slices.Compact(g.links), ranges: slices.Compact(g.ranges)}
}

func (g guard) equal(other guard) bool {
	return slices.Equal(g.links, other.links) && slices.Equal(g.ranges, other.ranges)
}

func (g guard) chains() []nft.Chain {
	if len(g.links) == 0 {
		return nil
	}
	rules := []nft.Rule{nft.Accept(notIPv4())}
	for _, prefix := range g.ranges {
		rules = append(rules, nft.Accept(nft.Address(nft.Destination, prefix)))
	}
	for _, name := range g.links {
		rules = append(rules, nft.Drop(nft.Link(nft.In, name)))
	}
	return []nft.Chain{{Name: "forward", Hook: nftables.ChainHookForward, Rules: rules}}
}

func (g guard) tableIntact() bool { return tableIntact(guardTable, g.chains()) }

// A routingRule is one of the guard's.
type routingRule struct {
	priority int
	to       netip.Prefix
	from     string
}

func (g guard) routingRules() (rules []routingRule) {
	if len(g.links) == 0 {
		return nil
	}
	// A machine with VRFs looks its own addresses up late, and must stay reachable.
	rules = append(rules, routingRule{priority: localPriority})
	for _, prefix := range g.ranges {
		rules = append(rules, routingRule{priority: rangePriority, to: prefix})
	}
	for _, name := range g.links {
		rules = append(rules, routingRule{priority: linkPriority, from: name})
	}
	return rules
}

func (r routingRule) encode() *netlink.Rule {
	encoded := netlink.NewRule()
	// systemd-networkd removes other programs' rules, except those of this protocol.
	encoded.Family, encoded.Priority, encoded.Protocol = netlink.FAMILY_V4, r.priority, unix.RTPROT_KERNEL
	switch r.priority {
	case localPriority:
		encoded.Table = unix.RT_TABLE_LOCAL
	case rangePriority:
		// An address of the range that is not in use must not leave by a wider route.
		encoded.Dst, encoded.Table, encoded.SuppressPrefixlen = netipx.PrefixIPNet(r.to), unix.RT_TABLE_MAIN, r.to.Bits()-1
	case linkPriority:
		encoded.IifName, encoded.Type = r.from, unix.RTN_BLACKHOLE
	}
	return encoded
}

// withoutRoutingRules reports whether an error says that the kernel was built without them. The table is then the whole guard.
func withoutRoutingRules(err error) bool {
	return errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT)
}

// readGuard returns the guard that the routing rules describe, whoever wrote them.
func readGuard() (guard, error) {
	rules, err := netlink.RuleList(netlink.FAMILY_V4)
	if err != nil && !withoutRoutingRules(err) {
		return guard{}, fmt.Errorf("list the routing rules: %w", err)
	}
	var g guard
	for _, r := range rules {
		switch {
		case r.Protocol != unix.RTPROT_KERNEL:
		case r.Priority == rangePriority && r.Dst != nil:
			g.ranges = append(g.ranges, prefixOf(r.Dst))
		case r.Priority == linkPriority && r.IifName != "":
			g.links = append(g.links, r.IifName)
		}
	}
	return g.sorted(), nil
}

// replace puts the guard in force in place of another.
func (g guard) replace(old guard) error {
	if err := nft.Replace(nft.Table{Name: guardTable, Chains: g.chains()}); err != nil {
		return err
	}
	wanted := g.routingRules()
	for _, r := range wanted {
		if err := netlink.RuleAdd(r.encode()); err != nil && !errors.Is(err, unix.EEXIST) && !withoutRoutingRules(err) {
			return fmt.Errorf("add a routing rule: %w", err)
		}
	}
	for _, r := range slices.Backward(old.routingRules()) {
		if slices.Contains(wanted, r) {
			continue
		}
		if err := netlink.RuleDel(r.encode()); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("remove a routing rule: %w", err)
		}
	}
	return nil
}
