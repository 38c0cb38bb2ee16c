package netconfig

import (
	"slices"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

// This file has how links are built on each other.

// IsCard reports whether l selects cards, as opposed to making a link.
func (l *Link) IsCard() bool { return l.Bond == nil && l.Bridge == nil && l.VLAN == nil }

// Members returns the IDs of the links in a bond or a bridge.
func (l *Link) Members() []string {
	switch {
	case l.Bond != nil:
		return l.Bond.Members
	case l.Bridge != nil:
		return l.Bridge.Members
	}
	return nil
}

// needs returns the IDs of the links that l is built on.
func (l *Link) needs() []string {
	if l.VLAN != nil {
		return []string{l.VLAN.Parent}
	}
	return l.Members()
}

// addImplied takes a name that is built on, and not defined, for a card's, as cloud-init does.
func (p *parser) addImplied() error {
	for _, link := range p.cfg.Links {
		for _, id := range link.needs() {
			at := p.places[link.ID]
			if i := slices.IndexFunc(p.skipped, func(s skippedLink) bool { return s.id == id }); i >= 0 {
				return at.Errorf("%q is built on %.32q, and Berth does not set up %s: build it on a card", link.ID, id, p.skipped[i].kind)
			}
			if _, defined := p.places[id]; !defined {
				p.warn(at, "%.32q is not defined, and is taken for the name of a card", id)
				if err := p.add(at, Link{ID: id, Match: Match{Name: id}}); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (p *parser) skip(at yamltree.Place, id, kind string) {
	p.warn(at, "%.32q is ignored: Berth does not set up %s", id, kind)
	if len(p.skipped) < maxLinks {
		p.skipped = append(p.skipped, skippedLink{id, kind, at})
	}
}

func (l Link) hasAddress() bool { return l.DHCP != nil || l.DHCP6 != nil || l.Addresses != nil }

// checkReachable refuses a file in which only links that were skipped would get an address.
func (p *parser) checkReachable() error {
	if len(p.skipped) == 0 || slices.ContainsFunc(p.cfg.Links, Link.hasAddress) {
		return nil
	}
	return p.skipped[0].at.Errorf("Berth does not set up %s, and no other link gets an address: give a wired card one", p.skipped[0].kind)
}

// order puts each link after those that it needs.
func (p *parser) order() error {
	joined := map[string]string{}
	for _, link := range p.cfg.Links {
		for _, id := range link.Members() {
			if other, ok := joined[id]; ok {
				return p.places[link.ID].Errorf("%q is already in %q: a link can be in one bond or bridge, once", id, other)
			}
			joined[id] = link.ID
		}
	}
	waiting, placed := p.cfg.Links, map[string]bool{}
	for p.cfg.Links = nil; len(waiting) > 0; {
		next := slices.IndexFunc(waiting, func(link Link) bool {
			return !slices.ContainsFunc(link.needs(), func(id string) bool { return !placed[id] })
		})
		if next < 0 {
			return p.places[waiting[0].ID].Errorf("%q is built on links that are built on each other", waiting[0].ID)
		}
		placed[waiting[next].ID] = true
		p.cfg.Links = append(p.cfg.Links, waiting[next])
		waiting = slices.Delete(waiting, next, next+1)
	}
	return nil
}
