//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// pollBidsAfter is when a bid is looked for in the repo of a bidder that has not said that it is there.
const pollBidsAfter = 5 * time.Second

// An auction gathers the answers to one RFP, aside from Advance, so that no bidder delays another.
type auction struct {
	rfp    atproto.Ref
	cancel context.CancelFunc

	mu sync.Mutex
	tally
}

type answer struct {
	api.Bid
	free bool
	// never is set if the bidder cannot serve this VM at any time, and denied if the requester's policy said no.
	never, denied bool
}

// auction returns the contract's, and opens it at the first call. Asking a bidder twice does no harm.
func (r *Requester) auction(name string) *auction {
	r.mu.Lock()
	defer r.mu.Unlock()
	w := r.watches[name]
	if w == nil || w.contract.Status.Contract.RFP.URI == "" || w.contract.Status.Contract.Receipt.URI != "" {
		return nil
	}
	if w.auction == nil {
		open, cancel := context.WithCancel(context.Background())
		a, c := &auction{rfp: ref(w.contract.Status.Contract.RFP), cancel: cancel}, w.contract
		w.auction = a
		r.Go(func(ctx context.Context) {
			defer context.AfterFunc(ctx, cancel)()
			r.invite(open, c, a)
		})
	}
	return w.auction
}

func (r *Requester) note(c *api.ComputeContract, a *auction, next answer) {
	defer r.wake(c.Name)
	a.mu.Lock()
	defer a.mu.Unlock()
	next.Refused = app.Brief(next.Refused)
	switch at := slices.IndexFunc(a.answers, func(known answer) bool { return known.Bidder == next.Bidder }); {
	case at < 0 && (len(a.answers) < maxCandidates || next.Refused == "" && len(a.answers) < 2*maxCandidates):
		a.answers = append(a.answers, next)
	case at >= 0 && a.answers[at].Ref.URI == "":
		a.answers[at] = next
	}
}

func (r *Requester) invite(ctx context.Context, c *api.ComputeContract, a *auction) {
	configured := slices.Concat(c.Spec.BidderDIDs, r.bidders)
	var asking errgroup.Group
	asking.SetLimit(32)
	var silent sync.Map
	ask := func(dids []string) {
		for _, did := range dids {
			if slices.Contains(c.Spec.DenyBidderDIDs, did) {
				continue
			}
			asking.Go(func() error {
				if r.ask(ctx, c, a, did, slices.Contains(configured, did)) {
					silent.Store(did, true)
				}
				return nil
			})
		}
	}
	ask(distinct(configured, maxCandidates))
	ask(slices.DeleteFunc(slices.Clone(r.discover(ctx)), func(did string) bool { return slices.Contains(configured, did) }))
	_ = asking.Wait() // none returns an error
	a.mu.Lock()
	a.complete = true
	a.mu.Unlock()
	r.wake(c.Name)
	for pause := pollBidsAfter; ; pause *= 2 {
		if !sleep.For(ctx, pause) {
			return
		}
		for did := range silent.Range {
			if !r.pollBid(ctx, a, did.(string)) {
				silent.Delete(did)
			}
		}
	}
}

// ask invites one bidder. It reports whether a bid may still come from it.
func (r *Requester) ask(ctx context.Context, c *api.ComputeContract, a *auction, did string, configured bool) bool {
	refused := func(never bool, format string, args ...any) bool {
		r.note(c, a, answer{Bid: api.Bid{Bidder: did, Refused: fmt.Sprintf(format, args...)}, never: never})
		return false
	}
	offering, alive, err := r.offering(ctx, did)
	if err != nil || !slices.Contains(offering.AppliesTo, market.VMNSID) || !alive && !configured {
		if configured && err != nil {
			return refused(false, "%v", err)
		}
		return configured && refused(false, "it offers no VMs now")
	}
	a.mu.Lock()
	a.asked++
	a.mu.Unlock()
	if offering.MaxCPUs > 0 && offering.MaxCPUs < c.Spec.CPUs {
		return refused(true, "it offers at most %d CPUs", offering.MaxCPUs)
	}
	origin := endpoint(offering)
	if origin == "" || !r.Calls() {
		return r.pollBid(ctx, a, did)
	}
	var output market.RFPOutput
	final := func(err error) bool {
		return app.TurnedDown(err) || atproto.ErrorName(err) == "Suspended" || errors.Is(err, atproto.ErrNotPublic)
	}
	err = retry.Policy{First: 500 * time.Millisecond, Max: 4 * time.Second, Jitter: 0.2}.Do(ctx, firstWindow, final, func() error {
		err := r.Call(ctx, origin, did+market.Fragment, market.SubmitRFP, market.RFPInput(a.rfp), &output)
		if err != nil && ctx.Err() == nil {
			refused(false, "%v", err)
		}
		return err
	})
	if declined := output.Declined; err == nil && declined != nil {
		return refused(declined.Kind == market.DeclinedUnservable, "%s: %s", declined.Kind, declined.Reason)
	}
	return r.pollBid(ctx, a, did)
}

