//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
)

const (
	discoveryTTL = 20 * time.Second
	// maxCandidates bounds the bidders that are looked at for one RFP. Those that are trusted come first.
	maxCandidates = 256
	maxRelays     = 8
)

// Rediscover makes the next request look for bidders anew, as after a new vouch.
func (r *Requester) Rediscover() {
	r.discovering.Lock()
	defer r.discovering.Unlock()
	r.foundAt = time.Time{}
}

// discover returns the accounts that may be bidders. A source that fails is reported, and the others still count.
func (r *Requester) discover(ctx context.Context) []string {
	r.discovering.Lock()
	defer r.discovering.Unlock()
	if len(r.found) > 0 && time.Since(r.foundAt) < discoveryTTL {
		return r.found
	}
	var found []string
	line, failures := trust.Line(ctx, r.Network, r.DID)
	gather := func(dids []string, err error) {
		found, failures = append(found, dids...), errors.Join(failures, err)
	}
	relays := slices.Clone(r.Spec.Network.Relays)
	for _, member := range line {
		var listed struct{ Relays []string }
		if _, err := r.Read(ctx, atproto.NewURI(member, market.RelaysNSID, market.Self), &listed); !atproto.Settled(err) {
			gather(nil, err)
		}
		relays = append(relays, listed.Relays...)
		gather(trust.Vouched(ctx, r.Network, member))
	}
	for _, operator := range distinct(slices.Concat(line, found), maxCandidates/4) {
		// An account that someone vouched for may be gone, which is no fault of this requester's.
		agents, _ := trust.Agents(ctx, r.Network, operator)
		found = append(found, agents...)
	}
	for _, relay := range distinct(relays, maxRelays) {
		// A PDS has a firehose, and no list of accounts by collection.
		if dids, err := r.ReposWith(ctx, relay, market.OfferingNSID); !atproto.Refused(err) && atproto.Status(err) != http.StatusNotImplemented {
			gather(dids, err)
		}
	}
	if ctx.Err() != nil {
		return nil
	}
	if r.found, r.foundAt = distinct(found, maxCandidates), time.Now(); failures != nil {
		r.foundAt, failures = time.Time{}, fmt.Errorf("some bidders may not be found: %w", failures)
	}
	r.Report("discovery", failures)
	return r.found
}

// distinct returns the first items of a list that differ, up to a limit.
func distinct(list []string, limit int) (kept []string) {
	for _, item := range list {
		if len(kept) < limit && !slices.Contains(kept, item) {
			kept = append(kept, item)
		}
	}
	return kept
}

// offering returns a bidder's offering, and whether its heartbeat is fresh.
func (r *Requester) offering(ctx context.Context, did string) (offering market.Offering, alive bool, err error) {
	var heartbeat market.Heartbeat
	if _, err := r.Read(ctx, atproto.NewURI(did, market.HeartbeatNSID, market.Self), &heartbeat); !atproto.Settled(err) {
		return offering, false, err
	}
	_, err = r.Read(ctx, atproto.NewURI(did, market.OfferingNSID, market.Self), &offering)
	if named := heartbeat.Offering; errors.Is(err, atproto.ErrNotFound) && named.Repo() == did && named.Collection() == market.OfferingNSID {
		_, err = r.Read(ctx, named, &offering)
	}
	return offering, r.Now().Sub(atproto.ParseTime(heartbeat.CreatedAt)) <= market.HeartbeatFresh, err
}

// endpoint returns the origin at which a bidder takes calls, or "" if it lists none that Berth can dial.
func endpoint(offering market.Offering) string {
	if origins := offering.Origins(); len(origins) > 0 {
		return origins[0]
	}
	return ""
}

// origin returns where to call a contract's bidder, or "" if it is not called. A receipt's submitEvent is no
// help there: other bidders put the requester's own address into it.
func (r *Requester) origin(ctx context.Context, bidder string) (string, error) {
	if !r.Calls() {
		return "", nil
	}
	offering, _, err := r.offering(ctx, bidder)
	if !atproto.Settled(err) {
		return "", err
	}
	return endpoint(offering), nil
}
