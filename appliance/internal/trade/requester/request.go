//go:build linux

package requester

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
)

const (
	// firstWindow is how long the first RFP collects bids. It doubles twice for later ones.
	firstWindow = 30 * time.Second
	maxRefusals = 3
	// withdrawalGrace is how long a receipt is still looked for after its accept was withdrawn:
	// the bidder may have read the accept just before.
	withdrawalGrace = 20 * time.Second
)

func (p *progress) role() string { return cmp.Or(p.c.Spec.VMName, p.c.Name) }

// standBy takes back a request while the requester is suspended. Its time for bids starts anew afterwards.
func (p *progress) standBy(ctx context.Context) error {
	p.status.Phase, p.status.Bids, p.status.Chosen = api.ContractPending, nil, api.Chosen{}
	p.contract.Bid, p.contract.Winner, p.contract.StartedAt = api.RecordRef{}, "", nil
	p.wait(time.Minute, "the requester is suspended")
	return p.withdraw(ctx)
}

func (p *progress) openRound(context.Context) error {
	now := p.stamp()
	p.status.Phase, p.contract.StartedAt, p.contract.RequestedAt = api.ContractRequesting, cmp.Or(p.contract.StartedAt, now), now
	p.status.Round.Number++
	p.status.Round.Key = syntax.NewTIDFromTime(time.Now(), rand.N[uint](1024)).String()
	p.say("publishing the request")
	return nil
}

func (p *progress) publish(ctx context.Context) error {
	spec, now := p.c.Spec, atproto.Timestamp(p.r.Now())
	origin, boot := originInGuest(p.r.Origin)
	var secretsURL string
	if spec.Secrets {
		if p.r.Origin == "" && p.r.Spec.Endpoint.Iroh {
			return errors.New("the guest could not fetch its secrets until the requester's iroh endpoint is open")
		} else if p.r.Origin == "" {
			return p.fail("", "the guest could not fetch its secrets: give the requester an endpoint")
		}
		if _, err := p.r.bundle(ctx, p.c.Name); errors.Is(err, ErrNoBundle) {
			return p.fail("", "%v", err)
		} else if err != nil {
			return err
		}
		secretsURL = origin + "/xrpc/" + market.GetSecrets + "/" + p.c.Name
	}
	switch {
	case spec.NodeJoin != nil:
		boot = append(boot, nodeCommand(spec.NodeJoin.NodeAgent, origin))
	case spec.Secrets:
		boot = append(boot, sshCommand())
	default:
		boot = [][]string{sshCommand()}
	}
	userData, err := composeUserData(spec.UserData, spec.SSHAuthorizedKeys, secretsURL, p.r.audience(), boot...)
	if err != nil {
		return p.fail("", "%v", err)
	}
	wanted := market.VM{Role: p.role(), UserData: userData, CPUs: &spec.CPUs, Mem: spec.Memory, Disk: spec.Disk, CreatedAt: now}
	if spec.ExpiresAt != nil {
		wanted.ExpiresAt = atproto.Timestamp(spec.ExpiresAt.Time)
	}
	vm, err := p.r.Publish(ctx, market.VMNSID, p.status.Round.Key, wanted)
	if err != nil {
		return err
	}
	rfp, err := p.r.PublishSigned(ctx, market.RFPNSID, p.status.Round.Key, market.RFP{
		Payload: vm.Ref(), Domain: "compute", SubmitBid: p.r.Service(), Endpoints: p.r.Endpoints(), CreatedAt: now,
	})
	p.contract.RFP = stored(rfp.Ref())
	// The last round's bids are void, and its reasons stay until there are new ones.
	for i := range p.status.Bids {
		p.status.Bids[i].Ref = api.RecordRef{}
	}
	return err
}

// withdraw deletes the round's records.
func (p *progress) withdraw(ctx context.Context) error {
	if key := p.status.Round.Key; key != "" {
		if err := errors.Join(p.r.Delete(ctx, market.RFPNSID, key), p.r.Delete(ctx, market.VMNSID, key)); err != nil {
			return err
		}
	}
	p.status.Round.Key, p.contract.RFP = "", api.RecordRef{}
	return nil
}

