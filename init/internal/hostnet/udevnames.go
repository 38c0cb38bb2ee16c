package hostnet

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/internal/fsutil"
)

// udevNames returns what udev calls a card on other systems, such as enp1s0 or ens1f0np0, since that is what people write.
// Its releases differ, so a card gets each name that one of them gives. link and device are directories below sys.
func udevNames(sys, link, device string) (names []string) {
	if number, isXen := strings.CutPrefix(filepath.Base(device), "vif-"); isXen {
		return []string{"enX" + number}
	}
	if strings.HasPrefix(filepath.Base(device), "virtio") {
		device = filepath.Dir(device)
	}
	stems := pciStems(sys, device)
	for _, ending := range portEndings(link) {
		for _, stem := range stems {
			names = append(names, stem+ending)
		}
	}
	// A virtual function is also named after the card that it is a part of.
	if parent, err := filepath.EvalSymlinks(filepath.Join(device, "physfn")); err == nil {
		functions, _ := filepath.Glob(filepath.Join(parent, "virtfn*"))
		for _, function := range functions {
			if target, _ := filepath.EvalSymlinks(function); target == device {
				for _, stem := range pciStems(sys, parent) {
					names = append(names, stem+"v"+strings.TrimPrefix(filepath.Base(function), "virtfn"))
				}
			}
		}
	}
	return names
}

// portEndings tell the ports of one function apart. Older drivers gave theirs no names.
func portEndings(link string) (endings []string) {
	if name := fsutil.Attribute(link, "phys_port_name"); name != "" {
		endings = append(endings, "n"+name)
	}
	if number := fsutil.Attribute(link, "dev_port"); number != "" && number != "0" {
		return append(endings, "d"+number)
	}
	return append(endings, "")
}

// pciStems names a function by its address, by its slot, and by the firmware's number for a port on the board.
func pciStems(sys, device string) (stems []string) {
	var domain, bus, slot, function int
	if _, err := fmt.Sscanf(filepath.Base(device), "%x:%x:%x.%d", &domain, &bus, &slot, &function); err != nil {
		return nil
	}
	prefix := "en"
	if domain > 0 {
		prefix += fmt.Sprint("P", domain)
	}
	// With alternative routing, the slot's bits count functions too.
	if fsutil.Attribute(device, "ari_enabled") == "1" {
		function += 8 * slot
	}
	places := []string{fmt.Sprintf("p%ds%d", bus, slot)}
	for _, number := range slotsOf(sys, device) {
		places = append(places, "s"+number)
	}
	for _, place := range places {
		if stems = append(stems, fmt.Sprintf("%s%sf%d", prefix, place, function)); function == 0 {
			stems = append(stems, prefix+place)
		}
	}
	if onboard := cmp.Or(fsutil.Attribute(device, "acpi_index"), fsutil.Attribute(device, "index")); onboard != "" {
		stems = append(stems, "eno"+onboard)
	}
	return stems
}

// slotsOf returns the numbers of the slot that holds a device, or else the nearest bridge above it.
func slotsOf(sys, device string) (numbers []string) {
	slots, _ := os.ReadDir(filepath.Join(sys, "bus/pci/slots"))
	for ; numbers == nil && strings.Count(filepath.Base(device), ":") == 2; device = filepath.Dir(device) {
		for _, slot := range slots {
			if address := fsutil.Attribute(sys, "bus/pci/slots", slot.Name(), "address"); address != "" && strings.HasPrefix(filepath.Base(device), address) {
				numbers = append(numbers, slot.Name())
			}
		}
		if number := fsutil.Attribute(device, "firmware_node/sun"); number != "" && number != "0" {
			numbers = append(numbers, number)
		}
	}
	return unique(numbers)
}
