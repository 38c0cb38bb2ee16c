//go:build linux

package kine

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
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

// A list is whole in the daemon's memory before it is sent. These bound one page, and the large lists that a store reads at once.
const (
	maxPage   = 8 << 20
	maxListed = 64 << 20
)

// small reports whether the store has held too little for any list to outgrow a page.
func (b *backend) small() bool {
	live, dead := b.history.sizes()
	return live+dead <= maxPage
}

// boundLists shortens a page of large values, after which the apiserver asks for the rest. It would not do so after a list
// without a limit, so a large one of those is refused.
func (b *backend) boundLists(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	r, ok := request.(*etcdserverpb.RangeRequest)
	if !ok || len(r.RangeEnd) == 0 || r.KeysOnly || r.CountOnly {
		return handle(ctx, request)
	}
	most := min(cmp.Or(b.limits().MaxListed, maxListed), maxListed)
	if most >= maxPage && b.small() {
		return handle(ctx, request)
	}
	fitting, size, err := b.weigh(ctx, string(r.Key), string(r.RangeEnd), r.Limit, r.Revision)
	switch {
	case err != nil:
		return nil, err
	case size > maxPage && r.Limit > 0:
		r.Limit, size = fitting, maxPage
	case size > most && r.Limit <= 0:
		return nil, exhausted(fmt.Sprintf("this list has %d MiB, and the limit for one response is %d MiB: ask for it in pages, as with kubectl --chunk-size",
			size>>20, most>>20))
	}
	if err := b.listed.Acquire(ctx, size); err != nil {
		return nil, err
	}
	defer b.listed.Release(size)
	return handle(ctx, request)
}

// weigh returns how many keys of a list fit into a page, and the size of all its values.
func (b *backend) weigh(ctx context.Context, key, end string, limit, revision int64) (fitting, size int64, err error) {
	_, err = b.read(ctx, revision, func(at int64) (err error) {
		fitting, size, err = b.table.weigh(ctx, key, end, at, max(limit, 0))
		return err
	})
	return fitting, size, err
}