// pollBid looks in a bidder's repo, and reports whether to look again.
func (r *Requester) pollBid(ctx context.Context, a *auction, did string) bool {
	record, err := r.Read(ctx, market.BidURI(did, a.rfp), nil)
	return err != nil || !atproto.Final(r.takeBid(ctx, record))
}

// takeBid verifies a bid, and notes it with the policy's verdict.
func (r *Requester) takeBid(ctx context.Context, record atproto.Record) error {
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
		return err
	}
	result := answer{Bid: api.Bid{Bidder: record.URI.Repo(), Ref: stored(record.Ref()), Cost: price.Cost}, free: nsid == market.FreeNSID && price.Cost == 0}
	if err := r.allows(ctx, c, bid); errors.Is(err, trust.ErrDenied) {
		result.Refused, result.denied = err.Error(), true
	} else if err != nil {
		return err
	}
	r.note(c, a, result)
	return nil
}

func (r *Requester) allows(ctx context.Context, c *api.ComputeContract, bid market.Bid) error {
	bidder := bid.Payload.URI.Repo()
	if slices.Contains(c.Spec.DenyBidderDIDs, bidder) {
		return fmt.Errorf("%w: the contract excludes this bidder", trust.ErrDenied)
	}
	policy := trust.Policy{Name: c.Spec.Policy, Args: c.Spec.PolicyArgs}
	if policy.Name == "" {
		policy = trust.Policy{Name: r.Spec.Policy, Args: r.Spec.PolicyArgs}
	}
	return policy.Check(ctx, r.Network, trust.Deal{Self: r.DID, Peer: bidder, CPUs: c.Spec.CPUs, Payload: bid.Payload.URI.Collection()})
}

// A tally is an auction at one moment.
type tally struct {
	answers []answer
	// asked counts the bidders that could serve, and complete is set once all of them have been asked.
	asked    int
	complete bool
}

// count returns a copy of the tally, with the refused accepts that the status remembers.
func (a *auction) count(known []api.Bid) tally {
	a.mu.Lock()
	defer a.mu.Unlock()
	t := tally{answers: slices.Clone(a.answers), asked: a.asked, complete: a.complete}
	for _, bid := range known {
		if bid.Ref.URI == "" || bid.Refused == "" {
			continue
		}
		if at := slices.IndexFunc(t.answers, func(a answer) bool { return a.Bidder == bid.Bidder }); at >= 0 {
			t.answers[at].Bid = bid
		} else {
			t.answers = append(t.answers, answer{Bid: bid})
		}
	}
	return t
}

// winner returns the first free bid or, once the window has ended, the cheapest.
func (t tally) winner(ended bool) (best answer, ok bool) {
	for _, a := range t.answers {
		switch {
		case a.Refused != "":
		case a.free:
			return a, true
		case ended && (!ok || a.Cost < best.Cost):
			best, ok = a, true
		}
	}
	return best, ok
}

// hopeless reports whether every bidder has said that it can never serve the VM.
func (t tally) hopeless() bool {
	return t.complete && t.asked > 0 && t.asked == len(t.answers) && !slices.ContainsFunc(t.answers, func(a answer) bool { return !a.never })
}

// spent reports whether bids were tried, and no one is left to wait for.
func (t tally) spent() bool {
	tried := slices.ContainsFunc(t.answers, func(a answer) bool { return a.Ref.URI != "" && !a.denied })
	return tried && t.complete && len(t.answers) >= t.asked && !slices.ContainsFunc(t.answers, func(a answer) bool { return a.Refused == "" })
}

// why says what stands between the request and a winner.
func (t tally) why(self string, denied []string) string {
	if at := slices.IndexFunc(t.answers, func(a answer) bool { return a.Refused != "" }); at >= 0 {
		return t.answers[at].Bidder + ": " + t.answers[at].Refused
	}
	switch {
	case !t.complete:
		return "asking the bidders"
	case t.asked == 0 && len(denied) > 0:
		return "no bidder was found apart from the excluded ones: " + strings.Join(denied, ", ")
	case t.asked == 0:
		return "no bidder was found; vouch for one with `berth market trust add DID`, or name a relay"
	}
	return fmt.Sprintf("%d asked; a bidder that does not trust %s stays silent", t.asked, self)
}
