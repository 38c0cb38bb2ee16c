//go:build linux

package kine

import (
	"context"
	"fmt"
	"math"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A store that is full still takes what a deletion or a heartbeat adds: up to smallGrowth at a time, and overdraft in all.
const (
	smallGrowth = 1 << 10
	overdraft   = 16 << 20
)

var errFull = status.Error(codes.ResourceExhausted, "this account's clusters hold all the bytes that its quota allows: delete some objects or a cluster")

// growth is what a row adds to the size of the live values.
func (r *row) growth() int64 {
	if r.deleted {
		return -int64(len(r.oldValue))
	}
	return int64(len(r.value) - len(r.oldValue))
}

// fits reports whether a row may be written to a store with some room left.
func (r *row) fits(room int64) bool {
	growth := r.growth()
	upkeep := !r.created || strings.HasPrefix(r.name, "/registry/leases/")
	return growth <= max(room, 0) || upkeep && growth <= smallGrowth && room > -overdraft
}

func (b *backend) roomLeft() int64 {
	if room := b.room.Load(); room != nil && *room != nil {
		return (*room)()
	}
	return math.MaxInt64 / 2
}

// Limit refuses writes that add more bytes than room returns. Nil lifts the limit. room must not block.
func (s *Store) Limit(room func() int64) { s.backend.room.Store(&room) }

// Full reports whether there is too little room left to count on for a new object.
func (s *Store) Full() bool { return s.backend.roomLeft() < 16*smallGrowth }

// Measure adds up the live values, and returns a function that gives their size from then on without a query.
func (s *Store) Measure(ctx context.Context) (func() int64, error) {
	history := s.backend.history
	revision, before := history.growth()
	var size int64
	err := persist(ctx, func() error {
		from, to := bounds("", "")
		return s.backend.table.pool.QueryRow(ctx, `SELECT coalesce(sum(size), 0)::bigint
			FROM (SELECT DISTINCT ON (name) deleted, octet_length(value) AS size`+latest+`) AS head WHERE deleted = 0`, from, to, revision).Scan(&size)
	})
	if err != nil {
		return nil, fmt.Errorf("measure the store: %w", err)
	}
	return func() int64 {
		_, grown := history.growth()
		return size + grown - before
	}, nil
}
