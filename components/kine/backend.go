//go:build linux

package kine

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"sync/atomic"

	"github.com/k3s-io/kine/pkg/server"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/berth/berth/components/postgres"
)

// streamPage is the most keys of a streamed list that are in memory at once.
const streamPage = 500

// backend implements server.Backend. Every read is pinned to a revision that was committed and published,
// so it never sees a write that a watch has yet to be offered.
type backend struct {
	table   table
	log     *slog.Logger
	history *history
	queue   chan *change
	stopped chan struct{}
	changed func()
	health  health
	// suspect has a value when a reader has found the table behind. confirmed is how many connections the pool
	// had opened when a reader last found it intact.
	suspect   chan struct{}
	confirmed atomic.Int64
	watermark watermark
	// turn is nil unless the table passes between appliances.
	turn        *Turn
	manyWriters bool

	limiter atomic.Pointer[func() Limits]
	bucket  atomic.Pointer[rate.Limiter]
	listed  *semaphore.Weighted
	// disk and removed are the table's size and its compacted revision, as the tidier last saw them.
	disk, removed atomic.Int64
}

func newBackend(pool *postgres.Pool, o Options) *backend {
	b := &backend{
		table: table{pool: pool}, log: o.Log, changed: o.Changed, turn: o.Turn, manyWriters: o.ManyWriters,
		queue: make(chan *change), stopped: make(chan struct{}), listed: semaphore.NewWeighted(maxListed),
		suspect: make(chan struct{}, 1), watermark: watermark(o.Watermark),
	}
	if b.changed == nil {
		b.changed = func() {}
	}
	b.health.log, b.health.changed = b.log, b.changed
	return b
}

func (b *backend) Start(ctx context.Context) error {
	if err := b.table.pool.Migrate(ctx, "kine", schema); err != nil {
		return err
	}
	if b.manyWriters {
		b.table.condition = unwritten
	} else if b.turn != nil {
		if err := b.table.takeTurn(ctx, b.turn.Epoch); err != nil {
			return err
		}
	}
	current, compacted, err := b.table.revisions(ctx)
	if err != nil {
		return fmt.Errorf("read the store's revision: %w", err)
	}
	live, dead, errSizes := b.table.sizes(ctx, current)
	disk, errDisk := b.table.bytes(ctx)
	if err := cmp.Or(errSizes, errDisk); err != nil {
		return fmt.Errorf("measure the store: %w", err)
	}
	b.history = newHistory(current, compacted, live, dead)
	b.disk.Store(disk)
	b.removed.Store(compacted)
	if seen := max(b.watermark.read(), compacted); seen > current {
		return b.startOver(ctx, tip{revision: seen})
	}
	return nil
}

func (b *backend) CurrentRevision(context.Context) (int64, error) {
	current, _ := b.history.revisions()
	return current, nil
}

//nolint:staticcheck // kine names it
func (b *backend) DbSize(ctx context.Context) (int64, error) { return b.table.bytes(ctx) }

// read runs a query as of a revision, where zero means the newest, and returns the newest.
func (b *backend) read(ctx context.Context, revision int64, query func(at int64) error) (int64, error) {
	for {
		if err := b.enter(ctx); err != nil {
			return 0, err
		}
		current, _ := b.history.revisions()
		if revision > current {
			return current, server.ErrFutureRev
		}
		at := cmp.Or(max(revision, 0), current)
		err := query(at)
		if err == nil {
			err = b.confirm(ctx)
		}
		// Checking afterwards also catches a compaction that overtook the query.
		if _, compacted := b.history.revisions(); at >= compacted {
			return current, err
		}
		if revision > 0 {
			return current, server.ErrCompacted
		}
	}
}

func (b *backend) Get(ctx context.Context, key string, revision int64, keysOnly bool) (int64, *server.KeyValue, error) {
	var kv *server.KeyValue
	current, err := b.read(ctx, revision, func(at int64) error {
		heads, err := b.table.heads(ctx, []string{key}, at)
		if kv = nil; len(heads) > 0 && heads[0].live() {
			kv = heads[0].keyValue()
		}
		return err
	})
	if keysOnly && kv != nil {
		kv.Value = nil
	}
	return current, kv, err
}

func (b *backend) List(ctx context.Context, key, end string, limit, revision int64, keysOnly bool) (int64, []*server.KeyValue, error) {
	var rows []*row
	current, err := b.read(ctx, revision, func(at int64) (err error) {
		rows, err = b.table.list(ctx, key, end, at, max(limit, 0), keysOnly)
		return err
	})
	if err != nil {
		return current, nil, err
	}
	kvs := make([]*server.KeyValue, len(rows))
	for i, r := range rows {
		kvs[i] = r.keyValue()
	}
	return current, kvs, nil
}

// ListStream reads page by page, so that a slow client holds no connection.
func (b *backend) ListStream(ctx context.Context, key, end string, limit, revision int64, keysOnly bool) server.ListResult {
	_ = b.enter(ctx) // the first page fails too
	current, _ := b.history.revisions()
	kvs, errs := make(chan *server.KeyValue), make(chan error, 1)
	from, to := bounds(key, end)
	left := cmp.Or(max(limit, 0), math.MaxInt64)
	go func() {
		defer close(errs)
		defer close(kvs)
		for left > 0 {
			page, err := b.page(ctx, cmp.Or(from, "\x00"), to, min(left, streamPage), cmp.Or(revision, current), keysOnly)
			for _, kv := range page {
				select {
				case kvs <- kv:
					from, left = kv.Key+"\x00", left-1
				case <-ctx.Done():
					err = ctx.Err()
				}
			}
			if err != nil || len(page) == 0 {
				errs <- err
				return
			}
		}
	}()
	return server.ListResult{CurrentRevision: current, KVc: kvs, Errorc: errs}
}

// page is List, cut to what fits into a page.
func (b *backend) page(ctx context.Context, key, end string, limit, revision int64, keysOnly bool) (kvs []*server.KeyValue, err error) {
	if !keysOnly && !b.small() {
		if limit, _, err = b.weigh(ctx, key, end, limit, revision); limit == 0 || err != nil {
			return nil, err
		}
	}
	_, kvs, err = b.List(ctx, key, end, limit, revision, keysOnly)
	return kvs, err
}

func (b *backend) Count(ctx context.Context, key, end string, revision int64) (current, count int64, err error) {
	current, err = b.read(ctx, revision, func(at int64) (err error) {
		count, err = b.table.count(ctx, key, end, at)
		return err
	})
	return current, count, err
}

func (b *backend) Create(ctx context.Context, key string, value []byte, lease int64) (int64, error) {
	done := b.submit(ctx, change{kind: create, key: key, value: value, lease: lease})
	if done.err == nil && !done.applied {
		done.err = server.ErrKeyExists
	}
	return done.revision, done.err
}

func (b *backend) Update(ctx context.Context, key string, value []byte, revision, lease int64) (int64, *server.KeyValue, bool, error) {
	done := b.submit(ctx, change{kind: update, key: key, value: value, lease: lease, expected: revision})
	return done.revision, done.kv, done.applied, done.err
}

func (b *backend) Delete(ctx context.Context, key string, revision int64) (int64, *server.KeyValue, bool, error) {
	done := b.submit(ctx, change{kind: remove, key: key, expected: revision})
	return done.revision, done.kv, done.applied, done.err
}
