//go:build linux

package app

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/postgres"
)

// Ledger is what an app must remember, as JSON under keys.
type Ledger interface {
	// Read returns the entries whose keys start with a prefix.
	Read(ctx context.Context, prefix string) (map[string][]byte, error)
	// Write stores all the entries durably, or none. A nil value deletes its key.
	Write(ctx context.Context, entries map[string]any) error
}

// Load returns a ledger's entries under a prefix, by the rest of their keys.
func Load[T any](ctx context.Context, ledger Ledger, prefix string) (map[string]T, error) {
	entries, err := ledger.Read(ctx, prefix)
	if err != nil {
		return nil, err
	}
	values := make(map[string]T, len(entries))
	for key, text := range entries {
		var value T
		if err := json.Unmarshal(text, &value); err != nil {
			return nil, fmt.Errorf("read %s from the market's ledger: %w", key, err)
		}
		values[key[len(prefix):]] = value
	}
	return values, nil
}

// Ledgers is the table that holds every app's ledger. A change to what the entries mean needs a step in its migration.
type Ledgers struct{ db *postgres.Pool }

// OpenLedgers brings the table to its newest format.
func OpenLedgers(ctx context.Context, db *postgres.Pool) (Ledgers, error) {
	return Ledgers{db}, db.Migrate(ctx, "trade", `CREATE TABLE trade_ledger (app text, key text, value bytea NOT NULL, PRIMARY KEY (app, key))`)
}

// Of returns an app's ledger.
func (l Ledgers) Of(app string) Ledger { return ledger{l.db, app} }

// Drop removes an app's ledger.
func (l Ledgers) Drop(ctx context.Context, app string) error {
	if _, err := l.db.Exec(ctx, `DELETE FROM trade_ledger WHERE app = $1`, app); err != nil {
		return fmt.Errorf("remove a ledger: %w", err)
	}
	return nil
}

type ledger struct {
	db  *postgres.Pool
	app string
}

func (l ledger) Read(ctx context.Context, prefix string) (map[string][]byte, error) {
	rows, _ := l.db.Query(ctx, `SELECT key, value FROM trade_ledger WHERE app = $1 AND starts_with(key, $2)`, l.app, prefix)
	entries := map[string][]byte{}
	var key string
	var value []byte
	_, err := pgx.ForEachRow(rows, []any{&key, &value}, func() error {
		entries[key] = value
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("read the market's ledger: %w", err)
	}
	return entries, nil
}

func (l ledger) Write(ctx context.Context, entries map[string]any) error {
	// A batch is one transaction.
	var batch pgx.Batch
	for key, value := range entries {
		if value == nil {
			batch.Queue(`DELETE FROM trade_ledger WHERE app = $1 AND key = $2`, l.app, key)
			continue
		}
		text, err := json.Marshal(value)
		if err != nil {
			return fmt.Errorf("encode %s: %w", key, err)
		}
		batch.Queue(`INSERT INTO trade_ledger VALUES ($1, $2, $3) ON CONFLICT (app, key) DO UPDATE SET value = $3`, l.app, key, text)
	}
	if err := l.db.SendBatch(ctx, &batch).Close(); err != nil {
		return fmt.Errorf("write the market's ledger: %w", err)
	}
	return nil
}
