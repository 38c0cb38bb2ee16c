//go:build linux

package bidder

import (
	"context"
	"maps"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/internal/sleep"
)

// concerns keeps every RFP, and of other records those that refer to this bidder's. One without a value is judged by its author.
func (b *Bidder) concerns(record atproto.Record) bool {
	var refs struct{ RFP, Bid, Receipt atproto.Ref }
	switch author, collection := record.URI.Repo(), record.URI.Collection(); {
	case collection == market.RFPNSID:
		return !b.Spec.Suspend
	case collection == market.AcceptNSID && record.Value == nil:
		return b.Peers.Familiar(author)
	case collection == market.EventNSID && record.Value == nil:
		return b.hasDeal(func(d deal) bool { return d.requester() == author && d.End == nil && !d.Closed })
	case collection == market.AcceptNSID:
		return record.Value.Decode(&refs) == nil && refs.Bid.URI == market.BidURI(b.DID, refs.RFP) && b.bidFor(refs.Bid.URI.Key()) == author
	case collection == market.EventNSID && record.Value.Decode(&refs) == nil:
		d, ok := b.deal(dealID(refs.Receipt.URI))
		return ok && d.requester() == author
	}
	return false
}

func (b *Bidder) hear(ctx context.Context, record atproto.Record) (err error) {
	// A hint without a value is mostly about another bidder, and that is no mistake of its author's.
	if record.Value == nil && record.URI.Collection() != market.RFPNSID {
		if record, err = b.Read(atproto.Ordinary(ctx), record.URI, nil); err != nil || !b.concerns(record) {
			return err
		}
	}
	switch record.URI.Collection() {
	case market.RFPNSID:
		_, err = b.consider(ctx, record.Ref())
	case market.AcceptNSID:
		_, err = b.admit(ctx, record.Ref())
	default:
		err = b.takeEvent(ctx, record)
	}
	return err
}

// missed asks for a look at the requesters' repos. A lost request or accept needs none, since its requester gives it up.
func (b *Bidder) missed() {
	select {
	case b.gaps <- struct{}{}:
	default:
	}
}

// keepCatchingUp finds the releases that the streams have not brought, at most once a minute.
func (b *Bidder) keepCatchingUp(ctx context.Context) {
	for alive := true; alive; alive = sleep.For(ctx, market.HeartbeatEvery) {
		select {
		case <-ctx.Done():
			return
		case <-b.gaps:
		}
		b.mu.Lock()
		deals := maps.Clone(b.deals)
		b.mu.Unlock()
		for _, d := range deals {
			if d.End == nil && d.Receipt.URI != "" && !atproto.Final(b.takeWaitingRelease(ctx, d)) {
				b.missed()
			}
		}
	}
}
