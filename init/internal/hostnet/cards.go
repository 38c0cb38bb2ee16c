package hostnet

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/internal/fsutil"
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
	if device, err := filepath.EvalSymlinks(filepath.Join(sys, "class/net", attrs.Name, "device")); err == nil {
		if driver, err := os.Readlink(filepath.Join(device, "driver")); err == nil {
			c.driver = filepath.Base(driver)
		}
		c.names = append(c.names, pciNames(sys, device)...)
	}
	return c
}

// pciNames returns what udev calls a card on other systems, such as enp1s0, since that is what people write.
func pciNames(sys, device string) (names []string) {
	if strings.HasPrefix(filepath.Base(device), "virtio") {
		device = filepath.Dir(device)
	}
	var bus, slot, function int
	address := filepath.Base(device)
	if _, err := fmt.Sscanf(address, "0000:%x:%x.%d", &bus, &slot, &function); err != nil {
		return nil
	}
	stems := []string{fmt.Sprintf("enp%ds%d", bus, slot)}
	hotplug, _ := os.ReadDir(filepath.Join(sys, "bus/pci/slots"))
	for _, entry := range hotplug {
		if strings.HasPrefix(address, fsutil.Attribute(sys, "bus/pci/slots", entry.Name(), "address")+".") {
			stems = append(stems, "ens"+entry.Name())
		}
	}
	for _, stem := range stems {
		if names = append(names, fmt.Sprintf("%sf%d", stem, function)); function == 0 {
			names = append(names, stem)
		}
	}
	if onboard := cmp.Or(fsutil.Attribute(device, "acpi_index"), fsutil.Attribute(device, "index")); onboard != "" {
		names = append(names, "eno"+onboard)
	}
	return names
}

func (c card) matches(m netconfig.Match) bool {
	like := func(pattern, text string) bool {
		ok, _ := path.Match(pattern, text) // the reader checked the pattern
		return ok || pattern == ""
	}
	return (m.MAC == "" || m.MAC == c.mac) && like(m.Driver, c.driver) &&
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
