package hostnet

import (
	"cmp"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/appliance/config/netconfig"
)

// A card is a network card as it was first seen, since a rename or a bond changes its name or address.
type card struct {
	index  int
	names  []string // the kernel's is first
	mac    string
	driver string
}

func isCard(link netlink.Link) bool {
	attrs := link.Attrs()
	return (link.Type() == "device" || link.Type() == "veth") && attrs.EncapType == "ether" &&
		!strings.HasPrefix(attrs.Name, netconfig.ReservedPrefix)
}

func newCard(sys string, attrs *netlink.LinkAttrs) card {
	c := card{index: attrs.Index, mac: cmp.Or(attrs.PermHWAddr.String(), attrs.HardwareAddr.String())}
	c.names = []string{attrs.Name, "enx" + strings.ReplaceAll(c.mac, ":", "")}
	link := filepath.Join(sys, "class/net", attrs.Name)
	if device, err := filepath.EvalSymlinks(filepath.Join(link, "device")); err == nil {
		if driver, err := os.Readlink(filepath.Join(device, "driver")); err == nil {
			c.driver = filepath.Base(driver)
		}
		c.names = append(c.names, udevNames(sys, link, device)...)
	}
	return c
}

func (c card) matches(m netconfig.Match) bool {
	like := func(pattern, text string) bool {
		ok, _ := path.Match(pattern, text) // the reader checked the pattern
		return ok || pattern == ""
	}
	return (m.MAC == "" || m.MAC == c.mac) &&
		slices.ContainsFunc(strings.Split(m.Driver, " "), func(pattern string) bool { return like(pattern, c.driver) }) &&
		slices.ContainsFunc(c.names, func(name string) bool { return like(m.Name, name) })
}

// assign returns the cards of each link, by its ID. A card goes to one link: the first that names its MAC address,
// or else the first that names it exactly, or else the first that matches.
func assign(links []netconfig.Link, cards []card) map[string][]card {
	vagueness := func(link netconfig.Link) int {
		switch {
		case link.Match.MAC != "":
			return 0
		case link.Match.Name != "" && !strings.ContainsAny(link.Match.Name, "*?["):
			return 1
		}
		return 2
	}
	links = slices.Clone(links)
	slices.SortStableFunc(links, func(a, b netconfig.Link) int { return vagueness(a) - vagueness(b) })
	assigned := map[string][]card{}
	for _, c := range cards {
		if i := slices.IndexFunc(links, func(link netconfig.Link) bool { return link.IsCard() && c.matches(link.Match) }); i >= 0 {
			assigned[links[i].ID] = append(assigned[links[i].ID], c)
		}
	}
	return assigned
}