func (p *progress) collect(ctx context.Context) error {
	t := p.r.auction(p.c.Name).count(p.status.Bids)
	p.status.Bids = t.bids()
	patience := p.left(p.contract.StartedAt, seconds(p.c.Spec.BidTimeoutSec))
	window := min(p.left(p.contract.RequestedAt, firstWindow<<min(p.status.Round.Number-1, 2)), patience)
	if winner, ok := t.winner(window <= 0); ok {
		p.contract.Bid, p.contract.Winner = winner.Ref, winner.Bidder
		p.status.Chosen = api.Chosen{URI: winner.Ref.URI, DID: winner.Bidder, Reason: "bestWithinWindow", Considered: int32(len(t.answers))}
		if winner.free {
			p.status.Chosen.Reason = "firstFree"
		}
		p.say("accepting the bid of %s", winner.Bidder)
		return nil
	}
	why := t.why()
	switch {
	case t.hopeless():
		return p.fail(api.OutcomeNoBids, "no bidder can serve this VM: %s", why)
	case patience <= 0 && t.has(func(a answer) bool { return a.denied }):
		return p.fail(api.OutcomeBidsDenied, "no bid was allowed: %s", why)
	case patience <= 0:
		return p.fail(api.OutcomeNoBids, "no bid came within %s: %s", seconds(p.c.Spec.BidTimeoutSec), why)
	case window <= 0 || t.spent():
		return p.withdraw(ctx)
	}
	p.wait(window, "waiting for bids: %s", why)
	return nil
}

func (p *progress) acceptKey() string {
	return market.AcceptKey(p.c.Name, ref(p.contract.RFP), ref(p.contract.Bid))
}

func (p *progress) accept(ctx context.Context) error {
	// A crash may have left the accept behind, and the bidder may have acted on it.
	record, err := p.r.Own(ctx, market.AcceptNSID, p.acceptKey(), nil)
	if errors.Is(err, atproto.ErrNotFound) {
		if ending(p.c) {
			return p.passOver("", errors.New("the contract is being released"))
		} else if p.r.Spec.Suspend {
			return p.standBy(ctx)
		}
		if err = p.vet(ctx); errors.Is(err, trust.ErrDenied) {
			return p.passOver(api.OutcomePolicyRejected, err)
		} else if err != nil && (atproto.Settled(err) || p.left(p.contract.RequestedAt, market.RFPOpen) <= 0) {
			return p.passOver(api.OutcomeReturned, err)
		} else if err != nil {
			return err
		}
		record, err = p.r.PublishSigned(ctx, market.AcceptNSID, p.acceptKey(), market.Accept{
			RFP: ref(p.contract.RFP), Bid: ref(p.contract.Bid), SubmitEvent: p.r.Service(), Endpoints: p.r.Endpoints(), CreatedAt: atproto.Timestamp(p.r.Now()),
		})
	}
	p.contract.Accept, p.contract.AcceptedAt = stored(record.Ref()), p.stamp()
	p.say("waiting for the receipt of %s", p.contract.Winner)
	return err
}

// vet runs the policy on the winner again: time may have passed since its bid.
func (p *progress) vet(ctx context.Context) error {
	var bid market.Bid
	if _, err := p.r.Fetch(ctx, ref(p.contract.Bid), market.BidNSID, &bid); err != nil {
		return err
	}
	return p.r.allows(ctx, p.c, bid)
}

// passOver gives up the chosen bid, so that the next one is tried.
func (p *progress) passOver(outcome string, cause error) error {
	bid := api.Bid{Bidder: p.contract.Winner, Ref: p.contract.Bid, Reason: api.BidNoReceipt, Refused: app.Brief(cause.Error())}
	if outcome == api.OutcomePolicyRejected {
		bid.Reason = api.BidDenied
	}
	others := slices.DeleteFunc(p.status.Bids, func(known api.Bid) bool { return known.Bidder == bid.Bidder })
	p.status.Bids, p.status.Chosen = append(others[:min(len(others), maxBids-1)], bid), api.Chosen{}
	p.contract.Bid, p.contract.Accept, p.contract.Winner, p.contract.AcceptedAt = api.RecordRef{}, api.RecordRef{}, "", nil
	if ending(p.c) {
		return nil
	}
	if p.status.Round.Refusals++; p.status.Round.Refusals > maxRefusals {
		return p.fail(outcome, "%d accepted bids led to no guest; the last was from %s: %s", p.status.Round.Refusals, bid.Bidder, bid.Refused)
	}
	return nil
}

