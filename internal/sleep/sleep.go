// Package sleep waits in a way that a context can cut short.
package sleep

import (
	"context"
	"iter"
	"time"
)

// For reports whether the whole length has passed before ctx ended.
func For(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

// Ticks yields once in each interval until ctx ends.
func Ticks(ctx context.Context, interval time.Duration) iter.Seq[time.Time] {
	return func(yield func(time.Time) bool) {
		for tick := time.Tick(interval); ; {
			select {
			case <-ctx.Done():
				return
			case now := <-tick:
				if !yield(now) {
					return
				}
			}
		}
	}
}
