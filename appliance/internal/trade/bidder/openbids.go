//go:build linux

package bidder

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/components/atproto"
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
	// bidPoints is what a PDS charges for writing and deleting the three records of a bid.
	bidPoints = 3 * (atproto.PutPoints + atproto.DeletePoints)
)

var errTooManyBids = errors.New("too many bids of the last day were not accepted")

// An openBid is one that has led to no deal. It is in the ledger before its records are in the repo, and until they are gone.
type openBid struct {
	Requester string    `json:"requester"`
	MadeAt    time.Time `json:"madeAt"`
	// published is true once this process has written the bid.
	published bool
}

// recallBids tells a new process what the bids in the ledger have cost, and who may accept one.
func (b *Bidder) recallBids() {
	var times []time.Time
	for _, bid := range b.bids {
		times = append(times, bid.MadeAt)
		b.Peers.Welcome(bid.Requester)
	}
	b.RecallPoints(bidPoints, times)
}

// hasBid reports whether the bid of a key is in the repo. It asks the PDS only about one that was begun and may not have been finished.
func (b *Bidder) hasBid(ctx context.Context, key string) (bool, error) {
	b.mu.Lock()
	bid, begun := b.bids[key]
	done := bid.published || b.anyDeal(func(d deal) bool { return d.Bid.URI.Key() == key })
	b.mu.Unlock()
	if done || !begun {
		return done, nil
	}
	_, err := b.Own(ctx, market.BidNSID, key, nil)
	if errors.Is(err, atproto.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

func (b *Bidder) notePublished(key string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if bid, ok := b.bids[key]; ok {
		bid.published = true
		b.bids[key] = bid
	}
}

// bidFor returns the requester that the open bid of a key was made for, or "".
func (b *Bidder) bidFor(key string) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.bids[key].Requester
}

// mayAccept reports whether a requester has an open bid.
func (b *Bidder) mayAccept(requester string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, bid := range b.bids {
		if bid.Requester == requester {
			return true
		}
	}
	return false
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
	bid := openBid{Requester: requester, MadeAt: b.SafeNow()}
	if err := b.Ledger.Write(ctx, map[string]any{bidPrefix + key: bid}); err != nil {
		return err
	}
	b.bids[key] = bid
	return nil
}

func (b *Bidder) keepSweeping(ctx context.Context) {
	for alive := true; alive; alive = sleep.For(ctx, time.Minute) {
		// What a limit holds back is deleted later.
		if err := b.sweep(atproto.Optional(ctx)); atproto.HeldBack(err) == nil {
			b.Report("bids", err)
		}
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
	now := b.SafeNow()
	for key, bid := range b.bids {
		if len(keys) < sweptAMinute && now.Sub(bid.MadeAt) > bidKept {
			keys = append(keys, key)
		}
	}
	return keys
}
