//go:build linux

package kine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/k3s-io/kine/pkg/server"
	core "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
)

// An apiserver compacts every 5 minutes, whatever has been written. In between, the store bounds its history by size.
const (
	maxHistory = 64 << 20
	// A store is quiet when it has gone quietTime without passing a mark.
	maxQuietHistory = 8 << 20
	quietTime       = 30 * time.Second
	// firstQuiet gives adopted members the time to resume their watches.
	firstQuiet = 5 * time.Second
	// keptRevisions is how much history outlasts the compaction at a store's start, within maxQuietHistory.
	keptRevisions = 1000
	// compactBatch is how many revisions one transaction compacts.
	compactBatch = 1000
	// vacuumAfter is how much is removed before PostgreSQL is asked to use the space again. By itself it looks seldom.
	vacuumAfter = 8 << 20
	// maxRewritten bounds the table that is written anew to give space back, since requests wait meanwhile.
	maxRewritten = 64 << 20
	// lagPatience is how long a compaction may take before it is reported.
	lagPatience = 2 * time.Second
)

// Usage is what a store takes of the host.
type Usage struct {
	// Objects is the size of the live values, and Disk that of the table with its history and its indexes.
	Objects, Disk int64
	// Lag is how many revisions are compacted, and have yet to be removed from the table.
	Lag int64
}

// Usage needs no query, so it also answers while the table is locked.
func (s *Store) Usage() Usage {
	b := s.backend
	_, compacted := b.history.revisions()
	live, _ := b.history.sizes()
	return Usage{Objects: live, Disk: b.disk.Load(), Lag: max(compacted-b.removed.Load(), 0)}
}

// Compact refuses older reads from now on, and leaves the rows to the tidier.
func (b *backend) Compact(_ context.Context, revision int64) (int64, error) {
	return b.history.forget(revision)
}

// A tidier removes what is compacted, and gives its space back. An idle store's has no timer.
type tidier struct {
	*backend
	// vacuumed is what had been forgotten at the last vacuum, and rewritten the table's size after it was last written anew,
	// when its objects came to rewrittenLive.
	vacuumed, rewritten, rewrittenLive int64
}

func (t *tidier) run(ctx context.Context) {
	// A cluster may sleep too often for its apiserver's own compaction to come round.
	opened, compacted := t.history.revisions()
	backlog := opened-compacted >= 2*keptRevisions
	for timer, quiet := time.NewTimer(firstQuiet), false; ; quiet = false {
		select {
		case <-ctx.Done():
			return
		case <-t.history.untidy:
			if !backlog {
				timer.Reset(quietTime)
			}
			t.history.shed(maxHistory)
		case <-timer.C:
			if quiet = true; backlog {
				_, _ = t.history.forget(opened - keptRevisions) // the apiserver may have come first
				backlog = false
			}
			t.history.shed(maxQuietHistory)
		}
		late := time.AfterFunc(lagPatience, t.changed)
		if err := t.tidy(ctx, quiet); err != nil && ctx.Err() == nil {
			if timer.Reset(quietTime); !errors.Is(err, errInUse) && !errors.Is(err, errLapsed) {
				t.log.Warn("compaction failed; it will be retried", "err", err)
			}
		}
		if !late.Stop() {
			t.changed()
		}
	}
}

func (t *tidier) tidy(ctx context.Context, quiet bool) error {
	forgotten := t.history.forgottenBytes()
	if err := t.remove(ctx); err != nil {
		return fmt.Errorf("remove old revisions: %w", err)
	}
	if forgotten-t.vacuumed >= vacuumAfter {
		if err := t.table.vacuum(ctx); err != nil {
			return fmt.Errorf("vacuum the table: %w", err)
		}
		t.vacuumed = forgotten
	}
	disk, err := t.table.bytes(ctx)
	live, dead := t.history.sizes()
	if live < t.rewrittenLive/2 {
		t.rewritten = 0
	}
	// A row holds its value and the one before, so twice the live size is the least.
	if err == nil && quiet && live <= maxRewritten && disk > max(4*live+dead+vacuumAfter, 2*t.rewritten) {
		if err := t.table.rewrite(ctx); err != nil {
			return fmt.Errorf("shrink the table: %w", err)
		}
		disk, err = t.table.bytes(ctx)
		t.rewritten, t.rewrittenLive = disk, live
	}
	if err != nil {
		return fmt.Errorf("read the table's size: %w", err)
	}
	t.disk.Store(disk)
	return nil
}

// remove goes on from what the table records, so a pass that failed is made up for by the next.
func (t *tidier) remove(ctx context.Context) error {
	_, goal := t.history.revisions()
	if goal <= t.removed.Load() {
		return nil
	}
	_, from, err := t.table.revisions(ctx)
	for err == nil && from < goal {
		t.removed.Store(from)
		to := min(from+compactBatch, goal)
		if err = t.enter(ctx); err == nil {
			from, err = t.table.compact(ctx, from, to)
		}
	}
	if err == nil {
		t.removed.Store(from)
	}
	return err
}

// The keys of an apiserver's Events lie between these.
const firstEvent, afterEvents = "/registry/events/", "/registry/events0"

// dropOldEvents deletes the Events whose time to live is over. Kine's timers start anew each time that a store opens, so they
// never fire in a cluster that sleeps more often than that.
func (b *backend) dropOldEvents(ctx context.Context) error {
	for from := firstEvent; ; {
		page, err := b.page(ctx, from, afterEvents, streamPage, 0, false)
		if err != nil {
			return fmt.Errorf("list the events: %w", err)
		} else if len(page) == 0 {
			return nil
		}
		for _, kv := range page {
			if from = kv.Key + "\x00"; !outlived(kv) {
				continue
			}
			if _, _, _, err := b.Delete(ctx, kv.Key, kv.ModRevision); err != nil {
				return fmt.Errorf("delete %s: %w", kv.Key, err)
			}
		}
	}
}

// outlived goes by an Event's own times, since the table has none. Kine's lease is a number of seconds.
func outlived(kv *server.KeyValue) bool {
	var event core.Event
	if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(kv.Value, nil, &event); err != nil || kv.Lease <= 0 {
		return false
	}
	times := []time.Time{event.CreationTimestamp.Time, event.LastTimestamp.Time}
	if event.Series != nil {
		times = append(times, event.Series.LastObservedTime.Time)
	}
	return time.Since(slices.MaxFunc(times, time.Time.Compare)) > time.Duration(kv.Lease)*time.Second
}
