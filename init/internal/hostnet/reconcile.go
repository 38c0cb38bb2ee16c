package hostnet

import (
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/vishvananda/netlink"

	"github.com/berth/berth/appliance/config/netconfig"
)

// A report is what one reconcile found.
type report struct {
	settings    *Settings
	addresses   []netip.Addr
	timeServers []string
	problems    []string
	nameTaken   bool
}

// A reconciler brings the kernel to the settings. One goroutine uses it.
type reconciler struct {
	Options
	kernel  *kernelWatch
	changed func()

	cards    map[int]card
	made     map[string]netlink.Link // the links that are not cards, as they were asked for, by name
	ports    map[int]*port
	resolver string // what resolv.conf holds
	faults   []string
	last     report
}

// check notes a step that failed. The reconcile goes on, so that one link does not keep the others down.
func (r *reconciler) check(err error, step string, args ...any) bool {
	if err != nil {
		r.faults = append(r.faults, fmt.Sprintf("Could not %s: %v.", fmt.Sprintf(step, args...), err))
	}
	return err == nil
}

// reconcile is safe to repeat, and changes nothing that is as it should be, since each change wakes it again.
func (r *reconciler) reconcile(ctx context.Context, settings *Settings) (report, error) {
	r.faults = nil
	cards, err := r.listCards()
	if err != nil {
		return report{}, err
	}
	network, isDefault, unmatched := withDefault(settings.Network, cards)
	indexes := r.arrange(network.Links, cards)
	active := r.syncPorts(ctx, network, indexes, settings.Hostname)

	seen, dns := report{settings: settings}, network.DNS
	var announced []netip.Addr
	for _, p := range active {
		dns, announced = joinDNS(dns, p.want.dns), append(announced, p.want.timeServers...)
		for _, prefix := range p.usable {
			if p.carrier && !prefix.Addr().IsLinkLocalUnicast() {
				seen.addresses = append(seen.addresses, prefix.Addr())
			}
		}
	}
	slices.SortStableFunc(seen.addresses, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	r.writeResolvConf(resolvConf(dns))
	if len(seen.addresses) > 0 {
		seen.timeServers = timeServers(settings.NTP, announced)
	}
	seen.problems = r.faults
	if len(seen.problems) == 0 {
		seen.problems = diagnose(network.Links, isDefault, cards, indexes, active)
	}
	if unmatched != nil && len(cards) > 0 {
		seen.problems = slices.Insert(seen.problems, 0, fmt.Sprintf(
			"No card matches %s in network-config, so DHCP is used on every card. This machine has %s.", strings.Join(unmatched, " or "), describe(cards)))
	}
	for _, p := range active {
		if rival := p.responder.Rival(); rival.IsValid() {
			seen.nameTaken, seen.problems = true, append(seen.problems, fmt.Sprintf(
				"The machine at %s answers as %s.local on %s, so this one does not. Give each its own hostname in the seed.", rival, settings.Hostname, p.name))
		}
	}
	r.logChanges(seen)
	return seen, nil
}

func (r *reconciler) listCards() ([]card, error) {
	links, err := netlink.LinkList()
	if err != nil {
		return nil, err
	}
	var cards []card
	present := map[int]card{}
	for _, link := range links {
		c, known := r.cards[link.Attrs().Index]
		// A card that has a master when it appears is half of a pair that the kernel runs, as on Hyper-V.
		if !isCard(link) || !known && link.Attrs().MasterIndex != 0 {
			continue
		}
		if !known {
			c = newCard("/sys", link.Attrs())
		}
		present[c.index], cards = c, append(cards, c)
	}
	r.cards = present
	return cards, nil
}

// syncPorts gives each link its addresses, and takes them from those that are no longer in the settings.
func (r *reconciler) syncPorts(ctx context.Context, network netconfig.Config, indexes map[string][]int, hostname string) (active []*port) {
	joined := masters(network.Links)
	for _, link := range network.Links {
		for _, index := range indexes[link.ID] {
			if master := joined[link.ID]; master != nil {
				if master.Bridge != nil {
					r.setMember(index, link)
				}
				continue
			}
			if r.ports[index] == nil {
				r.ports[index] = &port{index: index}
			}
			r.ports[index].link = link
			active = append(active, r.ports[index])
		}
	}
	for index, p := range r.ports {
		if !slices.Contains(active, p) {
			p.stop()
			r.withdraw(p)
			r.kernel.forget(index)
			delete(r.ports, index)
		}
	}
	routes := slices.Clone(network.Routes)
	var machine []netip.Addr
	var anyWaiting bool
	for _, p := range active {
		r.syncPort(ctx, p, hostname, &routes)
		for _, prefix := range p.usable {
			machine = append(machine, prefix.Addr())
		}
		waiting, _ := p.waiting()
		anyWaiting = anyWaiting || waiting
	}
	for _, p := range active {
		r.respond(p, hostname, machine)
	}
	for _, route := range routes {
		if !anyWaiting {
			r.faults = append(r.faults, fmt.Sprintf("The route to %s is not in use: its gateway %s is not in any of this machine's networks.", route.To, route.Via))
		}
	}
	return active
}

func (r *reconciler) writeResolvConf(text string) {
	if file := r.ResolvConf; text != r.resolver &&
		r.check(renameio.WriteFile(file, []byte(text), 0o644, renameio.WithTempDir(filepath.Dir(file)), renameio.IgnoreUmask()), "write %s", file) {
		r.resolver = text
	}
}

func (r *reconciler) logChanges(seen report) {
	if !slices.Equal(seen.addresses, r.last.addresses) {
		r.Log.Info("the machine's addresses changed", "addresses", seen.addresses)
	}
	if len(r.faults) > 0 && !slices.Equal(seen.problems, r.last.problems) {
		r.Log.Warn("the network is not as configured", "cause", strings.Join(r.faults, " "))
	}
	r.last = seen
}

func (r *reconciler) stop() {
	for _, p := range r.ports {
		p.stop()
	}
}
