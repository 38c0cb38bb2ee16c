//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// headStart is how long one of a bidder's origins has to itself before the next is tried beside it.
const headStart = 2 * time.Second

// answered reports whether the outcome of a call is the bidder's own word, and so the same at each of its origins.
func answered(err error) bool {
	return err == nil || app.TurnedDown(err) || atproto.ErrorName(err) == "Suspended"
}

// firstAnswer calls a bidder's origins in turn, until one answers. The tries overlap, so that a bidder that is away costs
// about one time-out. Each of the protocol's calls may be repeated.
func firstAnswer[T any](ctx context.Context, origins []string, call func(ctx context.Context, origin string) (T, error)) (none T, failures error) {
	type outcome struct {
		origin string
		value  T
		err    error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	outcomes := make(chan outcome, len(origins))
	for started, ended := 0, 0; ended < len(origins); {
		var next <-chan time.Time
		if started < len(origins) {
			origin := origins[started]
			go func() {
				value, err := call(ctx, origin)
				outcomes <- outcome{origin, value, err}
			}()
			started, next = started+1, time.After(headStart)
		}
		select {
		case <-next:
		case o := <-outcomes:
			if ended++; answered(o.err) {
				return o.value, o.err
			}
			failures = errors.Join(failures, failureAt(o.origin, atproto.WithoutURL(o.err)))
		}
	}
	return none, failures
}

func failureAt(origin string, err error) error {
	if market.IsIroh(origin) {
		return fmt.Errorf("by iroh: %w", err)
	}
	return fmt.Errorf("at %.80s: %w", origin, err)
}

// tell makes a call to a contract's bidder, and reports whether that takes calls. It goes by the offering, because
// other bidders put the requester's own address into a receipt's submitEvent.
func (r *Requester) tell(ctx context.Context, bidder string, call func(ctx context.Context, origin string) error) (called bool, err error) {
	if !r.Calls() {
		return false, nil
	}
	offering, _, err := r.offering(ctx, bidder)
	if !atproto.Settled(err) {
		// The cause is not wrapped: a status of the bidder's PDS must not pass for the bidder's refusal.
		return false, errors.New(err.Error())
	}
	origins := offering.Origins()
	_, err = firstAnswer(ctx, origins, func(ctx context.Context, origin string) (none struct{}, err error) { return none, call(ctx, origin) })
	if !answered(err) {
		err = fmt.Errorf("%s could not be reached %w", bidder, err)
	}
	return len(origins) > 0, err
}
