//go:build linux

package trade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/qemu"
)

// GuestLog returns the file with the serial output of the one guest whose id starts with a prefix.
func (m *Market) GuestLog(prefix string) (path string, ok bool) {
	found := slices.DeleteFunc(m.guests.List(), func(guest qemu.Status) bool { return !strings.HasPrefix(guest.ID, prefix) })
	if len(found) != 1 {
		return "", false
	}
	return m.guests.ConsoleFile(found[0].ID), true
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
	if relay := node.Ticket().Relay; relay != nil {
		network.Openings = append(network.Openings, relay.Addrs...)
	} else {
		own := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), node.Port())
		network.Openings, network.Hosts[link.GuestRelayHost] = append(network.Openings, own), own.Addr()
	}
	return qemu.Settings{ImageURL: spec.Sell.Image.URL, ImageSHA256: spec.Sell.Image.SHA256, Network: network}
}

// configure sets or, with nil, removes one bidder's share of the settings that all guests on the machine have.
func (m *Market) configure(ctx context.Context, uid types.UID, settings *qemu.Settings) (qemu.Acceleration, error) {
	m.configuring.Lock()
	defer m.configuring.Unlock()
	shares := maps.Clone(m.settings)
	if delete(shares, uid); settings != nil {
		shares[uid] = *settings
	}
	merged, err := mergeSettings(slices.Collect(maps.Values(shares)))
	if err != nil {
		return qemu.Acceleration{}, err
	}
	m.settings = shares
	return m.guests.Configure(ctx, merged)
}

// judgeAcceleration returns whether a bidder may sell, and what its operator must know about that.
// An emulated guest is many times as slow as a requester expects, so only a local market sells one unasked.
func judgeAcceleration(b *api.MarketBidder, found qemu.Acceleration) (sells bool, notice string) {
	switch {
	case found.Accelerator != qemu.TCG:
		return true, ""
	case b.Spec.Sell.AllowEmulation || b.Labels[api.NetworkLabel] != "":
		return true, fmt.Sprintf("KVM does not work (%s), so its guests are emulated and slow", found.NoKVM)
	}
	return false, fmt.Sprintf("KVM does not work (%s), so it sells nothing: turn on hardware virtualisation, or set sell.allowEmulation", found.NoKVM)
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
