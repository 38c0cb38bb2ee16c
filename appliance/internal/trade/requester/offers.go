//go:build linux

package requester

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
)

// maxOperators bounds how many of a bidder's operators are shown.
const maxOperators = 4

// Offers looks for bidders anew, and describes each without calling it. When ctx ends, it returns what it has.
func (r *Requester) Offers(ctx context.Context) api.OfferList {
	r.Rediscover()
	list, s := api.OfferList{Account: r.DID, Items: []api.Offer{}}, r.discover()
	var mu sync.Mutex
	var describing sync.WaitGroup
	reading, named := newTurns(), distinct(r.bidders, maxCandidates)
	for did := range s.after(ctx, named) {
		describing.Go(func() {
			defer reading.take()()
			if offer, ok := r.describe(ctx, did, slices.Contains(named, did), s.trusts(did)); ok {
				mu.Lock()
				defer mu.Unlock()
				list.Items = append(list.Items, offer)
			}
		})
	}
	describing.Wait()
	slices.SortFunc(list.Items, func(a, b api.Offer) int {
		return cmp.Or(cmp.Compare(obstacles(a), obstacles(b)), b.HeartbeatAt.Compare(a.HeartbeatAt), strings.Compare(a.Bidder, b.Bidder))
	})
	if err := s.err(); err != nil {
		list.Warning = app.Brief(err.Error())
	} else if ctx.Err() != nil {
		list.Warning = "some accounts' servers did not answer in time"
	}
	return list
}

// obstacles weighs what stands between the requester and an offer.
func obstacles(offer api.Offer) (weight int) {
	for i, present := range []bool{offer.OurVouch == api.VouchMissing, offer.TheirVouch != api.VouchPresent, offer.Problem != "", !offer.Fresh} {
		if present {
			weight += 1 << i
		}
	}
	return weight
}

// describe returns false for an account that is no bidder, such as an operator that has a vouch.
func (r *Requester) describe(ctx context.Context, did string, named, trusted bool) (api.Offer, bool) {
	offering, beat, err := r.offering(ctx, did)
	reason, problem := r.absence(offering, beat, err)
	if reason == api.BidNoOffering && !named {
		return api.Offer{}, false
	}
	offer := api.Offer{
		Bidder: app.Brief(did), MaxCPUs: max(offering.MaxCPUs, 0), Fresh: r.fresh(beat), OurVouch: api.VouchUnknown, TheirVouch: api.VouchUnknown,
		Problem: app.Brief(cmp.Or(problem, undialable(offering))),
	}
	// JSON has no form for some of the years that a stranger can write.
	if year := beat.UTC().Year(); year >= 1970 && year <= 9999 {
		offer.HeartbeatAt = beat.UTC()
	}
	offer.MaxMemoryMiB, _ = market.ParseSize(offering.MaxMem) // a size that cannot be read is one that is not stated
	for _, e := range endpoints(offering) {
		offer.Endpoints = append(offer.Endpoints, api.OfferEndpoint{Kind: app.Brief(fmt.Sprintf("%.16s", e.Kind)), Address: app.Brief(e.Address)})
	}
	// Relays list every account that has ever sold, and those that have gone are not worth more requests.
	if reason != "" && !named && !trusted {
		return offer, true
	}
	offer.Handle = r.HandleOf(ctx, did)
	line, _ := trust.Line(ctx, r.Network, did) // the vouches show a failure
	for _, operator := range distinct(line, maxOperators+1) {
		if operator != did {
			offer.Operators = append(offer.Operators, app.Brief(operator))
		}
	}
	policy := r.policy(new(api.ComputeContract))
	if offer.OurVouch, offer.TheirVouch = r.vouches(ctx, policy, did); !policy.GoesByVouches() && offer.Problem == "" {
		if err := policy.Check(ctx, r.Network, trust.Deal{Self: r.DID, Peer: did, CPUs: 1, Payload: market.FreeNSID}); errors.Is(err, trust.ErrDenied) {
			offer.Problem = app.Brief("its bid would be " + err.Error())
		}
	}
	return offer, true
}
