package netconfig

import "github.com/berth/berth/appliance/config/internal/yamltree"

type link2 struct {
	Match *struct {
		Name   string `json:"name"`
		MAC    mac    `json:"macaddress"`
		Driver string `json:"driver"`
	} `json:"match"`
	Rename   string `json:"set-name"`
	MAC      mac    `json:"macaddress"`
	MTU      number `json:"mtu"`
	Optional bool   `json:"optional"`
	Renderer string `json:"renderer"` // Berth is the only one

	DHCP4     bool           `json:"dhcp4"`
	Overrides overrides      `json:"dhcp4-overrides"`
	DHCP6     bool           `json:"dhcp6"`
	Unused    *yamltree.Node `json:"dhcp6-overrides"` // covered by the warning for dhcp6
	AcceptRA  *bool          `json:"accept-ra"`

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
	DNS    bool   `json:"use-dns"`
	Routes bool   `json:"use-routes"`
	MTU    bool   `json:"use-mtu"`
	NTP    bool   `json:"use-ntp"`
	Metric number `json:"route-metric"`
}

func (p *parser) version2(root *yamltree.Node) error {
	for _, section := range root.Entries {
		switch section.Key {
		case "renderer":
			continue
		case "ethernets", "bonds", "vlans":
		default:
			if nearest, edits := yamltree.Nearest(section.Key, []string{"ethernets", "bonds", "vlans"}); edits <= 1 {
				return section.At.Errorf("unknown key %q; the nearest known key is %q", section.Key, nearest)
			}
			if len(section.Value.Entries) == 0 {
				p.warn(section.At, "%s is ignored: Berth does not act on it", yamltree.Join("", section.Key))
				continue
			}
			return unsupported(section.At, section.Key)
		}
		if section.Value.Kind != yamltree.Map && len(section.Value.AsList()) > 0 {
			return section.At.Errorf(`%s: expected each link in the form "name: settings"`, section.Key)
		}
		for _, entry := range section.Value.Entries {
			if entry.Key == "renderer" {
				continue
			}
			if err := p.link2(section.Key, entry); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *parser) link2(section string, entry yamltree.Entry) (err error) {
	written := link2{Overrides: overrides{DNS: true, Routes: true, MTU: true, NTP: true}}
	if err := p.decode(entry.Value, &written, yamltree.Join(section, entry.Key)); err != nil {
		return err
	}
	link := Link{
		ID: entry.Key, MAC: string(written.MAC), MTU: int(written.MTU), Optional: written.Optional,
		IgnoreRA: written.AcceptRA != nil && !*written.AcceptRA,
	}
	switch match := written.Match; {
	case section == "bonds":
		if link.Bond, err = p.bond(written.Members, written.Parameters); err != nil {
			return err
		}
	case section == "vlans":
		if written.Tag == nil || written.Parent == "" {
			return entry.At.Errorf("a VLAN needs link and id")
		}
		link.VLAN = &VLAN{Parent: written.Parent, Tag: int(*written.Tag)}
	case match != nil:
		link.Match, link.Rename = Match{Name: match.Name, MAC: string(match.MAC), Driver: match.Driver}, written.Rename
	default:
		link.Match.Name, link.Rename = entry.Key, written.Rename
	}
	if use := written.Overrides; written.DHCP4 {
		link.DHCP = &DHCP{IgnoreDNS: !use.DNS, IgnoreRoutes: !use.Routes, IgnoreMTU: !use.MTU, IgnoreNTP: !use.NTP, Metric: int(use.Metric)}
	}
	if written.DHCP6 {
		p.warn(entry.Value.Get("dhcp6").At, "dhcp6: %s", noDHCPv6)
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
		address, err := parsePrefix(text, "")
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
		OnLink bool   `json:"on-link"`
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
