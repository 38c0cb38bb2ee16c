package hostnet

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"reflect"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config/netconfig"
)

// arrange names the cards and makes the other links. It returns the indexes of the links that exist, by ID.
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
		var members []int
		for _, id := range link.Members() {
			members = append(members, indexes[id]...)
		}
		r.check(r.enlist(made, members, indexes), "add the members to %s", link.ID)
	}
	return indexes
}

// masters returns the bond or bridge of each link that is in one, by ID.
func masters(links []netconfig.Link) map[string]*netconfig.Link {
	found := map[string]*netconfig.Link{}
	for i := range links {
		for _, id := range links[i].Members() {
			found[id] = &links[i]
		}
	}
	return found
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
	if link, err := netlink.LinkByName(name); err == nil && slices.Contains([]string{"bond", "bridge", "vlan"}, link.Type()) {
		if err := netlink.LinkDel(link); err != nil {
			return nil, err
		}
	}
	if err := addLink(want); errors.Is(err, unix.EOPNOTSUPP) {
		return nil, fmt.Errorf("the kernel has no %s module", module)
	} else if err != nil {
		return nil, err
	}
	want.Attrs().Index = 0 // which LinkAdd filled in
	r.made[name] = want
	return netlink.LinkByName(name)
}

func addLink(link netlink.Link) error {
	if b, ok := link.(*bridge); ok {
		return b.add()
	}
	return netlink.LinkAdd(link)
}

// enlist makes members, and no other card or link among indexes, part of master.
func (r *reconciler) enlist(master netlink.Link, members []int, indexes map[string][]int) error {
	others := slices.Collect(maps.Keys(r.cards))
	for _, some := range indexes {
		others = append(others, some...)
	}
	for _, index := range others {
		if link, err := netlink.LinkByIndex(index); err == nil && link.Attrs().MasterIndex == master.Attrs().Index && !slices.Contains(members, index) {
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
		if link.Attrs().MasterIndex != master.Attrs().Index {
			// A bond takes only a card that is down, and brings it up. A bridge's comes up in the next round.
			if err := errors.Join(netlink.LinkSetDown(link), netlink.LinkSetMaster(link, master)); err != nil {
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
