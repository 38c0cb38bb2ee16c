package netconfig

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

type link1 struct {
	Type     string           `json:"type"`
	Name     string           `json:"name"`
	MAC      mac              `json:"mac_address"`
	MTU      number           `json:"mtu"`
	Optional flag             `json:"optional"`
	AcceptRA *flag            `json:"accept-ra"`
	Subnets  []*yamltree.Node `json:"subnets"`
	Members  []string         `json:"bond_interfaces"`
	Ports    []string         `json:"bridge_interfaces"`
	Params   *yamltree.Node   `json:"params"`
	Parent   string           `json:"vlan_link"`
	Tag      *number          `json:"vlan_id"`
}

type subnet struct {
	Type      string   `json:"type"`
	Control   string   `json:"control"`
	Address   string   `json:"address"`
	IPAddress string   `json:"ip_address"`
	Netmask   string   `json:"netmask"`
	Prefix    string   `json:"prefix"`
	Gateway   gateway  `json:"gateway"`
	Metric    number   `json:"metric"`
	Servers   []ip     `json:"dns_nameservers" yaml:"single"`
	Search    []domain `json:"dns_search" yaml:"single"`
	Routes    []route1 `json:"routes"`
}

type route1 struct {
	Type        string  `json:"type"`
	Destination string  `json:"destination"`
	Network     string  `json:"network"`
	Netmask     string  `json:"netmask"`
	Prefix      string  `json:"prefix"`
	Gateway     gateway `json:"gateway"`
	Metric      number  `json:"metric"`
}

func (r route1) parse() (Route, error) {
	to, mask := cmp.Or(r.Destination, r.Network), cmp.Or(r.Prefix, r.Netmask)
	// Without a mask, the first address of a network stands for all of it, and any other for itself.
	if network, err := netip.ParsePrefix(to + "/" + usualMask(to)); err == nil && mask == "" && network == network.Masked() && !network.Addr().IsUnspecified() {
		mask = usualMask(to)
	}
	return parseRoute(to, mask, r.Gateway.Addr, r.Metric)
}

func (p *parser) version1(root *yamltree.Node) error {
	var file struct {
		Config []*yamltree.Node `json:"config"`
	}
	if err := p.decode(root, &file, ""); err != nil {
		return err
	}
	for _, item := range file.Config {
		var err error
		switch kind := item.Get("type").Text; kind {
		case "physical", "bond", "bridge", "vlan":
			err = p.link1(item)
		case "nameserver":
			err = p.nameserver1(item)
		case "route":
			err = p.route1(item)
		case "loopback":
		case "infiniband":
			p.skip(item.At, item.Get("name").Text, "InfiniBand")
		default:
			err = item.At.Errorf("an entry needs a type: physical, bond, bridge, vlan, nameserver or route")
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) nameserver1(item *yamltree.Node) error {
	var entry struct {
		Type    string   `json:"type"`
		Servers []ip     `json:"address" yaml:"single"`
		Search  []domain `json:"search" yaml:"single"`
		// There is one resolv.conf, so a resolver serves every link.
		Interface string `json:"interface"`
	}
	err := p.decode(item, &entry, "nameserver")
	p.cfg.DNS.add(entry.Servers, entry.Search)
	return err
}

func (p *parser) route1(item *yamltree.Node) error {
	var entry route1
	if err := p.decode(item, &entry, "route"); err != nil {
		return err
	}
	route, err := entry.parse()
	if err == nil && !route.Via.IsValid() {
		err = errors.New("a route outside a subnet needs a gateway")
	}
	if err != nil {
		return item.At.Errorf("%w", err)
	}
	p.cfg.Routes = append(p.cfg.Routes, route)
	return nil
}

func (p *parser) link1(item *yamltree.Node) (err error) {
	var entry link1
	if err := p.decode(item, &entry, ""); err != nil {
		return err
	}
	link := Link{ID: entry.Name, MTU: int(entry.MTU), Optional: bool(entry.Optional), IgnoreRA: entry.AcceptRA != nil && !bool(*entry.AcceptRA)}
	switch {
	case entry.Type == "bond":
		link.MAC = string(entry.MAC)
		if link.Bond, err = p.bond(entry.Members, entry.Params); err != nil {
			return err
		}
	case entry.Type == "bridge":
		link.MAC = string(entry.MAC)
		if link.Bridge, err = p.bridge(entry.Ports, entry.Params, false); err != nil {
			return err
		}
	case entry.Type == "vlan":
		if entry.Tag == nil || entry.Parent == "" {
			return item.At.Errorf("a VLAN needs vlan_link and vlan_id")
		}
		link.MAC, link.VLAN = string(entry.MAC), &VLAN{Parent: entry.Parent, Tag: int(*entry.Tag)}
	case entry.MAC != "":
		link.Match.MAC, link.Rename = string(entry.MAC), entry.Name
	default:
		link.Match.Name = entry.Name
	}
	for _, node := range entry.Subnets {
		var s subnet
		splitWords(node.Get("dns_nameservers"))
		splitWords(node.Get("dns_search"))
		if err := p.decode(node, &s, "subnets"); err != nil {
			return err
		}
		if err := p.subnet(node.At, &link, s); err != nil {
			return node.At.Errorf("%w", err)
		}
	}
	if first, again := p.places[link.ID]; again {
		p.warn(item.At, "%q is defined again, so line %d is ignored", link.ID, first.Line)
		p.cfg.Links = slices.DeleteFunc(p.cfg.Links, func(other Link) bool { return other.ID == link.ID })
		delete(p.places, link.ID)
	}
	return p.add(item.At, link)
}

// splitWords makes a list of a value that has spaces between its items.
func splitWords(node *yamltree.Node) {
	if node.Kind != yamltree.Scalar {
		return
	}
	node.Kind = yamltree.List
	for word := range strings.FieldsSeq(node.Text) {
		node.Items = append(node.Items, &yamltree.Node{Kind: yamltree.Scalar, At: node.At, Text: word})
	}
}

// subnet adds a subnet of version 1, or a network of OpenStack's, to link.
func (p *parser) subnet(at yamltree.Place, link *Link, s subnet) error {
	if s.Control == "manual" {
		p.warn(at, "a subnet with control: manual is ignored: nobody can log in to bring it up")
		return nil
	}
	switch s.Type {
	case "dhcp", "dhcp4", "ipv4_dhcp":
		link.DHCP = &DHCP{Metric: int(s.Metric)}
	case "dhcp6", "ipv6_dhcp", "ipv6_dhcpv6-stateful", "ipv6_dhcpv6-stateless":
		link.DHCP6 = &DHCP{}
	case "ipv6_slaac", "manual":
	case "static", "static6", "ipv4", "ipv6":
		address, err := p.address(at, cmp.Or(s.Address, s.IPAddress), cmp.Or(s.Prefix, s.Netmask))
		if err != nil {
			return err
		}
		link.Addresses = append(link.Addresses, address)
	default:
		return fmt.Errorf("%.32q is not a type of subnet: use static, static6, dhcp4, dhcp6 or ipv6_slaac", s.Type)
	}
	link.addGateway(s.Gateway.Addr, s.Metric)
	link.DNS.add(s.Servers, s.Search)
	for _, entry := range s.Routes {
		route, err := entry.parse()
		if err != nil {
			return err
		}
		link.Routes = append(link.Routes, route)
	}
	return nil
}
