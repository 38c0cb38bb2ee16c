package netconfig

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

type openStackLink struct {
	ID      string   `json:"id"`
	Type    string   `json:"type"`
	MAC     mac      `json:"ethernet_mac_address"`
	MTU     number   `json:"mtu"`
	Members []string `json:"bond_links"`
	Parent  string   `json:"vlan_link"`
	Tag     number   `json:"vlan_id"`
	VLANMAC mac      `json:"vlan_mac_address"`
}

type openStackNetwork struct {
	subnet
	Link     string    `json:"link"`
	Services []service `json:"services"`
}

type service struct {
	Type    string `json:"type"`
	Address string `json:"address"`
}

// ParseOpenStack is Parse for a ConfigDrive's network_data.json.
func ParseOpenStack(data []byte) (*Config, []string, error) { return parse(data, (*parser).openStack) }

func (p *parser) openStack(root *yamltree.Node) error {
	var file struct {
		Links    []openStackLink    `json:"links"`
		Networks []openStackNetwork `json:"networks"`
		Services []service          `json:"services"`
	}
	decoder := yamltree.Decoder{Unknown: func(yamltree.Place, string, string) {}} // OpenStack's own records
	if err := decoder.Decode(root, &file, ""); err != nil {
		return err
	}
	// OpenStack's IDs are too long to name a link.
	names := map[string]string{}
	for i, link := range file.Links {
		if link.Type == "bond" || link.Type == "vlan" {
			names[link.ID] = fmt.Sprintf("%s%d", link.Type, i)
		}
	}
	name := func(id string) string { return cmp.Or(names[id], id) }
	for i, written := range file.Links {
		if err := p.openStackLink(root.Get("links").Items[i], written, name); err != nil {
			return err
		}
	}
	for n, network := range file.Networks {
		at := root.Get("networks").Items[n].At
		i := slices.IndexFunc(p.cfg.Links, func(link Link) bool { return link.ID == name(network.Link) })
		if i < 0 {
			return at.Errorf("a network is on the link %.48q, which is not defined", network.Link)
		}
		if err := p.subnet(at, &p.cfg.Links[i], network.subnet); err != nil {
			return at.Errorf("%w", err)
		}
		file.Services = append(file.Services, network.Services...)
	}
	for _, s := range file.Services {
		if s.Type != "dns" {
			continue
		}
		var server ip
		if err := server.UnmarshalText([]byte(s.Address)); err != nil {
			return fmt.Errorf("services: %w", err)
		}
		p.cfg.DNS.add([]ip{server}, nil)
	}
	return nil
}

func (p *parser) openStackLink(node *yamltree.Node, written openStackLink, name func(id string) string) (err error) {
	link := Link{ID: name(written.ID), MTU: int(written.MTU)}
	switch written.Type {
	case "bond":
		parameters := &yamltree.Node{Kind: yamltree.Map, Entries: slices.DeleteFunc(slices.Clone(node.Entries), func(entry yamltree.Entry) bool {
			return !strings.HasPrefix(entry.Key, "bond_") || entry.Key == "bond_links"
		})}
		link.MAC = string(written.MAC)
		if link.Bond, err = p.bond(written.Members, parameters); err != nil {
			return err
		}
	case "vlan":
		link.MAC, link.VLAN = string(written.VLANMAC), &VLAN{Parent: name(written.Parent), Tag: int(written.Tag)}
	default: // the other types say how the host made the card
		if link.Match.MAC = string(written.MAC); written.MAC == "" {
			link.Match.Name = written.ID
		}
	}
	return p.add(node.At, link)
}
