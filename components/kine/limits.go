//go:build linux

package kine

import (
	"context"
	"math"
	"strings"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// A store that is full still takes what a deletion or a heartbeat adds: up to smallGrowth at a time, and overdraft in all.
	smallGrowth = 1 << 10
	overdraft   = 16 << 20
	// burstSeconds is how much of its rate a store may use at once, and maxPause how long a write waits for more.
	burstSeconds = 8
	maxPause     = 5 * time.Second
)

// Limits is what a store may take at one moment.
type Limits struct {
	// Room is how many bytes its values may gain, and Rate how many may be written in a second.
	Room, Rate int64
	// Full and Hurried are what a client is told past each.
	Full, Hurried string
	// MaxListed, if set, lowers the most bytes that a list without pages may have.
	MaxListed int64
	// Essential, if set, picks the keys that may grow into the overdraft by any amount.
	Essential func(key string) bool
}

// Limit puts in force what limits returns, which must not block. Nil lifts them.
func (s *Store) Limit(limits func() Limits) { s.backend.limiter.Store(&limits) }

// Full reports whether there is too little room left to count on for a new object.
func (s *Store) Full() bool { return s.backend.limits().Room < 16*smallGrowth }

// Overdrawn reports whether the store is so far past its limit that essential keys have no room either.
func (s *Store) Overdrawn() bool { return s.backend.limits().Room < 1<<20-overdraft }

func (b *backend) limits() Limits {
	if limits := b.limiter.Load(); limits != nil && *limits != nil {
		return (*limits)()
	}
	return Limits{Room: math.MaxInt64 / 2}
}

func exhausted(message string) error { return status.Error(codes.ResourceExhausted, message) }

func isLease(key string) bool { return strings.HasPrefix(key, "/registry/leases/") }

// growth is what a row adds to the size of the live values.
func (r *row) growth() int64 {
	if r.deleted {
		return -int64(len(r.oldValue))
	}
	return int64(len(r.value) - len(r.oldValue))
}

// fits reports whether a row may be written to a store with some room left.
func (r *row) fits(room int64, essential func(key string) bool) bool {
	growth := r.growth()
	upkeep := (!r.created || isLease(r.name)) && growth <= smallGrowth || essential != nil && essential(r.name)
	return growth <= max(room, 0) || upkeep && room > -overdraft
}

// pace holds a change back until the rate allows it. Deletions and heartbeats pass, so that a flood can be ended and costs no node.
func (b *backend) pace(ctx context.Context, c *change) error {
	limits := b.limits()
	if limits.Rate == 0 || c.kind == remove || c.kind == update && isLease(c.key) && len(c.value) <= smallGrowth {
		return nil
	}
	bucket := b.bucket.Load()
	if bucket == nil || bucket.Limit() != rate.Limit(limits.Rate) {
		bucket = rate.NewLimiter(rate.Limit(limits.Rate), int(max(burstSeconds*limits.Rate, maxRequest)))
		b.bucket.Store(bucket)
	}
	if bucket.AllowN(time.Now(), len(c.value)) {
		return nil
	}
	waiting, cancel := context.WithTimeout(ctx, maxPause)
	defer cancel()
	// The library fails at once if the wait would outlast the context.
	if bucket.WaitN(waiting, len(c.value)) != nil {
		return exhausted(limits.Hurried)
	}
	return nil
}
