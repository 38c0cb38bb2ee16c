package netconfig

import (
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

type link2 struct {
	Match *struct {
		Name    string   `json:"name"`
		MAC     mac      `json:"macaddress"`
		Drivers []string `json:"driver" yaml:"single"`
	} `json:"match"`
	Rename   string   `json:"set-name"`
	MAC      givenMAC `json:"macaddress"`
	MTU      number   `json:"mtu"`
	Optional flag     `json:"optional"`
	Renderer string   `json:"renderer"` // Berth is the only one

	DHCP4      flag      `json:"dhcp4"`
	Overrides  overrides `json:"dhcp4-overrides"`
	DHCP6      flag      `json:"dhcp6"`
	Overrides6 overrides `json:"dhcp6-overrides"`
	AcceptRA   *flag     `json:"accept-ra"`

	Addresses   []*yamltree.Node `json:"addresses" yaml:"single"`
	Gateway4    gateway          `json:"gateway4"`
	Gateway6    gateway          `json:"gateway6"`
	Routes      []*yamltree.Node `json:"routes"`
	Nameservers struct {
		Servers []ip     `json:"addresses" yaml:"single"`
		Search  []domain `json:"search" yaml:"single"`
	} `json:"nameservers"`

	Members    []string       `json:"interfaces"`
	Parameters *yamltree.Node `json:"parameters"`
	Parent     string         `json:"link"`
	Tag        *number        `json:"id"`
}

type overrides struct {
	DNS    flag   `json:"use-dns"`
	Routes flag   `json:"use-routes"`
	MTU    flag   `json:"use-mtu"`
	NTP    flag   `json:"use-ntp"`
	Metric number `json:"route-metric"`
}

func (o overrides) dhcp(wanted flag) *DHCP {
	if !wanted {
		return nil
	}
	return &DHCP{IgnoreDNS: bool(!o.DNS), IgnoreRoutes: bool(!o.Routes), IgnoreMTU: bool(!o.MTU), IgnoreNTP: bool(!o.NTP), Metric: int(o.Metric)}
}

func sections() []string { return []string{"ethernets", "bonds", "bridges", "vlans"} }

// otherSections are netplan's that Berth does not set up, with a word for each.
func otherSections() map[string]string {
	return map[string]string{
		"wifis": "Wi-Fi", "modems": "modems", "tunnels": "tunnels", "dummy-devices": "dummy devices",
		"virtual-ethernets": "veth pairs", "nm-devices": "NetworkManager's devices",
	}
}

func isSection(entry yamltree.Entry) bool {
	return slices.Contains(sections(), entry.Key) || otherSections()[entry.Key] != ""
}

func (p *parser) version2(root *yamltree.Node) error {
	for _, section := range root.Entries {
		nearest, edits := yamltree.Nearest(section.Key, sections())
		switch {
		case section.Key == "renderer":
			continue
		case isSection(section):
		case edits <= 1:
			return section.At.Errorf("unknown key %q; the nearest known key is %q", section.Key, nearest)
		case section.Key == "vrfs" && len(section.Value.Entries) > 0:
			return section.At.Errorf("Berth does not set up VRFs, and their links would not be kept apart: remove them")
		case section.Key != "openvswitch" && len(section.Value.Entries) > 0:
			// It may be a link that has lost its indentation.
			return section.At.Errorf("unknown key %.32q: links go under %s", section.Key, strings.Join(sections(), ", "))
		default:
			p.warn(section.At, "%s is ignored: Berth does not act on it", yamltree.Join("", section.Key))
			continue
		}
		if section.Value.Kind != yamltree.Map && len(section.Value.AsList()) > 0 {
			return section.At.Errorf(`%s: expected each link in the form "name: settings"`, section.Key)
		}
		for _, entry := range section.Value.Entries {
			if entry.Key == "renderer" {
				continue
			}
			if kind := otherSections()[section.Key]; kind != "" {
				p.skip(entry.At, entry.Key, kind)
			} else if err := p.link2(section.Key, entry); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *parser) link2(section string, entry yamltree.Entry) (err error) {
	all := overrides{DNS: true, Routes: true, MTU: true, NTP: true}
	written := link2{Overrides: all, Overrides6: all}
	if err := p.decode(entry.Value, &written, yamltree.Join(section, entry.Key)); err != nil {
		return err
	}
	link := Link{
		ID: entry.Key, MAC: string(written.MAC.mac), MTU: int(written.MTU), Optional: bool(written.Optional),
		DHCP: written.Overrides.dhcp(written.DHCP4), DHCP6: written.Overrides6.dhcp(written.DHCP6), IgnoreRA: written.AcceptRA != nil && !bool(*written.AcceptRA),
	}
	switch match := written.Match; {
	case section == "bonds":
		if link.Bond, err = p.bond(written.Members, written.Parameters); err != nil {
			return err
		}
	case section == "bridges":
		// Netplan turns the spanning tree on as soon as a bridge has any parameter.
		if link.Bridge, err = p.bridge(written.Members, written.Parameters, true); err != nil {
			return err
		}
	case section == "vlans":
		if written.Tag == nil || written.Parent == "" {
			return entry.At.Errorf("a VLAN needs link and id")
		}
		link.VLAN = &VLAN{Parent: written.Parent, Tag: int(*written.Tag)}
	case match != nil:
		link.Match, link.Rename = Match{Name: match.Name, MAC: string(match.MAC), Driver: strings.Join(match.Drivers, " ")}, written.Rename
	default:
		link.Match.Name, link.Rename = entry.Key, written.Rename
	}
	if err := p.static2(&link, written); err != nil {
		return err
	}
	return p.add(entry.At, link)
}

func (p *parser) static2(link *Link, written link2) error {
	link.DNS.add(written.Nameservers.Servers, written.Nameservers.Search)
	link.addGateway(written.Gateway4.Addr, 0)
	link.addGateway(written.Gateway6.Addr, 0)
	for _, node := range written.Addresses {
		text := node.Text
		if len(node.Entries) == 1 {
			text = node.Entries[0].Key
			p.warn(node.At, "an address's label and lifetime are ignored")
		}
		address, err := p.address(node.At, text, "")
		if err != nil {
			return node.At.Errorf("addresses: %w", err)
		}
		link.Addresses = append(link.Addresses, address)
	}
	for _, node := range written.Routes {
		if err := p.route2(link, node); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) route2(link *Link, node *yamltree.Node) error {
	written := struct {
		To     string  `json:"to"`
		Via    gateway `json:"via"`
		Metric number  `json:"metric"`
		Type   string  `json:"type"`
		Table  number  `json:"table"`
		// Berth tells both from the addresses.
		OnLink flag   `json:"on-link"`
		Scope  string `json:"scope"`
	}{Type: "unicast", Table: 254}
	if err := p.decode(node, &written, "routes"); err != nil {
		return err
	}
	if written.Type != "unicast" || written.Table != 254 {
		p.warn(node.At, "a route is ignored: Berth makes only unicast routes in the main table")
		return nil
	}
	route, err := parseRoute(written.To, "", written.Via.Addr, written.Metric)
	if err != nil {
		return node.At.Errorf("routes: %w", err)
	}
	link.Routes = append(link.Routes, route)
	return nil
}
