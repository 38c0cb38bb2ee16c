//go:build linux

package kine

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/sleep"
)

// This file has the two ways in which appliances share a table: in turns, or all at once.

// followInterval is how late a watch may hear of another writer's change.
const followInterval = 250 * time.Millisecond

// Turn is the right to be a table's only writer.
type Turn struct {
	// Epoch rises from each holder to the next. Once a store has been opened with one, the database takes no write with a lower.
	Epoch int64
	// Held reports whether the holder's lease still runs. It must not block.
	Held func() bool
}

var (
	errLapsed = status.Error(codes.Unavailable, "this appliance's lease on the cluster has expired")
	// errWithheld is the outcome of an insert whose condition did not hold.
	errWithheld = errors.New("the table has another writer")
)

// takeTurn waits for a write of the last holder's that is under way, since each locks the row.
func (t *table) takeTurn(ctx context.Context, epoch int64) error {
	if err := t.pool.Migrate(ctx, "writer", `CREATE TABLE berth_writer (epoch bigint NOT NULL); INSERT INTO berth_writer VALUES (0)`); err != nil {
		return err
	}
	// A failover can take the table back to a lower epoch, and never to a higher one.
	t.condition = fmt.Sprintf(`EXISTS (SELECT FROM berth_writer WHERE epoch <= %d FOR SHARE)`, epoch)
	return t.claimEpoch(ctx, epoch)
}

func (t table) claimEpoch(ctx context.Context, epoch int64) error {
	result, err := t.pool.Exec(ctx, `UPDATE berth_writer SET epoch = $1 WHERE epoch <= $1`, epoch)
	if err == nil && result.RowsAffected() == 0 {
		err = errWithheld
	}
	if err != nil {
		return fmt.Errorf("take the store over: %w", err)
	}
	return nil
}

// unwritten is the condition of an insert beside other writers. The primary key would miss an id that has been compacted.
const unwritten = `NOT EXISTS (SELECT FROM kine WHERE id >= $1)`

// enter comes before each read and each commit.
func (b *backend) enter(ctx context.Context) error {
	if b.turn != nil && !b.turn.Held() {
		return errLapsed
	}
	if b.manyWriters {
		return b.follow(ctx)
	}
	return nil
}

// follow publishes what other writers have committed. Each takes the next ids or fails, so commits come in the order of their ids.
func (b *backend) follow(ctx context.Context) error {
	for {
		seen := b.history.tip()
		rows, err := b.table.between(ctx, seen.revision, math.MaxInt64, maxBatch)
		if err != nil {
			return err
		}
		state, err := probe(ctx, b.table, seen)
		if err != nil {
			return err
		} else if !state.intact {
			return b.behind()
		}
		if b.history.skipTo(state.compacted); seen.revision+1 >= state.compacted {
			if b.history.publish(rows); len(rows) < maxBatch {
				return nil
			}
		}
	}
}

func (b *backend) keepFollowing(ctx context.Context) {
	for range sleep.Ticks(ctx, followInterval) {
		// The limit lets go of a connection that has been cut.
		looking, cancel := context.WithTimeout(ctx, 5*time.Second)
		_ = b.follow(looking) // the next request meets the same error
		cancel()
	}
}
