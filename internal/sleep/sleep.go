// Package sleep waits in a way that a context can cut short.
package sleep

import (
	"context"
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
