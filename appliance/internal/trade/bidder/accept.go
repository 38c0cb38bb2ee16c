//go:build linux

package bidder

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// receiptTimeout is how long submitAccept waits to put the receipt into its answer.
const receiptTimeout = 10 * time.Second

func (b *Bidder) submitAccept(ctx context.Context, caller string, input market.AcceptInput) (market.AcceptOutput, error) {
	if err := market.CheckAuthor(caller, input.URI); err != nil {
		return market.AcceptOutput{}, err
	}
	d, err := app.Do(ctx, b.App, func(ctx context.Context) (deal, error) { return b.admit(ctx, atproto.Ref(input)) })
	if err != nil {
		return market.AcceptOutput{}, err
	}
	b.mu.Lock()
	t := b.tenders[d.ID]
	b.mu.Unlock()
	if t != nil {
		select {
		case <-t.receipted:
		case <-ctx.Done():
		case <-time.After(receiptTimeout):
		}
	}
	d, _ = b.deal(d.ID)
	return market.AcceptOutput{OK: true, ID: d.ID, AcceptInput: input, ReceiptURI: d.Receipt.URI, ReceiptCID: d.Receipt.CID, SubmitEvent: b.Service()}, nil
}

// admit turns an accept into a deal. A refusal is stored like a deal: the requester acts on it, so the same accept,
// heard again from the firehose when there is room, must not boot a guest that no one waits for.
func (b *Bidder) admit(ctx context.Context, ref atproto.Ref) (deal, error) {
	id := dealID(market.ReceiptURI(b.DID, ref))
	if d, ok := b.deal(id); ok {
		return d, d.refusal()
	}
	d := deal{ID: id, Accept: ref, AcceptedAt: b.Now()}
	if !b.mayAccept(d.requester()) {
		if err := b.screen(ctx, d.requester()); errors.Is(err, trust.ErrDenied) {
			return deal{}, errPolicy()
		} else if err != nil {
			return deal{}, err
		}
	}
	err := b.Peers.Serve(ctx, d.requester(), func(ctx context.Context) (_ bool, err error) {
		d, err = b.decideOn(ctx, d)
		return true, err
	})
	if err != nil {
		return deal{}, err
	}
	if d.Declined != nil {
		b.decline(ref.URI, d.Declined.Kind, d.Declined.Reason)
	}
	return d, d.refusal()
}

// decideOn returns the deal as it is stored.
func (b *Bidder) decideOn(ctx context.Context, d deal) (deal, error) {
	r, err := b.verifyAccept(ctx, &d)
	if err != nil {
		return d, err
	}
	if d.Order, d.Declined, err = b.judge(ctx, r); err != nil {
		return d, err
	}
	// The last of the write points are for the contracts that exist.
	if held := b.CheckPoints(atproto.Ordinary(ctx)); held != nil && d.Declined == nil {
		d.Declined = &market.Declined{Kind: market.DeclinedCapacity, Reason: held.Error()}
	}
	return b.reserve(ctx, d)
}

func errPolicy() error { return xrpc.Forbidden("the bidder's policy does not allow this contract") }

// verifyAccept checks the chain from the accept to the VM, and copies it into the deal.
func (b *Bidder) verifyAccept(ctx context.Context, d *deal) (r request, err error) {
	var accept market.Accept
	var bid market.Bid
	if d.Papers.Accept, err = b.FetchSigned(ctx, d.Accept, market.AcceptNSID, &accept); err != nil {
		return r, err
	}
	switch {
	case accept.RFP.URI.Repo() != d.requester():
		return r, xrpc.Forbidden("only the author of an RFP may accept a bid on it")
	case accept.Bid.URI != market.BidURI(b.DID, accept.RFP):
		return r, atproto.Invalid("the accept does not name this bidder's bid on its RFP")
	case accept.CreatedAt != "" && !recent(accept.CreatedAt, "", market.ReceiptWithin+clockSlack, b.Now()):
		return r, atproto.Invalid("the accept is too old: its requester waits %s for a receipt", market.ReceiptWithin)
	}
	if _, err := b.Fetch(ctx, accept.Bid, market.BidNSID, &bid); err != nil {
		return r, err
	}
	if !recent(bid.CreatedAt, "", market.BidOpen, b.Now()) {
		return r, atproto.Invalid("the bid has expired: it could be accepted for %s", market.BidOpen)
	}
	if d.Papers.Config, err = b.Fetch(ctx, bid.Config, market.ConfigNSID, nil); err != nil {
		return r, err
	}
	r, err = b.fetchRequest(ctx, accept.RFP)
	d.RFP, d.Bid, d.SubmitEvent, d.Papers.VM = accept.RFP, accept.Bid, accept.Callback(), r.record
	return r, err
}

