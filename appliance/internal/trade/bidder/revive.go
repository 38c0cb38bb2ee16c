//go:build linux

package bidder

import (
	"context"
	"errors"
	"time"

	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// releasePatience bounds the look for a release, since a requester's PDS that is away must not keep its guest down.
const releasePatience = 10 * time.Second

// revive starts a stopped guest again, unless its requester has released it while the bidder was away.
func (b *Bidder) revive(ctx context.Context, d deal) error {
	if err := b.takeWaitingRelease(ctx, d); err != nil && !errors.Is(err, atproto.ErrNotFound) {
		b.Log.Info("could not check whether a stopped guest was released", "guest", d.ID, "err", err)
	}
	if d, _ := b.deal(d.ID); d.End != nil {
		return nil
	}
	return b.machine.Revive(ctx, d.ID)
}

func (b *Bidder) takeWaitingRelease(ctx context.Context, d deal) error {
	ctx, cancel := context.WithTimeout(ctx, releasePatience)
	defer cancel()
	_, key := market.EventKeys(market.DeleteNSID, d.Receipt.URI)
	event, err := b.Read(ctx, atproto.NewURI(d.requester(), market.EventNSID, key), nil)
	if err != nil {
		return err
	}
	return b.takeEvent(ctx, event)
}

// ReviveAll starts the stopped guests in the ledger of a bidder that does not run, unless their contracts are over.
func ReviveAll(ctx context.Context, ledger app.Ledger, machine *Machine, now time.Time) error {
	deals, err := app.Load[deal](ctx, ledger, dealPrefix)
	for id, d := range deals {
		if guest, ok := machine.Get(id); ok && d.next(&guest, now) == revive {
			err = errors.Join(err, machine.Revive(ctx, id))
		}
	}
	return err
}
