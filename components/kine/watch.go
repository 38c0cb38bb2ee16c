//go:build linux

package kine

import (
	"context"
	"errors"
	"time"

	"github.com/k3s-io/kine/pkg/server"
)

const (
	// catchUpPage is the most rows that a watch that is behind reads at once.
	catchUpPage = 100
	// stallTimeout is how long a watch may leave a batch untaken.
	stallTimeout = 30 * time.Second
)

// Watch feeds every event from a revision on, once and in order, or ends. Zero starts after the newest revision.
func (b *backend) Watch(ctx context.Context, revision int64) server.WatchResult {
	current, compacted := b.history.revisions()
	batches, errs := make(chan server.EventBatch), make(chan error, 1)
	result := server.WatchResult{CurrentRevision: current, Eventc: batches, Errorc: errs}
	if revision > 0 && revision <= compacted {
		close(batches)
		result.CompactRevision = compacted
		return result
	}
	seen := current
	if revision > 0 {
		seen = min(revision-1, current)
	}
	go func() {
		defer close(batches)
		if err := b.feed(ctx, seen, batches); ctx.Err() == nil {
			errs <- err
		}
	}()
	return result
}

func (b *backend) feed(ctx context.Context, seen int64, batches chan<- server.EventBatch) error {
	// The first batch has no events. It tells kine's server how far the watch is, for progress reports.
	for batch := (server.EventBatch{CurrentRev: seen}); ; {
		err := offer(ctx, batch, batches)
		if err == nil {
			batch, err = b.next(ctx, batch.CurrentRev)
		}
		if err != nil {
			return err
		}
	}
}

func offer(ctx context.Context, batch server.EventBatch, batches chan<- server.EventBatch) error {
	// Every watch is offered every commit, so the usual case takes no timer.
	select {
	case batches <- batch:
		return nil
	default:
	}
	select {
	case batches <- batch:
		return nil
	case <-time.After(stallTimeout):
		abortStream(ctx)
		return errors.New("the watch was not read")
	case <-ctx.Done():
		return ctx.Err()
	}
}

// next waits until the store is past a revision, and returns the events that follow it.
func (b *backend) next(ctx context.Context, seen int64) (server.EventBatch, error) {
	for {
		batch, more, inMemory := b.history.since(seen)
		if !inMemory {
			return b.catchUp(ctx, seen, batch.CurrentRev)
		}
		if batch.CurrentRev > seen {
			return batch, nil
		}
		select {
		case <-more:
		case <-ctx.Done():
			return batch, ctx.Err()
		}
	}
}

func (b *backend) catchUp(ctx context.Context, seen, current int64) (server.EventBatch, error) {
	batch := server.EventBatch{CurrentRev: current}
	rows, err := b.table.batch(ctx, seen, current, catchUpPage)
	if err != nil {
		return batch, err
	}
	if _, compacted := b.history.revisions(); seen+1 < compacted {
		return batch, server.ErrCompacted
	}
	for _, r := range rows {
		// Stock kine fills the gaps in its sequence with deletions of keys that never were.
		if !r.deleted || r.prevRevision != 0 {
			batch.Events = append(batch.Events, r.event())
		}
	}
	if len(rows) > 0 {
		batch.CurrentRev = rows[len(rows)-1].id
	}
	return batch, nil
}
