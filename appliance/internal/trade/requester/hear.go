//go:build linux

package requester

import (
	"context"
	"slices"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// concerned returns the contract that a record of a stream is about, or nil.
func (r *Requester) concerned(record atproto.Record) *api.ComputeContract {
	var refs struct{ RFP, Receipt atproto.Ref }
	switch collection := record.URI.Collection(); {
	case collection == market.ReceiptNSID:
		return r.withReceipt(record.URI)
	case collection != market.BidNSID && collection != market.EventNSID:
		return nil
	case record.Value == nil:
		return r.find(func(c *api.ComputeContract) bool { return hasKeyOf(c, record.URI) })
	case record.Value.Decode(&refs) != nil:
		return nil
	case collection == market.BidNSID:
		return r.withRFP(refs.RFP.URI)
	case record.URI.Repo() != refs.Receipt.URI.Repo():
		return nil
	}
	return r.withReceipt(refs.Receipt.URI)
}

// hasKeyOf reports whether a bid's or an event's key is one that is derived from a contract. That takes no read of the record.
func hasKeyOf(c *api.ComputeContract, uri atproto.URI) bool {
	contract := c.Status.Contract
	if uri.Collection() == market.BidNSID {
		return contract.RFP.URI != "" && uri == market.BidURI(uri.Repo(), ref(contract.RFP))
	}
	kinds := []string{market.OnNetworkNSID, market.HostKeysNSID, market.TerminatedNSID}
	return uri.Repo() == contract.Winner && slices.ContainsFunc(kinds, func(nsid string) bool {
		_, key := market.EventKeys(nsid, receiptURI(c))
		return key == uri.Key()
	})
}

func (r *Requester) concerns(record atproto.Record) bool { return r.concerned(record) != nil }

func (r *Requester) hear(ctx context.Context, record atproto.Record) error {
	switch record.URI.Collection() {
	case market.BidNSID:
		return r.hearBid(ctx, record)
	case market.EventNSID:
		return r.takeEvent(ctx, record)
	}
	if c := r.concerned(record); c != nil {
		r.wake(c.Name)
	}
	return nil
}

// hearBid takes a bid that anyone may have sent. If a limit holds it back, the auction still finds the bids of those whom it asked.
func (r *Requester) hearBid(ctx context.Context, record atproto.Record) error {
	if r.Peers.Familiar(record.URI.Repo()) {
		return r.takeBid(atproto.Optional(ctx), record)
	}
	return r.takeBid(atproto.ForStranger(ctx), record)
}
