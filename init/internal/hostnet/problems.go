package hostnet

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/init/internal/hostnet/internal/dhcp"
)

// diagnose says why the machine lacks an address that it should have. By default, one card that works is enough.
func diagnose(links []netconfig.Link, isDefault bool, cards []card, indexes map[string][]int, ports []*port) (problems []string) {
	if len(cards) == 0 {
		return []string{"No network card was found. Attach one that Berth has a driver for."}
	}
	online := slices.ContainsFunc(ports, func(p *port) bool {
		return p.carrier && p.has(func(a netip.Addr) bool { return !a.IsLinkLocalUnicast() && (a.Is4() || !isDefault) })
	})
	// With no address at all, even an optional link is worth a word.
	for _, link := range links {
		if link.IsCard() && len(indexes[link.ID]) == 0 && (!link.Optional || !online) {
			problems = append(problems, fmt.Sprintf("No card matches %q in network-config. This machine has %s.", link.ID, describe(cards)))
		}
	}
	var unplugged, unanswered []string
	for _, p := range ports {
		waiting, err := p.waiting()
		switch {
		case p.link.Optional && online:
		case !p.carrier && p.link.VLAN == nil:
			unplugged = append(unplugged, p.name)
		case !p.carrier || !waiting:
		case err == nil || errors.Is(err, dhcp.ErrNoAnswer):
			unanswered = append(unanswered, p.name)
		default:
			problems = append(problems, fmt.Sprintf("%s has no address: %v.", p.name, err))
		}
	}
	if len(unanswered) > 0 {
		problems = append(problems, fmt.Sprintf(
			"No DHCP server answers on %s. Berth keeps asking; a static address goes in network-config.", strings.Join(unanswered, ", ")))
	}
	if len(unplugged) > 0 && (!isDefault || len(problems) == 0) {
		problems = append(problems, fmt.Sprintf("There is no link on %s. Check the cable and the switch.", strings.Join(unplugged, ", ")))
	}
	return problems
}

func describe(cards []card) string {
	var texts []string
	for _, c := range cards {
		texts = append(texts, fmt.Sprintf("%s (%s)", c.names[0], c.mac))
	}
	return strings.Join(texts, ", ")
}
