//go:build linux

package kine

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/k3s-io/kine/pkg/server"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// One commit holds at most this many changes, and stops growing at this many bytes.
const (
	maxBatch      = 128
	maxBatchBytes = 4 << 20
)

type changeKind int

const (
	create changeKind = iota
	update
	remove
)

// A change is a write that waits for the next commit.
type change struct {
	kind  changeKind
	key   string
	value []byte
	lease int64
	// expected is the revision that the key must have. A removal with zero takes any.
	expected int64
	done     chan outcome
}

type outcome struct {
	revision int64
	// kv is the key as written, or as it stands if the change did not apply.
	kv      *server.KeyValue
	applied bool
	err     error
}

func (b *backend) submit(ctx context.Context, c change) outcome {
	if err := b.pace(ctx, &c); err != nil {
		return outcome{err: err}
	}
	c.done = make(chan outcome, 1)
	select {
	case b.queue <- &c:
	case <-b.stopped:
		return outcome{err: context.Canceled}
	case <-ctx.Done():
		return outcome{err: ctx.Err()}
	}
	select {
	case done := <-c.done:
		return done
	case <-ctx.Done():
		return outcome{err: ctx.Err()}
	}
}

// write is the table's only writer. Changes that arrive during one commit share the next. In between, it verifies the table.
func (b *backend) write(ctx context.Context) {
	defer close(b.stopped)
	for probes := time.NewTicker(probeInterval); ; {
		select {
		case <-ctx.Done():
			return
		case first := <-b.queue:
			b.settle(ctx, b.gather(first))
			continue
		case <-b.suspect:
		case <-probes.C:
		}
		_ = b.verify(ctx) // requests meet the same error, and the next probe tries again
		if b.health.get().Unwritable != nil {
			probes.Reset(refusedProbeInterval)
		} else {
			probes.Reset(probeInterval)
		}
	}
}

func (b *backend) gather(first *change) []*change {
	batch := []*change{first}
	for size := len(first.value); len(batch) < maxBatch && size < maxBatchBytes; {
		select {
		case next := <-b.queue:
			batch, size = append(batch, next), size+len(next.value)
		default:
			return batch
		}
	}
	return batch
}

// settle answers each change. If the database refuses a batch, its changes go one by one, so that a bad one fails alone.
func (b *backend) settle(ctx context.Context, batch []*change) {
	outcomes, err := b.commit(ctx, batch)
	if errors.Is(err, errBehind) {
		if err = b.verify(ctx); err == nil {
			outcomes, err = b.commit(ctx, batch)
		}
	}
	refused := refusesAllWrites(err)
	if refused {
		b.health.wrote(err)
		err = status.Error(codes.Unavailable, "the write was refused: "+b.health.get().Unwritable.Error())
	}
	for i, c := range batch {
		switch {
		case err == nil:
			c.done <- outcomes[i]
		case len(batch) > 1 && !refused && ctx.Err() == nil:
			b.settle(ctx, batch[i:i+1])
		default:
			c.done <- outcome{err: err}
		}
	}
}

func (b *backend) commit(ctx context.Context, batch []*change) ([]outcome, error) {
	keys := make([]string, len(batch))
	for i, c := range batch {
		keys[i] = c.key
	}
	// Most creations are of names that were never used. Assuming so saves asking for their heads.
	// Beside other writers, a commit whose answer was lost would then be taken for one of theirs.
	for assume := !b.manyWriters && !slices.ContainsFunc(batch, func(c *change) bool { return c.kind != create }); ; assume = false {
		err := b.enter(ctx)
		revision, _ := b.history.revisions()
		var heads []*row
		if err == nil && !assume {
			heads, err = b.table.heads(ctx, keys, revision)
		}
		if err != nil {
			return nil, err
		}
		rows, outcomes := plan(batch, heads, revision, b.limits())
		if assume && len(rows) < len(batch) {
			continue
		} else if len(rows) == 0 {
			return outcomes, b.confirm(ctx)
		}
		err = b.table.insert(ctx, rows, assume)
		if err == nil {
			b.health.wrote(nil)
			b.history.publish(rows)
			return outcomes, nil
		}
		withheld := errors.Is(err, errWithheld)
		if withheld && assume {
			continue
		}
		if withheld {
			if state, err := probe(ctx, b.table, tip{revision: revision}); err != nil || !state.intact {
				return nil, cmp.Or(err, errBehind)
			}
		}
		if withheld && b.turn != nil {
			return nil, errLapsed
		}
		if refusal, ok := errors.AsType[*pgconn.PgError](err); !withheld && (!ok || refusal.Code != pgerrcode.UniqueViolation) {
			return nil, err
		}
		// The ids are taken: by an attempt of ours whose answer was lost, by the last write of a daemon that died, or by another writer.
		landed, readErr := b.table.between(ctx, revision, math.MaxInt64, maxBatch)
		if readErr != nil || len(landed) == 0 {
			return nil, errors.Join(err, readErr)
		}
		ours := slices.EqualFunc(landed[:min(len(landed), len(rows))], rows, sameRow)
		if ours || !b.manyWriters {
			b.history.publish(landed)
		}
		if ours {
			return outcomes, nil
		}
	}
}

func sameRow(a, b *row) bool {
	return a.id == b.id && a.name == b.name && a.deleted == b.deleted && a.prevRevision == b.prevRevision && bytes.Equal(a.value, b.value)
}

// plan applies changes in order to the keys' newest rows, and returns the rows that follow revision.
func plan(batch []*change, heads []*row, revision int64, limits Limits) (rows []*row, outcomes []outcome) {
	newest := make(map[string]*row, len(batch))
	for _, head := range heads {
		newest[head.name] = head
	}
	for _, c := range batch {
		head := newest[c.key]
		if !c.appliesTo(head) {
			refused := outcome{revision: revision}
			if head.live() {
				refused.kv = head.keyValue()
			}
			outcomes = append(outcomes, refused)
			continue
		}
		next := &row{id: revision + 1, name: c.key, created: c.kind == create, deleted: c.kind == remove, lease: c.lease, value: c.value}
		if head != nil {
			next.prevRevision = head.id
		}
		if head.live() {
			next.createRevision, next.oldValue = head.keyValue().CreateRevision, head.value
		}
		if !next.fits(limits.Room, limits.Essential) {
			outcomes = append(outcomes, outcome{revision: revision, err: exhausted(limits.Full)})
			continue
		}
		newest[c.key], revision, limits.Room = next, next.id, limits.Room-next.growth()
		rows = append(rows, next)
		outcomes = append(outcomes, outcome{revision: revision, kv: next.keyValue(), applied: true})
	}
	return rows, outcomes
}

func (c *change) appliesTo(head *row) bool {
	if c.kind == create {
		return !head.live()
	}
	return head.live() && (head.id == c.expected || c.kind == remove && c.expected == 0)
}
