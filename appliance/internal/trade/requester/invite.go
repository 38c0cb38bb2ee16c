//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

const (
	// pollBidsAfter is when a bid is looked for in the repo of a bidder that has not said that it is there.
	pollBidsAfter = 5 * time.Second
	// slowFailure tells a bidder that is away from one that is restarting. Only a quicker failure is tried again in the same round.
	slowFailure = 5 * time.Second
)

// turns bounds how many bidders are dealt with at a time.
type turns chan struct{}

func newTurns() turns { return make(turns, 32) }

// take waits for a turn, and returns what ends it. Work whose context has ended fails at once, so the wait needs none.
func (t turns) take() (end func()) {
	t <- struct{}{}
	return func() { <-t }
}

// An invitation asks one bidder for a bid, and notes in the auction what comes of that.
type invitation struct {
	r   *Requester
	c   *api.ComputeContract
	a   *auction
	did string
}

func (i invitation) note(ctx context.Context, result answer, reason api.BidReason, text string) {
	if ctx.Err() != nil {
		return
	}
	result.Bidder, result.Reason, result.Refused = i.did, reason, text
	// Most calls are answered at once, and are not worth a write of the status.
	if i.a.note(result, true); reason != api.BidAsking {
		i.r.wake(i.c.Name)
	}
}

// ask reports whether a bid may still come.
func (i invitation) ask(ctx context.Context) bool {
	offering, ok := i.qualify(ctx)
	if !ok {
		return false
	}
	i.note(ctx, answer{}, api.BidAsking, "it has not answered yet")
	origins, unasked := offering.Origins(), ""
	switch obstacle := undialable(offering); {
	case !i.r.Calls():
		unasked = "it was not called, since comms is Firehose, and"
	case obstacle != "":
		i.note(ctx, answer{}, api.BidNoEndpoint, obstacle)
		return i.poll(ctx)
	case len(origins) == 0:
		unasked = "it lists no endpoint, so it hears of requests only on a stream, and"
	}
	if unasked != "" {
		return i.awaitBid(ctx, unasked)
	}
	switch declined, err := i.call(ctx, origins); {
	case !answered(err):
		return i.poll(ctx)
	case err != nil:
		i.note(ctx, answer{}, api.BidDeclined, fmt.Sprintf("it refused the request: %.300v", err))
		return i.poll(ctx)
	case declined != nil:
		never := declined.Kind == market.DeclinedUnservable
		i.note(ctx, answer{never: never}, api.BidDeclined, fmt.Sprintf("it declined: %.30s: %.300s", declined.Kind, declined.Reason))
		return false
	}
	return i.awaitBid(ctx, "it was asked and")
}

func (i invitation) stranger() bool {
	return !slices.Contains(i.a.named, i.did) && !i.a.search.trusts(i.did)
}

// qualify returns the bidder's offering, unless there is no point in asking it.
func (i invitation) qualify(ctx context.Context) (offering market.Offering, ok bool) {
	if slices.Contains(i.c.Spec.DenyBidderDIDs, i.did) {
		text := "the contract excludes it"
		if i.c.Spec.NodeJoin != nil {
			text = "it is excluded, since a node from it has failed lately or the NodeClaim says so"
		}
		i.note(ctx, answer{absent: true}, api.BidExcluded, text)
		return offering, false
	}
	defer i.a.reading.take()()
	named := slices.Contains(i.a.named, i.did)
	if i.stranger() {
		// Anyone can have a relay list many accounts on this account's own PDS.
		ctx = atproto.ForStranger(ctx)
	}
	offering, beat, err := i.r.offering(ctx, i.did)
	// A bidder that was named is asked even without a heartbeat.
	if reason, text := i.r.absence(offering, beat, err); reason != "" && (reason != api.BidNoHeartbeat || !named) {
		i.note(ctx, answer{absent: !named}, reason, text)
		return offering, false
	}
	if offering.MaxCPUs > 0 && offering.MaxCPUs < i.c.Spec.CPUs {
		i.note(ctx, answer{never: true}, api.BidTooSmall, fmt.Sprintf("it offers at most %d CPUs", offering.MaxCPUs))
		return offering, false
	}
	return offering, true
}

// call submits the RFP, and notes each failure to reach the bidder.
func (i invitation) call(ctx context.Context, origins []string) (declined *market.Declined, err error) {
	var took time.Duration
	final := func(err error) bool {
		return answered(err) || took >= slowFailure || errors.Is(err, atproto.ErrNotPublic) || errors.Is(err, iroh.ErrNotPublic)
	}
	err = retry.Policy{First: 500 * time.Millisecond, Max: 4 * time.Second, Jitter: 0.2}.Do(ctx, firstWindow, final, func() error {
		if i.stranger() && slices.ContainsFunc(origins, market.IsIroh) {
			defer i.r.strangers.take()()
		}
		defer i.a.calling.take()()
		began := time.Now()
		output, err := firstAnswer(ctx, origins, func(ctx context.Context, origin string) (output market.RFPOutput, err error) {
			err = i.r.Call(ctx, origin, i.did+market.Fragment, market.SubmitRFP, market.RFPInput(i.a.rfp), &output)
			return output, err
		})
		if declined, took = output.Declined, time.Since(began); !answered(err) {
			i.note(ctx, answer{}, api.BidUnreachable, fmt.Sprintf("it could not be reached %.360v", err))
		}
		return err
	})
	return declined, err
}

// awaitBid looks for the bid and, if there is none, for the vouches. It reports whether a bid may still come.
// The note on the bidder's silence starts with how.
func (i invitation) awaitBid(ctx context.Context, how string) bool {
	if !i.poll(ctx) {
		return false
	}
	defer i.a.reading.take()()
	ours, theirs := i.r.vouches(atproto.Optional(ctx), i.r.policy(i.c), i.did)
	text := how + " stays silent" + map[api.VouchState]string{
		api.VouchMissing: ": it has no vouch for " + i.r.DID + ", so ask its operator for one",
		api.VouchPresent: ", although it vouches for this account",
		api.VouchUnknown: ", and its vouches cannot be read",
	}[theirs]
	if ours == api.VouchMissing {
		text += "; this account has no vouch for it: if you trust it, " + i.r.howToVouch(i.did)
	}
	i.note(ctx, answer{}, api.BidSilent, text)
	return true
}

// poll looks in the bidder's repo, and reports whether to look again.
func (i invitation) poll(ctx context.Context) bool {
	defer i.a.reading.take()()
	record, err := i.r.Read(ctx, market.BidURI(i.did, i.a.rfp), nil)
	if err == nil {
		err = i.r.weighBid(ctx, record)
	} else if !errors.Is(err, atproto.ErrInvalid) {
		return true
	}
	if err != nil {
		result := unusable(i.did, err)
		i.note(ctx, result, result.Reason, result.Refused)
	}
	return !atproto.Final(err)
}

func (i invitation) keepPolling(ctx context.Context) {
	for pause := pollBidsAfter; sleep.For(ctx, pause) && i.poll(ctx); {
		pause *= 2
	}
}
