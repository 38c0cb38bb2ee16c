// Package netconfig reads a machine's network settings: cloud-init's network-config, versions 1 and 2, and
// OpenStack's network_data.json. All three become one Config, which is also a stored format.
package netconfig

import "net/netip"

// ReservedPrefix starts the names of the links that the daemon makes for its tenants.
const ReservedPrefix = "bt"

// Config is a machine's network. One that is nil or has no links asks for DHCP and IPv6 autoconfiguration
// on every card.
type Config struct {
	// Links come in an order in which they can be made: a bond, bridge or VLAN follows what it is built on.
	Links []Link `json:"links,omitempty"`
	// DNS and Routes belong to no link in particular.
	DNS    DNS     `json:"dns,omitzero"`
	Routes []Route `json:"routes,omitempty"`
}

// Link is a bond, a bridge, a VLAN, or else every card that Match selects.
type Link struct {
	// ID is what other links call this one, and the name of one that is not a card.
	ID     string  `json:"id"`
	Match  Match   `json:"match,omitzero"`
	Bond   *Bond   `json:"bond,omitempty"`
	Bridge *Bridge `json:"bridge,omitempty"`
	VLAN   *VLAN   `json:"vlan,omitempty"`

	// Rename and MAC are given to the link.
	Rename string `json:"rename,omitempty"`
	MAC    string `json:"mac,omitempty"`
	MTU    int    `json:"mtu,omitempty"`
	// Optional means that nothing is wrong while the link is absent or has no address.
	Optional bool `json:"optional,omitempty"`

	DHCP  *DHCP `json:"dhcp,omitempty"`
	DHCP6 *DHCP `json:"dhcp6,omitempty"`
	// IgnoreRA turns IPv6 autoconfiguration off.
	IgnoreRA  bool           `json:"ignoreRA,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
	Routes    []Route        `json:"routes,omitempty"`
	DNS       DNS            `json:"dns,omitzero"`
}

// Match selects cards by all that is set. Name is a shell pattern, and Driver any of several, with spaces between them.
type Match struct {
	Name   string `json:"name,omitempty"`
	MAC    string `json:"mac,omitempty"`
	Driver string `json:"driver,omitempty"`
}

// Bond joins cards into one link.
type Bond struct {
	// Members are IDs.
	Members []string `json:"members,omitempty"`
	// Primary is the ID of the member that is preferred.
	Primary string `json:"primary,omitempty"`
	// Options have the kernel's names and numbers, such as mode=4.
	Options    map[string]int `json:"options,omitempty"`
	ARPTargets []netip.Addr   `json:"arpTargets,omitempty"`
}

// Bridge switches between links.
type Bridge struct {
	// Members are IDs.
	Members []string `json:"members,omitempty"`
	STP     bool     `json:"stp,omitempty"`
	// Options have the kernel's names, with times in seconds.
	Options map[string]int `json:"options,omitempty"`
}

// VLAN is a tagged network on the link whose ID is Parent.
type VLAN struct {
	Parent string `json:"parent"`
	Tag    int    `json:"tag"`
}

// DHCP turns a client on, and says which parts of a lease are not wanted.
type DHCP struct {
	IgnoreDNS    bool `json:"ignoreDNS,omitempty"`
	IgnoreRoutes bool `json:"ignoreRoutes,omitempty"`
	IgnoreMTU    bool `json:"ignoreMTU,omitempty"`
	IgnoreNTP    bool `json:"ignoreNTP,omitempty"`
	Metric       int  `json:"metric,omitempty"`
}

// Route leads to a network through a gateway, or straight out of the link if Via is unset.
type Route struct {
	To     netip.Prefix `json:"to"`
	Via    netip.Addr   `json:"via,omitzero"`
	Metric int          `json:"metric,omitempty"`
}

// DNS names resolvers and search domains.
type DNS struct {
	Servers []netip.Addr `json:"servers,omitempty"`
	Search  []string     `json:"search,omitempty"`
}
