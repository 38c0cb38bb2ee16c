//go:build linux

package trade

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/qemu"
)

func (m *Market) reconcileBidder(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	b := new(api.MarketBidder)
	o := object{Object: b, kind: api.KindBidder, spec: &b.Spec.MarketAppSpec, status: &b.Status.MarketAppStatus, waker: &m.bidders}
	o.start = func(ctx context.Context, in *instance, progress func(string) error) error {
		if err := m.machine.Check(b.Spec.Sell); err != nil {
			return err
		}
		node, err := m.Endpoints.Link(ctx)
		if err != nil {
			return err
		}
		if b.DeletionTimestamp == nil && (b.Status.Phase != api.AppPending || b.Status.ObservedGeneration != b.Generation) {
			if err := progress("preparing the guest image and the accelerator, and logging in"); err != nil {
				return err
			}
		}
		// A bidder that only sees its deals out needs no image.
		if err := m.configure(ctx, b.UID, new(guestSettings(b.Spec, node))); err != nil && !b.Spec.Suspend && b.DeletionTimestamp == nil {
			return err
		}
		options, keys, err := m.join(ctx, in, o)
		if err != nil {
			return err
		}
		in.bidder, err = bidder.Start(ctx, bidder.Options{Options: options, Sale: b.Spec.Sell, Machine: m.machine, WorkloadKey: keys.workload, Sponsor: node.Sponsor})
		if err == nil {
			in.App = in.bidder.App
			in.site.Serve(in.bidder.Handler)
		}
		return err
	}
	o.describe = func(in *instance) {
		if in != nil {
			in.bidder.Describe(&b.Status)
		}
	}
	o.retire = func(ctx context.Context, in *instance) (int, error) {
		if in == nil {
			return 0, nil
		}
		return in.bidder.Retire(ctx)
	}
	o.forget = func(ctx context.Context) error {
		if err := bidder.Abandon(ctx, m.ledgers.Of(string(b.UID)), m.machine); err != nil {
			return err
		}
		// The fence is closed first. What may fail after that is the search for an image, which no one needs here.
		_ = m.configure(ctx, b.UID, nil)
		return nil
	}
	return m.reconcileApp(ctx, request, o)
}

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
func (m *Market) configure(ctx context.Context, uid types.UID, settings *qemu.Settings) error {
	m.configuring.Lock()
	defer m.configuring.Unlock()
	shares := maps.Clone(m.settings)
	if delete(shares, uid); settings != nil {
		shares[uid] = *settings
	}
	merged, err := mergeSettings(slices.Collect(maps.Values(shares)))
	if err == nil {
		m.settings = shares
		_, err = m.guests.Configure(ctx, merged)
	}
	return err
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
