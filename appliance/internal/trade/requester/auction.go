//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
)

// An auction gathers the answers to one RFP, aside from Advance, so that no bidder delays another.
type auction struct {
	rfp    atproto.Ref
	cancel context.CancelFunc
	// named are the bidders that the contract or the requester lists. The search finds the others.
	named  []string
	search *search
	// Repos are read and bidders are called by separate turns, so that those who are away do not take them all.
	reading, calling turns

	mu       sync.Mutex
	answers  []answer
	complete bool
}

// auction returns the contract's, and opens it at the first call. Asking a bidder twice does no harm.
func (r *Requester) auction(name string) *auction {
	r.mu.Lock()
	defer r.mu.Unlock()
	w := r.watches[name]
	if w == nil || w.contract.Status.Contract.RFP.URI == "" || w.contract.Status.Contract.Receipt.URI != "" {
		return nil
	}
	if c := w.contract; w.auction == nil {
		open, cancel := context.WithCancel(context.Background())
		a := &auction{
			rfp: ref(c.Status.Contract.RFP), cancel: cancel, named: distinct(slices.Concat(c.Spec.BidderDIDs, r.bidders), maxCandidates),
			search: r.discover(), reading: newTurns(), calling: newTurns(),
		}
		w.auction = a
		r.Go(func(ctx context.Context) {
			defer context.AfterFunc(ctx, cancel)()
			r.inviteAll(open, c, a)
		})
	}
	return w.auction
}

// inviteAll asks each bidder as soon as it is found, and returns when no more bids are looked for.
func (r *Requester) inviteAll(ctx context.Context, c *api.ComputeContract, a *auction) {
	var asking, polling sync.WaitGroup
	defer polling.Wait()
	for did := range a.search.after(ctx, a.named) {
		asking.Add(1)
		polling.Go(func() {
			i := invitation{r: r, c: c, a: a, did: did}
			awaited := i.ask(ctx)
			if asking.Done(); awaited {
				i.keepPolling(ctx)
			}
		})
	}
	asking.Wait()
	a.mu.Lock()
	a.complete = ctx.Err() == nil
	a.mu.Unlock()
	r.wake(c.Name)
}

// note keeps the newest word on a bidder, except that a verified bid is final and only a bid replaces another.
// Of a bidder that was not invited it keeps only a verified bid, and only so many.
func (a *auction) note(next answer, invited bool) {
	next.Refused = app.Brief(next.Refused)
	a.mu.Lock()
	defer a.mu.Unlock()
	at, verified := slices.IndexFunc(a.answers, func(known answer) bool { return known.Bidder == next.Bidder }), next.Ref.URI != ""
	switch n := len(a.answers); {
	case at < 0 && (invited || verified && n < 3*maxCandidates || next.Refused == "" && n < 4*maxCandidates):
		a.answers = append(a.answers, next)
	case at < 0 || a.answers[at].Ref.URI != "":
	case verified || next.Reason == api.BidUnusable || a.answers[at].Reason != api.BidUnusable:
		a.answers[at] = next
	}
}

// count returns the tally, with what the contract's status remembers.
func (a *auction) count(known []api.Bid) tally {
	a.mu.Lock()
	t := tally{answers: slices.Clone(a.answers), complete: a.complete}
	a.mu.Unlock()
	t.remember(known)
	t.incomplete = a.search.err()
	for i, found := range t.answers {
		t.answers[i].trusted = slices.Contains(a.named, found.Bidder) || a.search.trusts(found.Bidder)
	}
	return t
}

// takeBid takes a bid that came by a call or on a stream.
func (r *Requester) takeBid(ctx context.Context, record atproto.Record) error {
	err := r.weighBid(ctx, record)
	if c := r.concerned(record); err != nil && ctx.Err() == nil && c != nil {
		if a := r.auction(c.Name); a != nil {
			a.note(unusable(record.URI.Repo(), err), false)
			r.wake(c.Name)
		}
	}
	return err
}

// unusable is the answer of a bidder whose bid failed a check, or could not be checked.
func unusable(bidder string, err error) answer {
	verdict := "it bid, and Berth refused the bid"
	if !atproto.Final(err) {
		verdict = "it bid, and the bid could not be checked"
	}
	return answer{Bid: api.Bid{Bidder: bidder, Reason: api.BidUnusable, Refused: fmt.Sprintf("%s: %.360v", verdict, err)}}
}

// weighBid verifies a bid, and notes it with the policy's verdict.
func (r *Requester) weighBid(ctx context.Context, record atproto.Record) error {
	var bid market.Bid
	if _, err := r.FetchSigned(ctx, record.Ref(), market.BidNSID, &bid); err != nil {
		return err
	}
	c := r.withRFP(bid.RFP.URI)
	if c == nil {
		return atproto.Invalid("the bid is not on an open RFP of this requester's")
	}
	if c.Status.Contract.RFP.URI == "" {
		return errors.New("the RFP is not stored yet")
	}
	a := r.auction(c.Name)
	if a == nil {
		return nil
	}
	if bid.RFP != a.rfp || bid.Payload.URI.Repo() != record.URI.Repo() {
		return atproto.Invalid("the bid names another version of the RFP, or another account's price")
	}
	var price market.Price
	nsid := bid.Payload.URI.Collection()
	if _, err := r.FetchSigned(ctx, bid.Payload, nsid, &price); err != nil {
		return fmt.Errorf("its price: %w", err)
	}
	result := answer{Bid: api.Bid{Bidder: record.URI.Repo(), Ref: stored(record.Ref()), Cost: price.Cost}, free: nsid == market.FreeNSID && price.Cost == 0}
	if err := r.allows(ctx, c, bid); errors.Is(err, trust.ErrDenied) {
		result.Reason, result.Refused, result.denied = api.BidDenied, "it bid, and was "+err.Error(), true
		if r.policy(c).GoesByVouches() && !slices.Contains(c.Spec.DenyBidderDIDs, result.Bidder) {
			result.Refused += "; if you trust it, " + r.howToVouch(result.Bidder)
		}
	} else if err != nil {
		return err
	}
	a.note(result, false)
	r.wake(c.Name)
	return nil
}

// policy returns the contract's own, or else the requester's.
func (r *Requester) policy(c *api.ComputeContract) trust.Policy {
	if c.Spec.Policy != "" {
		return trust.Policy{Name: c.Spec.Policy, Args: c.Spec.PolicyArgs}
	}
	return trust.Policy{Name: r.Spec.Policy, Args: r.Spec.PolicyArgs}
}

func (r *Requester) allows(ctx context.Context, c *api.ComputeContract, bid market.Bid) error {
	bidder := bid.Payload.URI.Repo()
	if slices.Contains(c.Spec.DenyBidderDIDs, bidder) {
		return fmt.Errorf("%w: the contract excludes this bidder", trust.ErrDenied)
	}
	return r.policy(c).Check(ctx, r.Network, trust.Deal{Self: r.DID, Peer: bidder, CPUs: c.Spec.CPUs, Payload: bid.Payload.URI.Collection()})
}
