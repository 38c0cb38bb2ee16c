//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// adopt holds a guest that this account rented before. A failure leaves that guest alone.
func (p *progress) adopt(ctx context.Context) error {
	found, err := p.inspect(ctx, atproto.URI(p.c.Spec.Adopt))
	if !atproto.Settled(err) {
		return err
	} else if err != nil {
		return p.fail(api.OutcomeReceiptInvalid, "the guest cannot be adopted: %v", err)
	}
	p.status.Phase, *p.contract = api.ContractRequesting, found
	return nil
}

func (p *progress) inspect(ctx context.Context, uri atproto.URI) (found api.Contract, err error) {
	var receipt market.Receipt
	record, err := p.r.Read(ctx, uri, &receipt)
	if err != nil {
		return found, err
	}
	if uri.Collection() != market.ReceiptNSID || receipt.Accept.URI.Repo() != p.r.DID || receipt.Bid.URI.Repo() != uri.Repo() {
		return found, atproto.Invalid("%s is not a bidder's receipt for %s", uri, p.r.DID)
	}
	if other := p.r.withReceipt(uri); other != nil {
		return found, atproto.Invalid("it belongs to the contract %s", other.Name)
	}
	if err := p.checkReceipt(ctx, record, receipt.Accept); err != nil {
		return found, err
	}
	for nsid, author := range map[string]string{market.DeleteNSID: p.r.DID, market.TerminatedNSID: uri.Repo()} {
		_, key := market.EventKeys(nsid, uri)
		if _, err := p.r.Read(ctx, atproto.NewURI(author, market.EventNSID, key), nil); err == nil {
			return found, atproto.Invalid("its contract has ended")
		} else if !errors.Is(err, atproto.ErrNotFound) {
			return found, err
		}
	}
	found = api.Contract{
		RFP: stored(receipt.RFP), Bid: stored(receipt.Bid), Accept: stored(receipt.Accept), Receipt: stored(record.Ref()),
		Winner: uri.Repo(), StartedAt: p.stamp(), ReceiptAt: p.stamp(),
	}
	if p.c.Spec.Release {
		return found, nil
	}
	for _, nsid := range []string{market.HostKeysNSID, market.OnNetworkNSID} {
		heard, err := p.r.readNews(ctx, record.Ref(), nsid)
		if err != nil {
			return found, fmt.Errorf("the guest has not reported: %w", err)
		}
		found.HostKeys, found.VMAddress = append(found.HostKeys, heard.HostKeys...), heard.Address
	}
	return found, nil
}
