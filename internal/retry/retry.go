// Package retry has the exponential backoff that all of Berth uses. It builds everywhere.
package retry

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// Policy describes delays that double from First up to Max.
type Policy struct {
	First, Max time.Duration
	// Jitter is the share by which a delay is randomly longer or shorter.
	Jitter float64
}

// Backoff returns the delays for a loop: NextBackOff gives the next one, and Reset starts again after a success.
func (p Policy) Backoff() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{InitialInterval: p.First, MaxInterval: p.Max, Multiplier: 2, RandomizationFactor: p.Jitter}
}

// Delay returns the delay after a number of failures in a row, for callers that store that number. It is at least First.
func (p Policy) Delay(failures int) time.Duration {
	delays := p.Backoff()
	delay := delays.NextBackOff()
	// Any duration has reached Max after 63 doublings.
	for range min(failures-1, 63) {
		delay = delays.NextBackOff()
	}
	return delay
}

// Do calls try until it succeeds, until permanent says that its error is not worth another try, or until the timeout has
// passed. A zero timeout means no limit, and a nil permanent retries every error.
func (p Policy) Do(ctx context.Context, timeout time.Duration, permanent func(error) bool, try func() error) error {
	_, err := backoff.Retry(ctx, func() (none struct{}, err error) {
		if err = try(); err != nil && permanent != nil && permanent(err) {
			err = backoff.Permanent(err)
		}
		return none, err
	}, backoff.WithBackOff(p.Backoff()), backoff.WithMaxElapsedTime(timeout))
	return err
}