func (p *progress) awaitReceipt(ctx context.Context) error {
	var pending error
	switch {
	case p.refusal != nil:
	case ending(p.c):
		p.refusal = errors.New("the contract is being released")
	case p.left(p.contract.AcceptedAt, market.ReceiptWithin) <= 0:
		p.refusal = fmt.Errorf("its bid was accepted, and no receipt came within %s", market.ReceiptWithin)
		if p.undelivered != nil {
			p.refusal = fmt.Errorf("%w: %s", p.refusal, p.undelivered.Error())
		}
	default:
		pending = p.submitAccept(ctx)
		if p.undelivered = pending; app.TurnedDown(pending) {
			p.refusal = fmt.Errorf("it refused the accept: %w", pending)
		}
	}
	graceOver := !p.withdrawnAt.IsZero() && p.r.Now().Sub(p.withdrawnAt) >= withdrawalGrace
	receipt, err := p.r.Read(ctx, receiptURI(p.c), nil)
	switch {
	case err == nil:
		return p.takeReceipt(ctx, receipt)
	case !atproto.Settled(err) && !p.expired(p.contract.AcceptedAt, market.Grace):
		return err
	case p.refusal == nil && pending != nil:
		return pending
	case p.refusal == nil:
		p.wait(retryAfter, "waiting for the receipt of %s", p.contract.Winner)
		return nil
	}
	if p.withdrawnAt.IsZero() {
		if err := p.r.Delete(ctx, market.AcceptNSID, p.acceptKey()); err != nil {
			return err
		}
		p.withdrawnAt = p.r.Now()
	}
	// CapacityExceeded promises that no receipt is written.
	if !graceOver && atproto.ErrorName(p.refusal) != "CapacityExceeded" {
		p.wait(retryAfter, "withdrawing the accept: %v", p.refusal)
		return nil
	}
	cause := p.refusal
	p.refusal, p.undelivered, p.withdrawnAt = nil, nil, time.Time{}
	return p.passOver(api.OutcomeReturned, cause)
}

func (p *progress) submitAccept(ctx context.Context) error {
	bidder, input := p.contract.Winner, market.AcceptInput(ref(p.contract.Accept))
	_, err := p.r.tell(ctx, bidder, func(ctx context.Context, origin string) error {
		return p.r.Call(ctx, origin, bidder+market.Fragment, market.SubmitAccept, input, nil)
	})
	return err
}

// takeReceipt keeps even a receipt that is not valid: a guest may run under it, and must be released.
func (p *progress) takeReceipt(ctx context.Context, receipt atproto.Record) error {
	err := p.checkReceipt(ctx, receipt, ref(p.contract.Accept))
	if err == nil && p.c.Spec.Secrets && !ending(p.c) {
		err = p.grant(ctx)
	}
	if !atproto.Settled(err) {
		return err
	}
	p.contract.Receipt, p.contract.ReceiptAt = stored(receipt.Ref()), p.stamp()
	if err != nil && !ending(p.c) {
		return p.fail(api.OutcomeReceiptInvalid, "the receipt of %s cannot be used: %v", p.contract.Winner, err)
	}
	return nil
}

func (p *progress) checkReceipt(ctx context.Context, receipt atproto.Record, acceptRef atproto.Ref) error {
	accept, err := p.r.Fetch(ctx, acceptRef, market.AcceptNSID, nil)
	if err != nil {
		return err
	}
	if err := market.CheckReceipt(receipt.Value, accept); err != nil {
		return err
	}
	return p.r.Verify(ctx, receipt)
}
