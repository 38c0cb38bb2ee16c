package hostnet

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/init/internal/hostnet/internal/dhcp"
)

// This file decides and touches nothing.

// withDefault returns network, with DHCP on every card if none of its links is one of those cards.
// unmatched then has the IDs of the cards that it asks for.
func withDefault(network *netconfig.Config, cards []card) (full netconfig.Config, isDefault bool, unmatched []string) {
	if network != nil {
		full = *network
	}
	if len(assign(full.Links, cards)) > 0 {
		return full, false, nil
	}
	for _, link := range full.Links {
		if link.IsCard() {
			unmatched = append(unmatched, strconv.Quote(link.ID))
		}
	}
	// Its routes and name servers belong to a network that the machine may not be in.
	if unmatched != nil {
		full = netconfig.Config{}
	}
	full.Links = []netconfig.Link{{ID: "any", DHCP: &netconfig.DHCP{}, DHCP6: &netconfig.DHCP{}, Optional: true}}
	return full, true, unmatched
}

// virtualLink returns the bond, bridge or VLAN that link asks for, and the module that it needs. indexes has the links that
// exist, by ID. The result is nil for a VLAN whose parent does not.
func virtualLink(link netconfig.Link, indexes map[string][]int) (_ netlink.Link, module string) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = link.ID
	if link.Bridge != nil {
		return newBridge(attrs, link.Bridge), "bridge"
	}
	if link.VLAN != nil {
		parents := indexes[link.VLAN.Parent]
		if len(parents) == 0 {
			return nil, ""
		}
		attrs.ParentIndex = parents[0]
		return &netlink.Vlan{LinkAttrs: attrs, VlanId: link.VLAN.Tag}, "8021q"
	}
	// The library leaves out an option that is -1.
	option := func(name string) int {
		if value, ok := link.Bond.Options[name]; ok {
			return value
		}
		return -1
	}
	bond := netlink.NewLinkBond(attrs)
	bond.Mode = netlink.BondMode(option("mode"))
	bond.Miimon, bond.UpDelay, bond.DownDelay = option("miimon"), option("updelay"), option("downdelay")
	bond.ArpInterval, bond.LpInterval = option("arp_interval"), option("lp_interval")
	bond.XmitHashPolicy = netlink.BondXmitHashPolicy(option("xmit_hash_policy"))
	bond.AdSelect = netlink.BondAdSelect(option("ad_select"))
	bond.ArpValidate = netlink.BondArpValidate(option("arp_validate"))
	bond.ArpAllTargets = netlink.BondArpAllTargets(option("arp_all_targets"))
	bond.FailOverMac = netlink.BondFailOverMac(option("fail_over_mac"))
	bond.PrimaryReselect = netlink.BondPrimaryReselect(option("primary_reselect"))
	bond.AllSlavesActive, bond.NumPeerNotif = option("all_slaves_active"), option("num_grat_arp")
	bond.MinLinks, bond.ResendIgmp = option("min_links"), option("resend_igmp")
	// The kernel refuses the whole bond over an option of another mode, which generated files often carry.
	switch bond.Mode {
	case netlink.BOND_MODE_802_3AD:
		bond.LacpRate = netlink.BondLacpRate(option("lacp_rate"))
	case netlink.BOND_MODE_BALANCE_RR, -1:
		bond.PacketsPerSlave = option("packets_per_slave")
	case netlink.BOND_MODE_ACTIVE_BACKUP, netlink.BOND_MODE_BALANCE_TLB, netlink.BOND_MODE_BALANCE_ALB:
		if primary := indexes[link.Bond.Primary]; len(primary) > 0 {
			bond.Primary = primary[0]
		}
	default:
	}
	for _, target := range link.Bond.ARPTargets {
		bond.ArpIpTargets = append(bond.ArpIpTargets, target.AsSlice())
	}
	return bond, "bonding"
}

