//go:build linux

package bidder

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/internal/sleep"
)

const (
	// bidKept leaves time for an accept that came at the last moment.
	bidKept = market.BidOpen + time.Hour
	// sweptAMinute keeps up with the default number of bids a day, and leaves a PDS's rate limit room for trade.
	sweptAMinute = 15
	// bidShares keeps one requester from using up the bids of all.
	bidShares = 4
)

var errTooManyBids = errors.New("too many bids of the last day were not accepted")

// An openBid is one that has led to no deal. It is in the ledger before its records are in the repo, and until they are gone.
type openBid struct {
	Requester string    `json:"requester"`
	MadeAt    time.Time `json:"madeAt"`
}

// countBid notes a bid that is about to be published, or returns errTooManyBids.
func (b *Bidder) countBid(ctx context.Context, key, requester string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	var all, own int64
	for other, bid := range b.bids {
		if other == key {
			continue
		}
		if all++; bid.Requester == requester {
			own++
		}
	}
	if all >= b.terms.maxBids {
		return fmt.Errorf("%w: sell.maxBids is %d", errTooManyBids, b.terms.maxBids)
	}
	if own*bidShares >= b.terms.maxBids {
		return fmt.Errorf("%w: this requester has had %d, its share of sell.maxBids", errTooManyBids, own)
	}
	bid := openBid{Requester: requester, MadeAt: b.Steady()}
	if err := b.Ledger.Write(ctx, map[string]any{bidPrefix + key: bid}); err != nil {
		return err
	}
	b.bids[key] = bid
	return nil
}

func (b *Bidder) keepSweeping(ctx context.Context) {
	for alive := true; alive; alive = sleep.For(ctx, time.Minute) {
		b.Report("bids", b.sweep(ctx))
	}
}

// sweep deletes some of the bids that can no longer be accepted.
func (b *Bidder) sweep(ctx context.Context) error {
	for _, key := range b.lapsedBids() {
		err := errors.Join(b.Delete(ctx, market.BidNSID, key), b.Delete(ctx, market.FreeNSID, key+priceSuffix), b.Delete(ctx, market.ConfigNSID, key+configSuffix))
		if err == nil {
			err = b.Ledger.Write(ctx, map[string]any{bidPrefix + key: nil})
		}
		if err != nil {
			return fmt.Errorf("delete an expired bid: %w", err)
		}
		b.mu.Lock()
		delete(b.bids, key)
		b.mu.Unlock()
	}
	return nil
}

func (b *Bidder) lapsedBids() (keys []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := b.Steady()
	for key, bid := range b.bids {
		if len(keys) < sweptAMinute && now.Sub(bid.MadeAt) > bidKept {
			keys = append(keys, key)
		}
	}
	return keys
}
