//go:build linux

package bidder

import (
	"context"
	"maps"
	"strings"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/qemu"
)

// The prefixes of the ledger's keys.
const (
	bidPrefix   = "bid/"
	dealPrefix  = "deal/"
	usagePrefix = "usage/"
)

// A deal is one accept and all that followed from it. Its id is its guest's.
type deal struct {
	ID          string      `json:"id"`
	RFP         atproto.Ref `json:"rfp"`
	Bid         atproto.Ref `json:"bid"`
	Accept      atproto.Ref `json:"accept"`
	SubmitEvent string      `json:"submitEvent,omitempty"`
	Order       order       `json:"order"`
	// Papers are copies, since a requester may delete its records. They are dropped once the guest has them.
	Papers     papers           `json:"papers,omitzero"`
	AcceptedAt time.Time        `json:"acceptedAt"`
	Declined   *market.Declined `json:"declined,omitempty"`
	Receipt    atproto.Ref      `json:"receipt,omitzero"`
	StartedAt  time.Time        `json:"startedAt,omitzero"`
	// Events has the NSID of each published event, with true once its delivery is over.
	Events map[string]bool `json:"events,omitempty"`
	End    *ending         `json:"end,omitempty"`
	// Freed is set once the guest holds no CPU or memory, and Closed once nothing is left to publish.
	Freed  bool `json:"freed,omitempty"`
	Closed bool `json:"closed,omitempty"`
}

type papers struct {
	Accept atproto.Record `json:"accept"`
	VM     atproto.Record `json:"vm"`
	Config atproto.Record `json:"config"`
}

type ending struct {
	Reason  string      `json:"reason"`
	At      time.Time   `json:"at"`
	Request atproto.Ref `json:"request,omitzero"`
}

func dealID(receipt atproto.URI) string { return strings.TrimPrefix(receipt.Key(), "receipt-") }

func (d deal) requester() string { return d.Accept.URI.Repo() }

// lastMoment is when the guest ends at the latest.
func (d deal) lastMoment() time.Time { return d.Order.ExpiresAt.Add(market.Grace) }

// keepsDisk reports whether the deal has ended only because its guest cannot return. Its requester has not agreed to lose the disk.
func (d deal) keepsDisk(guest *qemu.Status) bool {
	return guest != nil && guest.End != nil && guest.End.Reason != qemu.PoweredOff && d.End.Reason == string(guest.End.Reason)
}

func (d *deal) close() { d.Freed, d.Closed, d.Papers = true, true, papers{} }

// seconds is how long the guest has run. A running one counts whole minutes, so that the status rests in between.
func (d deal) seconds(now time.Time) int64 {
	if d.End == nil {
		return int64(now.Sub(d.StartedAt).Truncate(time.Minute).Seconds())
	}
	return int64(max(d.End.At.Sub(d.StartedAt), 0).Seconds())
}

type step int

const (
	wait step = iota
	noteEnd
	destroy
	writeReceipt
	reportEnd
	boot
	revive
	reportAddress
	reportKeys
)

// due returns why a deal must end now, if it must. guest is nil if there is none.
func (d deal) due(guest *qemu.Status, now time.Time) *ending {
	started := !d.StartedAt.IsZero()
	switch {
	case guest != nil && guest.End != nil:
		return &ending{Reason: string(guest.End.Reason), At: guest.End.At}
	case now.After(d.lastMoment()):
		return &ending{Reason: market.ReasonExpired}
	case guest == nil && started:
		return &ending{Reason: market.ReasonHostReboot}
	case guest == nil && now.Sub(d.AcceptedAt) > market.Reservation:
		return &ending{Reason: market.ReasonExpired}
	}
	return nil
}

// next picks a deal's step. The guest goes before the PDS is asked for anything, boots only after the receipt,
// and is not started again if it is due to end.
func (d deal) next(guest *qemu.Status, now time.Time) step {
	_, addressOut := d.Events[market.OnNetworkNSID]
	_, keysOut := d.Events[market.HostKeysNSID]
	switch {
	case d.Closed:
		return wait
	case d.End == nil && d.due(guest, now) != nil:
		return noteEnd
	case d.End != nil && !d.Freed:
		return destroy
	case d.Receipt.URI == "":
		return writeReceipt
	case d.End != nil:
		return reportEnd
	case d.StartedAt.IsZero():
		return boot
	case guest.State == qemu.Stopped:
		return revive
	case len(guest.HostKeys) > 0 && !keysOut:
		return reportKeys
	case guest.Address != "" && !addressOut:
		return reportAddress
	}
	return wait
}

func (b *Bidder) deal(id string) (deal, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	d, ok := b.deals[id]
	return d, ok
}

func (b *Bidder) hasDeal(match func(deal) bool) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.anyDeal(match)
}

// anyDeal needs mu.
func (b *Bidder) anyDeal(match func(deal) bool) bool {
	for _, d := range b.deals {
		if match(d) {
			return true
		}
	}
	return false
}

// room returns why a requester's order does not fit now. It needs mu.
func (b *Bidder) room(wanted api.Capacity, all load, requester string) error {
	var own api.Capacity
	for _, d := range b.deals {
		if !d.Freed && d.requester() == requester {
			own = add(own, d.Order.Capacity)
		}
	}
	if err := b.terms.room(wanted, all, own); err != nil {
		return err
	}
	return b.machine.CheckSpace()
}

// store needs mu.
func (b *Bidder) store(ctx context.Context, d deal) error {
	entries, bid := map[string]any{dealPrefix + d.ID: d}, d.Bid.URI.Key()
	// A receipt refers to its bid, which therefore stays in the repo.
	_, open := b.bids[bid]
	won := open && d.Declined == nil
	if won {
		entries[bidPrefix+bid] = nil
	}
	if err := b.Ledger.Write(ctx, entries); err != nil {
		return err
	}
	if won {
		delete(b.bids, bid)
	}
	if b.deals[d.ID] = d; d.Freed {
		b.machine.release(d.ID)
	}
	b.Changed()
	return nil
}

func (b *Bidder) update(ctx context.Context, id string, change func(*deal)) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	d, ok := b.deals[id]
	if !ok {
		return nil
	}
	// Others hold copies of the deal, which share the map.
	events := map[string]bool{}
	maps.Copy(events, d.Events)
	d.Events = events
	change(&d)
	return b.store(ctx, d)
}

// end records the first reason why a deal ends.
func (b *Bidder) end(ctx context.Context, id string, why ending) error {
	if why.At.IsZero() {
		why.At = b.SafeNow()
	}
	defer b.Wake(id)
	return b.update(ctx, id, func(d *deal) {
		if d.End == nil {
			d.End = &why
		}
	})
}

// prune forgets the closed deals whose bids can no longer be accepted, and keeps the time that they used.
func (b *Bidder) prune(ctx context.Context) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, entries := b.SafeNow(), map[string]any{}
	deals, usage := maps.Clone(b.deals), maps.Clone(b.usage)
	for id, d := range deals {
		if !d.Closed || now.Sub(d.AcceptedAt) <= market.BidOpen || d.End != nil && now.Sub(d.End.At) <= time.Hour {
			continue
		}
		delete(deals, id)
		if entries[dealPrefix+id] = nil; !d.StartedAt.IsZero() {
			usage[d.requester()] += d.seconds(now)
			entries[usagePrefix+d.requester()] = usage[d.requester()]
		}
	}
	if len(entries) == 0 {
		return nil
	}
	err := b.Ledger.Write(ctx, entries)
	if err == nil {
		b.deals, b.usage = deals, usage
	}
	return err
}
