//go:build linux

package requester

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/api"
)

const (
	maxBids = 20
	// maxExplained is how much of a contract's message goes to single bidders. The others are only counted.
	maxExplained = 440
)

// An answer is what has come of a request at one bidder.
type answer struct {
	api.Bid
	free bool
	// never is set if the bidder cannot serve this VM at any time, and denied if the requester's policy said no.
	never, denied bool
	// absent is set for an account that sells nothing now, and that nobody named as a bidder.
	absent bool
	// trusted is set for an account that was named, or found through a vouch.
	trusted bool
}

// awaited reports whether the bidder may yet win.
func (a answer) awaited() bool {
	return a.Refused == "" || a.Reason == api.BidAsking || a.Reason == api.BidSilent || a.Reason == api.BidNoEndpoint
}

// rank is lowest for the answer that says most. A bid that was passed over comes first, since only the status remembers that.
func (a answer) rank() int {
	order := []api.BidReason{
		api.BidNoReceipt, "", api.BidDenied, api.BidUnusable, api.BidDeclined, api.BidUnreachable, api.BidSilent, api.BidNoEndpoint,
		api.BidAsking, api.BidTooSmall, api.BidUnreadable, api.BidNoHeartbeat, api.BidWithdrawn, api.BidExcluded, api.BidNoOffering,
	}
	switch rank := slices.Index(order, a.Reason); {
	case a.Ref.URI != "" && a.Refused != "" && !a.denied:
		return -1
	case a.Refused == "" || a.trusted && a.Reason != api.BidNoOffering:
		return rank
	default:
		return rank + len(order)
	}
}

// A tally is an auction at one moment.
type tally struct {
	// answers are in the order of their arrival.
	answers []answer
	// complete is set once every bidder that was found has been asked.
	complete bool
	// incomplete says why bidders may not have been found.
	incomplete error
}

// remember adds what the status knows: the bids that were passed over and, until there is news of a bidder, the last round's reason.
func (t *tally) remember(known []api.Bid) {
	for _, bid := range known {
		at := slices.IndexFunc(t.answers, func(a answer) bool { return a.Bidder == bid.Bidder })
		switch ofThisRound := bid.Ref.URI != ""; {
		case bid.Refused == "":
		case at < 0 && (ofThisRound || !t.complete):
			t.answers = append(t.answers, answer{Bid: bid})
		case at >= 0 && (ofThisRound || t.answers[at].Reason == api.BidAsking):
			t.answers[at].Bid = bid
		}
	}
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

func (t tally) has(match func(answer) bool) bool { return slices.ContainsFunc(t.answers, match) }

// hopeless reports whether every bidder has said that it can never serve the VM.
func (t tally) hopeless() bool {
	return t.complete && t.has(func(a answer) bool { return a.never }) && !t.has(func(a answer) bool { return !a.never && !a.absent })
}

// spent reports whether bids were tried, and no one is left to wait for.
func (t tally) spent() bool {
	return t.complete && t.has(func(a answer) bool { return a.Ref.URI != "" && !a.denied }) && !t.has(answer.awaited)
}

func (t tally) ranked() []answer {
	return slices.SortedFunc(slices.Values(t.answers), func(a, b answer) int {
		return cmp.Or(cmp.Compare(a.rank(), b.rank()), strings.Compare(a.Bidder, b.Bidder))
	})
}

// bids returns the answers as a contract's status has them.
func (t tally) bids() (bids []api.Bid) {
	for _, a := range t.ranked()[:min(len(t.answers), maxBids)] {
		bids = append(bids, a.Bid)
	}
	return bids
}

// why says what stands between the request and a winner.
func (t tally) why() string {
	if t.has(func(a answer) bool { return !a.absent }) {
		return t.explain()
	}
	parts := []string{"looking for bidders"}
	if t.complete {
		parts[0] = "no bidder was found"
	}
	if len(t.answers) > 0 {
		parts = append(parts, t.explain())
	}
	if t.incomplete != nil {
		parts = append(parts, t.incomplete.Error())
	} else if t.complete && len(t.answers) == 0 {
		parts = append(parts, "vouch for one with `berth market trust add HANDLE`, or set market.network or market.relays")
	}
	return strings.Join(parts, "; ")
}

// explain gives the first bidders' reasons in words, and counts those of the rest.
func (t tally) explain() string {
	var parts, counted []string
	rest, length := t.ranked(), 0
	for ; len(rest) > 0; rest = rest[1:] {
		part := rest[0].Bidder + ": " + cmp.Or(rest[0].Refused, fmt.Sprintf("its bid costs %d, and a cheaper one may come", rest[0].Cost))
		if length += len(part); length > maxExplained && len(parts) > 0 {
			break
		}
		parts = append(parts, part)
	}
	for len(rest) > 0 {
		reason, before := rest[0].Reason, len(rest)
		rest = slices.DeleteFunc(rest, func(a answer) bool { return a.Reason == reason })
		counted = append(counted, fmt.Sprint(before-len(rest), " ", cmp.Or(reason, "with a cost")))
	}
	if len(counted) > 0 {
		parts = append(parts, "others: "+strings.Join(counted, ", "))
	}
	return strings.Join(parts, "; ")
}
