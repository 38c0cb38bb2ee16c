package hostnet

import (
	"errors"
	"fmt"
	"net"
	"reflect"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config/netconfig"
)

// arrange names the cards and makes the bonds and VLANs. It returns the indexes of the links that exist, by ID.
func (r *reconciler) arrange(links []netconfig.Link, cards []card) map[string][]int {
	for name := range r.made {
		if !slices.ContainsFunc(links, func(link netconfig.Link) bool { return !link.IsCard() && link.ID == name }) {
			if link, err := netlink.LinkByName(name); err == nil {
				r.check(netlink.LinkDel(link), "remove %s", name)
			}
			delete(r.made, name)
		}
	}
	indexes, assigned := map[string][]int{}, assign(links, cards)
	for _, link := range links {
		for i, c := range assigned[link.ID] {
			indexes[link.ID] = append(indexes[link.ID], c.index)
			if i == 0 && link.Rename != "" {
				r.check(rename(c.index, link.Rename), "rename %s to %s", c.names[0], link.Rename)
			}
		}
		if link.IsCard() {
			continue
		}
		want, module := virtualLink(link, indexes)
		if want == nil {
			continue
		}
		made, err := r.ensure(want, module)
		if !r.check(err, "make the %s %s", want.Type(), link.ID) {
			continue
		}
		indexes[link.ID] = []int{made.Attrs().Index}
		if link.Bond != nil {
			var members []int
			for _, id := range link.Bond.Members {
				members = append(members, indexes[id]...)
			}
			r.check(r.enlist(made, members), "add the cards to %s", link.ID)
		}
	}
	return indexes
}

func bondMembers(links []netconfig.Link) map[string]bool {
	members := map[string]bool{}
	for _, link := range links {
		if link.Bond != nil {
			for _, id := range link.Bond.Members {
				members[id] = true
			}
		}
	}
	return members
}

func rename(index int, name string) error {
	link, err := netlink.LinkByIndex(index)
	if err != nil || link.Attrs().Name == name {
		return err
	}
	// The kernel's order need not be the file's, so another card may have to make way.
	if holder, err := netlink.LinkByName(name); err == nil && isCard(holder) {
		if err := setName(holder, fmt.Sprintf("card%d", holder.Attrs().Index)); err != nil {
			return err
		}
	}
	return setName(link, name)
}

func setName(link netlink.Link, name string) error {
	if err := netlink.LinkSetDown(link); err != nil {
		return err
	}
	return netlink.LinkSetName(link, name)
}

// ensure returns the link that want describes. Most options cannot change on a live link, so one that differs is
// made again. So is the bond0 that the module brings with it.
func (r *reconciler) ensure(want netlink.Link, module string) (netlink.Link, error) {
	name := want.Attrs().Name
	if link, err := netlink.LinkByName(name); err == nil && reflect.DeepEqual(want, r.made[name]) {
		return link, nil
	}
	if load := r.LoadModule; load != nil {
		if err := load(module); err != nil {
			r.Log.Debug("a module was not loaded, and may be built in", "module", module, "error", err)
		}
	}
	if link, err := netlink.LinkByName(name); err == nil && (link.Type() == "bond" || link.Type() == "vlan") {
		if err := netlink.LinkDel(link); err != nil {
			return nil, err
		}
	}
	if err := netlink.LinkAdd(want); errors.Is(err, unix.EOPNOTSUPP) {
		return nil, fmt.Errorf("the kernel has no %s module", module)
	} else if err != nil {
		return nil, err
	}
	want.Attrs().Index = 0 // which LinkAdd filled in
	r.made[name] = want
	return netlink.LinkByName(name)
}

// enlist makes members, and no other cards, part of bond.
func (r *reconciler) enlist(bond netlink.Link, members []int) error {
	for index := range r.cards {
		if link, err := netlink.LinkByIndex(index); err == nil && link.Attrs().MasterIndex == bond.Attrs().Index && !slices.Contains(members, index) {
			if err := netlink.LinkSetNoMaster(link); err != nil {
				return err
			}
		}
	}
	for _, index := range members {
		link, err := netlink.LinkByIndex(index)
		if err != nil {
			return err
		}
		if link.Attrs().MasterIndex != bond.Attrs().Index {
			// A bond takes only a card that is down, and brings it up.
			if err := errors.Join(netlink.LinkSetDown(link), netlink.LinkSetMaster(link, bond)); err != nil {
				return err
			}
		} else if link.Attrs().Flags&net.FlagUp == 0 {
			if err := netlink.LinkSetUp(link); err != nil {
				return err
			}
		}
	}
	return nil
}
