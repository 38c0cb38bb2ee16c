//go:build linux

package kine

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/postgres"
)

// revisionGap is more revisions than a store is likely to have had between a backup and its restore.
const revisionGap = 1_000_000_000

// Object is one live key.
type Object struct {
	Key   string
	Value []byte
	// Lease is its lifetime in seconds, or zero.
	Lease int64
}

// A Snapshot is a store as of one revision. It is read beside the store, or without one, and holds up no write.
type Snapshot struct {
	Revision int64

	tx *postgres.Snapshot
}

// OpenSnapshot holds one connection, outside the tenants' budget, until Close.
func OpenSnapshot(ctx context.Context, on *postgres.Server, database string) (*Snapshot, error) {
	tx, err := on.Snapshot(ctx, database, followIndexes())
	if err != nil {
		return nil, err
	}
	s := &Snapshot{tx: tx}
	if err := tx.QueryRow(ctx, `SELECT max(id) FROM kine`).Scan(&s.Revision); err != nil {
		s.Close()
		return nil, fmt.Errorf("read the store: %w", err)
	}
	return s, nil
}

// Each visits the objects in the order of their keys. It leaves out the records of compaction, whose keys begin with no slash.
func (s *Snapshot) Each(ctx context.Context, visit func(Object) error) error {
	// Closing rows that were not all read would wait for the rest.
	ctx, cancel := context.WithCancel(ctx)
	rows, _ := s.tx.Query(ctx, `SELECT name, value, coalesce(lease, 0) FROM (SELECT DISTINCT ON (name) *`+latest+`) AS head
		WHERE deleted = 0 ORDER BY name`, "/", "0", s.Revision)
	defer rows.Close()
	defer cancel()
	for rows.Next() {
		var o Object
		if err := rows.Scan(&o.Key, &o.Value, &o.Lease); err != nil {
			return fmt.Errorf("read the store: %w", err)
		}
		if err := visit(o); err != nil {
			return err
		}
	}
	if err := rows.Err(); err != nil {
		return fmt.Errorf("read the store: %w", err)
	}
	return nil
}

// Close ends the snapshot.
func (s *Snapshot) Close() { s.tx.Close() }

// Load makes a database that holds the objects which next gives until it returns nil.
//
// Their revisions lie far beyond the known one, and all before them count as compacted, so every client has to list again.
func Load(ctx context.Context, on *postgres.Server, database string, known int64, next func() (*Object, error)) error {
	pool, err := on.Open(ctx, postgres.Database{Name: database, Create: true, Connections: 1, Own: true})
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pool.Migrate(ctx, "kine", schema); err != nil {
		return err
	}
	revision := revisionBeyond(known)
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		columns := []string{"id", "name", "created", "deleted", "create_revision", "prev_revision", "lease", "value"}
		_, err := tx.CopyFrom(ctx, pgx.Identifier{"kine"}, columns, pgx.CopyFromFunc(func() ([]any, error) {
			o, err := next()
			if o == nil || err != nil {
				return nil, err
			}
			revision++
			return []any{revision, o.Key, 1, 0, 0, 0, o.Lease, o.Value}, nil
		}))
		if err != nil {
			return err
		}
		_, err = tx.Exec(ctx, `UPDATE kine SET id = setval('kine_id_seq', $1), prev_revision = $1 WHERE name = 'compact_rev_key'`, revision+1)
		return err
	})
	if err != nil {
		return fmt.Errorf("load the objects into the store: %w", err)
	}
	return nil
}
