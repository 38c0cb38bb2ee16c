//go:build linux

package kine

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/fsutil"
	"github.com/berth/berth/internal/sleep"
)

// This file deals with a table that has lost its newest rows, as it does in a failover to an asynchronous replica.
// Clients then have objects in their caches that the table lacks, and revisions that it would hand out a second time.

const (
	// probeInterval is how often a store looks at its database, and refusedProbeInterval how often while that takes no writes.
	probeInterval        = 5 * time.Second
	refusedProbeInterval = time.Second
)

// errBehind is the answer while the table lacks a revision that clients may have seen. An etcd client repeats a read that gets it.
var errBehind = status.Error(codes.Unavailable, "the database is missing its newest writes, which can happen after a failover")

// A tip is the newest revision that clients may have seen, with its row if that is known.
type tip struct {
	revision int64
	row      *row
}

// tableState is the result of a probe.
type tableState struct {
	intact, readOnly bool
	compacted        int64
}

type querier interface {
	QueryRow(ctx context.Context, query string, args ...any) pgx.Row
}

// probe looks for the tip in the table. It compares the row, since another writer may have used a lost revision again.
// Only a compaction beyond the tip accounts for a row that is gone.
func probe(ctx context.Context, db querier, at tip) (state tableState, err error) {
	var name *string
	var sum [sha256.Size]byte
	if at.row != nil {
		name, sum = &at.row.name, sha256.Sum256(at.row.value)
	}
	err = db.QueryRow(ctx, `SELECT
		coalesce((SELECT $2::text IS NULL OR name = $2 AND sha256(coalesce(value, '')) = $3 FROM kine WHERE id = $1), compacted > $1),
		current_setting('transaction_read_only')::bool, compacted
		FROM (SELECT coalesce(max(prev_revision), 0) AS compacted FROM kine WHERE name = 'compact_rev_key') AS compaction`,
		at.revision, name, sum[:]).Scan(&state.intact, &state.readOnly, &state.compacted)
	return state, err
}

// revisionBeyond returns one that no client has seen, if known is the newest that the caller has heard of. It also lies
// beyond the time in microseconds, and so beyond the revisions of any earlier jump, on whichever appliance.
func revisionBeyond(known int64) int64 { return max(known+revisionGap, time.Now().UnixMicro()) }

// jump compacts all of a table that lacks the tip, and moves its revision far ahead. It returns the new revision if it
// got as far as the commit. It does nothing if the tip is there after all: an earlier probe may have asked a replica that was catching up.
func (t table) jump(ctx context.Context, at tip) (revision int64, err error) {
	err = pgx.BeginFunc(ctx, t.pool, func(tx pgx.Tx) error {
		// Another appliance's insert must not land below the new revision.
		if _, err := tx.Exec(ctx, `LOCK TABLE kine IN SHARE ROW EXCLUSIVE MODE`); err != nil {
			return err
		}
		state, err := probe(ctx, tx, at)
		if err != nil || state.intact {
			return err
		}
		var newest int64
		if err := tx.QueryRow(ctx, `SELECT coalesce(max(id), 0) FROM kine`).Scan(&newest); err != nil {
			return err
		}
		ahead := revisionBeyond(max(newest, at.revision))
		if _, err := tx.Exec(ctx, compaction, min(state.compacted, newest), ahead); err != nil {
			return err
		}
		_, err = tx.Exec(ctx, `WITH moved AS (DELETE FROM kine WHERE name = 'compact_rev_key')
			INSERT INTO kine VALUES (setval('kine_id_seq', $1), 'compact_rev_key', 1, 0, 0, $1, 0, '')`, ahead)
		if err == nil {
			revision = ahead
		}
		return err
	})
	return revision, err
}

// verify runs on the writer's goroutine. If the table has lost rows, it ends every watch and refuses every earlier
// revision, which makes clients list again.
func (b *backend) verify(ctx context.Context) error {
	if b.turn != nil && !b.turn.Held() {
		return errLapsed
	}
	at := b.history.tip()
	state, err := probe(ctx, b.table, at)
	if err != nil {
		return err
	}
	switch b.health.probed(state.readOnly); {
	case state.intact:
		return nil
	case state.readOnly:
		return postgres.ErrReadOnly
	}
	return b.startOver(ctx, at)
}

func (b *backend) startOver(ctx context.Context, at tip) error {
	if b.turn != nil {
		// The turn may be among what was lost, or be another appliance's by now.
		if err := b.table.claimEpoch(ctx, b.turn.Epoch); err != nil {
			return err
		}
	}
	// The sizes come first, so that nothing can fail between the jump and its publication.
	live, _, err := b.table.sizes(ctx, at.revision)
	if err != nil {
		return err
	}
	revision, err := b.table.jump(ctx, at)
	if revision == 0 {
		return err
	}
	// If the commit's answer was lost, the next probe finds out whether it took place.
	if b.history.restartAt(revision, live); err != nil {
		err = fmt.Errorf("advance the store's revision: %w", err)
	}
	b.health.lost(at.revision)
	return err
}

// confirm comes after a read. A failover ends connections, so the first read since a new one was opened probes the table.
func (b *backend) confirm(ctx context.Context) error {
	opened := b.table.pool.Stat().NewConnsCount()
	if opened == b.confirmed.Load() {
		return nil
	}
	state, err := probe(ctx, b.table, b.history.tip())
	if err != nil {
		return err
	} else if !state.intact {
		return b.behind()
	}
	b.confirmed.Store(opened)
	return nil
}

// behind has the writer verify the table, and returns errBehind.
func (b *backend) behind() error {
	channel.Notify(b.suspect)
	return errBehind
}

// watermarkInterval is how far the file may lag behind a busy store.
const watermarkInterval = 50 * time.Millisecond

// A watermark is the path of a file with a store's newest revision, which shows a loss that happened while the store was closed.
// The file is never ahead of what was committed, so one that is old or missing only hides such a loss, and it needs no fsync.
type watermark string

// read returns zero if the file is missing or damaged.
func (w watermark) read() int64 {
	revision, err := strconv.ParseInt(fsutil.Attribute(string(w)), 10, 64)
	if err != nil || revision > 1<<62 {
		return 0
	}
	return revision
}

// follow keeps the file current until ctx has ended and the writer has stopped.
func (w watermark) follow(ctx context.Context, h *history, stopped <-chan struct{}) error {
	file, err := os.OpenFile(string(w), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	for last := false; ; {
		revision, more := h.await()
		// With a fixed width, each write replaces the one before.
		if _, err = file.WriteAt(fmt.Appendf(nil, "%019d\n", revision), 0); last {
			return err
		}
		sleep.For(ctx, watermarkInterval)
		select {
		case <-more:
		case <-stopped:
			last = true
		}
	}
}