// reserve is the one place where capacity is sold.
func (b *Bidder) reserve(ctx context.Context, d deal) (deal, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if earlier, ok := b.deals[d.ID]; ok {
		return earlier, nil
	}
	for _, other := range b.deals {
		if other.Bid == d.Bid {
			return d, atproto.Invalid("the bid was already accepted by %s", other.Accept.URI)
		}
	}
	if d.Declined == nil && b.Spec.Suspend {
		d.Declined = &market.Declined{Kind: declinedSuspended, Reason: "the bidder is suspended"}
	}
	if d.Declined == nil {
		if err := b.machine.reserve(d.ID, d.Order.Capacity, func(all load) error { return b.room(d.Order.Capacity, all, d.requester()) }); err != nil {
			d.Declined = &market.Declined{Kind: market.DeclinedCapacity, Reason: err.Error()}
		}
	}
	if d.Declined != nil {
		d.close()
	}
	if err := b.store(ctx, d); err != nil {
		b.machine.release(d.ID)
		return d, err
	}
	b.tend(d)
	return d, nil
}

func (d deal) refusal() error {
	switch {
	case d.Declined == nil && d.Closed && d.Receipt.URI == "":
		return atproto.Invalid("the accept has expired")
	case d.Declined == nil:
		return nil
	case d.Declined.Kind == declinedPolicy:
		return errPolicy()
	case d.Declined.Kind == market.DeclinedUnservable:
		return atproto.Invalid("%s", d.Declined.Reason)
	}
	return refusal.Named(http.StatusConflict, "CapacityExceeded", "%s", d.Declined.Reason)
}

// takeEvent ends a deal whose requester says so. The record's value is not verified.
func (b *Bidder) takeEvent(ctx context.Context, record atproto.Record) error {
	author := record.URI.Repo()
	var event market.Event
	// A requester may remove its records once it is answered, and still repeat the call.
	if record.Value.Decode(&event) == nil {
		if d, ok := b.deal(dealID(event.Receipt.URI)); ok && d.End != nil && d.requester() == author {
			return nil
		}
	}
	if !b.hasDeal(func(d deal) bool { return d.requester() == author }) {
		return xrpc.Forbidden("%s is no party to a contract of this bidder's", author)
	}
	return b.Peers.Serve(ctx, author, func(ctx context.Context) (bool, error) { return b.takeRelease(ctx, record.Ref()) })
}

// takeRelease reports whether an event has ended a deal.
func (b *Bidder) takeRelease(ctx context.Context, ref atproto.Ref) (bool, error) {
	var event market.Event
	if _, err := b.FetchSigned(ctx, ref, market.EventNSID, &event); err != nil {
		return false, err
	}
	author := ref.URI.Repo()
	d, ok := b.deal(dealID(event.Receipt.URI))
	switch {
	case !ok || d.Declined != nil || event.Receipt.URI != market.ReceiptURI(b.DID, d.Accept):
		return false, atproto.Invalid("the event names no receipt of this bidder's")
	case d.requester() != author:
		return false, xrpc.Forbidden("%s is no party to this contract", author)
	case d.Receipt.CID != "" && d.Receipt.CID != event.Receipt.CID:
		return false, atproto.Invalid("the event names another version of the receipt")
	case event.Payload.URI.Collection() != market.DeleteNSID || d.End != nil:
		return false, nil
	}
	if _, err := b.FetchPayload(ctx, author, event); err != nil {
		return false, err
	}
	return true, b.end(ctx, d.ID, ending{Reason: market.ReasonDeleted, Request: event.Payload})
}