// addressing is all that one link should have.
type addressing struct {
	addresses   []netip.Prefix
	routes      []netconfig.Route
	dns         netconfig.DNS
	timeServers []netip.Addr
	mtu         int
}

// address joins a link's static settings and its leases, which may be nil. What was written down comes first.
func address(link netconfig.Link, index int, lease, lease6 *dhcp.Lease) addressing {
	want := addressing{addresses: slices.Clone(link.Addresses), routes: slices.Clone(link.Routes), dns: link.DNS, mtu: link.MTU}
	want.take(link.DHCP, lease, index)
	want.take(link.DHCP6, lease6, index)
	// A route without a gateway may be the way to another's.
	slices.SortStableFunc(want.routes, func(a, b netconfig.Route) int { return min(a.Via.BitLen(), 1) - min(b.Via.BitLen(), 1) })
	return want
}

func (want *addressing) take(use *netconfig.DHCP, lease *dhcp.Lease, index int) {
	if use == nil || lease == nil {
		return
	}
	if lease.Address.IsValid() {
		want.addresses = append(want.addresses, lease.Address)
	}
	for _, route := range lease.Routes {
		// Each card has a metric of its own, so that their default routes stand side by side.
		if route.Metric = cmp.Or(use.Metric, 100+index); !use.IgnoreRoutes {
			want.routes = append(want.routes, route)
		}
	}
	if !use.IgnoreDNS {
		want.dns = joinDNS(want.dns, lease.DNS)
	}
	if !use.IgnoreNTP {
		want.timeServers = append(want.timeServers, lease.TimeServers...)
	}
	if !use.IgnoreMTU {
		want.mtu = cmp.Or(want.mtu, lease.MTU)
	}
}

func covers(networks []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(address) })
}

// kernelRoute returns route for the link with the given index and addresses.
func kernelRoute(route netconfig.Route, index int, addresses []netip.Prefix) *netlink.Route {
	r := &netlink.Route{LinkIndex: index, Dst: netipx.PrefixIPNet(route.To), Gw: route.Via.AsSlice(), Priority: route.Metric}
	switch {
	case !route.Via.IsValid():
		r.Scope = netlink.SCOPE_LINK
	case !covers(addresses, route.Via) && (route.Via.Is4() || !route.Via.IsLinkLocalUnicast()):
		// Hosting companies hand out a /32 whose gateway is in no network of the machine's.
		r.Flags = int(netlink.FLAG_ONLINK)
	}
	return r
}

func joinDNS(a, b netconfig.DNS) netconfig.DNS {
	return netconfig.DNS{Servers: unique(a.Servers, b.Servers), Search: unique(a.Search, b.Search)}
}

func unique[T comparable](lists ...[]T) (all []T) {
	for _, item := range slices.Concat(lists...) {
		if !slices.Contains(all, item) {
			all = append(all, item)
		}
	}
	return all
}

func resolvConf(dns netconfig.DNS) string {
	var text strings.Builder
	text.WriteString("# Written by Berth from network-config, DHCP and router advertisements.\n")
	for _, server := range dns.Servers {
		fmt.Fprintf(&text, "nameserver %s\n", server)
	}
	if len(dns.Search) > 0 {
		fmt.Fprintf(&text, "search %s\n", strings.Join(dns.Search, " "))
	}
	return text.String()
}

// timeServers returns the servers that user data names, or else those that DHCP announced, or else the public pool.
func timeServers(ntp config.NTP, announced []netip.Addr) []string {
	if ntp.Off() {
		return nil
	}
	servers := unique(ntp.Servers, ntp.Pools)
	if len(servers) == 0 {
		for _, server := range unique(announced) {
			servers = append(servers, server.String())
		}
	}
	if len(servers) > 0 {
		return servers
	}
	// Only the third has IPv6 addresses.
	return []string{"0.pool.ntp.org", "1.pool.ntp.org", "2.pool.ntp.org"}
}
