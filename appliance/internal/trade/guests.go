//go:build linux

package trade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/netns"
)

// Guests are the VMs that the bidders of this machine have sold.
type Guests struct {
	registry *Registry
	dir      string
	host     *qemu.Host
	machine  *bidder.Machine

	// configuring guards settings, which has each bidder's share of the settings that apply to all guests.
	configuring sync.Mutex
	settings    map[types.UID]qemu.Settings
}

// OpenGuests adopts the guests that are still running. It sets the Handler and Changed of options. size is the machine's.
func OpenGuests(registry *Registry, options qemu.Options, size api.Capacity) (g *Guests, err error) {
	g = &Guests{registry: registry, dir: options.Dir, settings: map[types.UID]qemu.Settings{}}
	options.Handler, options.Changed = g.tokenHandler, g.notifyBidders
	if g.host, err = qemu.Open(options); err != nil {
		return nil, err
	}
	g.machine = bidder.NewMachine(g.host, size)
	return g, nil
}

// Close stops the guests, which the next daemon starts again. The bidders must have stopped.
func (g *Guests) Close() error { return g.host.Close() }

func (g *Guests) notifyBidders(id string) {
	for _, in := range g.registry.List() {
		if in.bidder != nil {
			in.bidder.Wake(id)
		}
	}
}

// tokenHandler passes a guest's request for a workload token to the bidder that sold the guest.
func (g *Guests) tokenHandler(id string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !slices.ContainsFunc(g.registry.List(), func(in *instance) bool { return in.bidder != nil && in.bidder.ServeToken(id, w, r) }) {
			http.Error(w, "the bidder is not running: try again", http.StatusServiceUnavailable)
		}
	})
}

// GuestLog returns the file with the serial output of the one guest whose id starts with a prefix.
func (g *Guests) GuestLog(prefix string) (path string, ok bool) {
	found := slices.DeleteFunc(g.host.List(), func(guest qemu.Status) bool { return !strings.HasPrefix(guest.ID, prefix) })
	if len(found) != 1 {
		return "", false
	}
	return g.host.ConsoleFile(found[0].ID), true
}

// EndGuests destroys every guest with its disk, and returns their number. Their bidders report that as the host's reboot.
func (g *Guests) EndGuests() (count int, err error) {
	for _, guest := range g.host.List() {
		if guest.End == nil {
			count, err = count+1, errors.Join(err, g.host.Destroy(guest.ID))
			g.notifyBidders(guest.ID)
		}
	}
	return count, err
}

// Alerts has a line for each guest that should run and does not.
func (g *Guests) Alerts() (alerts []string) {
	for _, guest := range g.host.List() {
		if alert := guestAlert(guest, filepath.Join(g.dir, guest.ID)); alert != "" {
			alerts = append(alerts, fmt.Sprintf("guest %.8s %s", guest.ID, alert))
		}
	}
	return alerts
}

func guestAlert(guest qemu.Status, dir string) string {
	switch end := guest.End; {
	case end != nil && end.Reason == qemu.PoweredOff:
	case end != nil:
		return fmt.Sprintf("cannot run again and has ended (%s): %s. Its files stay in %s until its contract would have ended", end.Reason, end.Detail, dir)
	case guest.State == qemu.Paused:
		return "is paused because the host's disk is nearly full, and goes on when there is room"
	case guest.State == qemu.Stopped:
		return "is stopped, and waits to be started again"
	}
	return ""
}

// configure sets or, with nil, removes one bidder's share of the settings that all guests on the machine have.
func (g *Guests) configure(ctx context.Context, uid types.UID, settings *qemu.Settings) (qemu.Acceleration, error) {
	g.configuring.Lock()
	defer g.configuring.Unlock()
	shares := maps.Clone(g.settings)
	if delete(shares, uid); settings != nil {
		shares[uid] = *settings
	}
	merged, err := mergeSettings(slices.Collect(maps.Values(shares)))
	if err != nil {
		return qemu.Acceleration{}, err
	}
	g.settings = shares
	return g.host.Configure(ctx, merged)
}

// guestSettings opens the fence to the configured market's hosts, and to the relay that a guest's link needs.
func guestSettings(spec api.MarketBidderSpec, node *link.Node) qemu.Settings {
	network := qemu.Network{Hosts: map[string]netip.Addr{}, Bandwidth: spec.Sell.BandwidthMbit * 1e6, Mail: spec.Sell.AllowMail}
	for host, target := range spec.Network.Hosts {
		name, _, _ := strings.Cut(strings.ToLower(host), ":")
		if address, err := netip.ParseAddrPort(target); err == nil && address.Addr().Is4() && name != "localhost" {
			network.Openings, network.Hosts[name] = append(network.Openings, address), address.Addr()
		}
	}
	if relay := cmp.Or(marketRelay(spec.Network), node.Ticket().Relay); relay != nil {
		network.Openings = append(network.Openings, relay.Addrs...)
	} else {
		own := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), node.Port())
		network.Openings, network.Hosts[link.GuestRelayHost] = append(network.Openings, own), own.Addr()
	}
	return qemu.Settings{ImageURL: spec.Sell.Image.URL, ImageSHA256: spec.Sell.Image.SHA256, Network: network}
}

// marketRelay returns the machine of the private market that a bidder has joined, or nil.
func marketRelay(access api.MarketAccess) *link.Peer {
	ticket, err := link.ParseTicket(access.LinkRelay)
	if err != nil {
		return nil
	}
	return &ticket.Peer
}

// sponsor returns what gives each of a bidder's guests a link. Without a relay, that link ends at this machine's own port.
// If requesters cannot be expected to reach that, their user data is told to use iroh.
func sponsor(spec api.MarketAppSpec, node *link.Node) func(time.Time) ([]qemu.File, error) {
	return func(until time.Time) ([]qemu.File, error) {
		relay := marketRelay(spec.Network)
		grant, err := node.SponsorAt(relay, until)
		files, own := []qemu.File{{Path: link.GrantFile, Mode: 0o600, Content: grant}}, node.Ticket()
		public := slices.ContainsFunc(own.Addrs, func(addr netip.AddrPort) bool { return netns.IsPublic(addr.Addr()) })
		if cmp.Or(relay, own.Relay) == nil && (spec.Endpoint.Iroh || !public && len(spec.Network.Hosts) == 0) {
			files = append(files, qemu.File{Path: link.PrivateFile, Mode: 0o644})
		}
		return files, err
	}
}

// mergeSettings gives every opening, and the strictest caps.
func mergeSettings(shares []qemu.Settings) (merged qemu.Settings, err error) {
	network := qemu.Network{Hosts: map[string]netip.Addr{}, Mail: len(shares) > 0}
	for _, share := range shares {
		if merged.ImageURL, merged.ImageSHA256 = share.ImageURL, share.ImageSHA256; share.ImageSHA256 != shares[0].ImageSHA256 {
			return merged, errors.New("another bidder on this machine has another guest image: give all the same")
		}
		network.Openings = append(network.Openings, share.Network.Openings...)
		maps.Copy(network.Hosts, share.Network.Hosts)
		network.Mail = network.Mail && share.Network.Mail
		if limit := share.Network.Bandwidth; limit > 0 {
			network.Bandwidth = min(cmp.Or(network.Bandwidth, limit), limit)
		}
	}
	slices.SortFunc(network.Openings, netip.AddrPort.Compare)
	network.Openings = slices.Compact(network.Openings)
	merged.Network = network
	return merged, nil
}
