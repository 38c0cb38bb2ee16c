//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
)

// maxEndpoints bounds how many of a bidder's endpoints are shown.
const maxEndpoints = 8

// offering returns a bidder's offering, and the time of its heartbeat if it has one.
func (r *Requester) offering(ctx context.Context, did string) (offering market.Offering, beat time.Time, err error) {
	var heartbeat market.Heartbeat
	if _, err := r.Read(ctx, atproto.NewURI(did, market.HeartbeatNSID, market.Self), &heartbeat); !atproto.Settled(err) {
		return offering, beat, err
	}
	_, err = r.Read(ctx, atproto.NewURI(did, market.OfferingNSID, market.Self), &offering)
	if named := heartbeat.Offering; errors.Is(err, atproto.ErrNotFound) && named.Repo() == did && named.Collection() == market.OfferingNSID {
		_, err = r.Read(ctx, named, &offering)
	}
	return offering, atproto.ParseTime(heartbeat.CreatedAt), err
}

func (r *Requester) fresh(beat time.Time) bool { return r.Now().Sub(beat) <= market.HeartbeatFresh }

// absence takes what offering returned, and says why that account sells nothing now. The reason is empty if it does.
func (r *Requester) absence(offering market.Offering, beat time.Time, err error) (api.BidReason, string) {
	switch {
	case errors.Is(err, atproto.ErrNotFound):
		return api.BidNoOffering, "it has no offering"
	case err != nil:
		return api.BidUnreadable, fmt.Sprintf("its offering cannot be read: %.300v", err)
	case !slices.Contains(offering.AppliesTo, market.VMNSID):
		return api.BidWithdrawn, "it offers no VMs now"
	case beat.IsZero():
		return api.BidNoHeartbeat, "it has no heartbeat"
	case !r.fresh(beat):
		return api.BidNoHeartbeat, "it has had no heartbeat since " + beat.UTC().Format(time.RFC3339)
	}
	return "", ""
}

// endpoints returns the first that a bidder lists, in either generation's field.
func endpoints(offering market.Offering) []market.Endpoint {
	if len(offering.Endpoints) == 0 && offering.EndpointURL != "" {
		return []market.Endpoint{{Kind: market.EndpointHTTPS, Address: offering.EndpointURL}}
	}
	return offering.Endpoints[:min(len(offering.Endpoints), maxEndpoints)]
}

// undialable describes the endpoints of a bidder that lists some, and none that Berth can dial. For any other it returns "".
func undialable(offering market.Offering) string {
	var kinds []string
	for _, e := range endpoints(offering) {
		if e.Kind == market.EndpointHTTPS || e.Kind == market.EndpointIroh {
			e.Kind = "a malformed " + e.Kind + " address"
		}
		kinds = append(kinds, fmt.Sprintf("%.30s", e.Kind))
	}
	if len(kinds) == 0 || len(offering.Origins()) > 0 {
		return ""
	}
	return "it lists only " + strings.Join(distinct(kinds, maxEndpoints), " and ") + ", which Berth cannot dial"
}

// vouches says whether this account vouches for a bidder, if a policy asks for that, and whether the bidder vouches for it.
// A bidder's policy is not public, so the default one is assumed.
func (r *Requester) vouches(ctx context.Context, policy trust.Policy, bidder string) (ours, theirs api.VouchState) {
	state := func(voucher, subject string) api.VouchState {
		switch err := (trust.Policy{}).Check(ctx, r.Network, trust.Deal{Self: voucher, Peer: subject}); {
		case err == nil:
			return api.VouchPresent
		case errors.Is(err, trust.ErrDenied):
			return api.VouchMissing
		}
		return api.VouchUnknown
	}
	if ours = api.VouchNotNeeded; policy.GoesByVouches() {
		ours = state(r.DID, bidder)
	}
	return ours, state(bidder, r.DID)
}

// howToVouch returns the way to make this account vouch for a bidder.
func (r *Requester) howToVouch(bidder string) string {
	if r.Spec.Account.GrantRef != "" {
		return "vouch for it under Account in the gateway's console"
	}
	return fmt.Sprintf("run `berth market trust add %s --app %s`", bidder, r.name)
}
