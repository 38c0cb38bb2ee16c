//go:build linux

package postgres

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// Migrate brings one part of a database to its newest format, in one transaction. The format's version is the
// number of steps that have run, so steps are only ever appended. A newer format is refused untouched.
func (p *Pool) Migrate(ctx context.Context, part string, steps ...string) error {
	err := pgx.BeginFunc(ctx, p, func(tx pgx.Tx) error {
		// Appliances that share the database take turns.
		if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock(0); CREATE TABLE IF NOT EXISTS berth_format (part text PRIMARY KEY, version integer NOT NULL)`); err != nil {
			return err
		}
		var version int
		if err := tx.QueryRow(ctx, `SELECT coalesce(max(version), 0) FROM berth_format WHERE part = $1`, part).Scan(&version); err != nil {
			return err
		}
		if version > len(steps) {
			return fmt.Errorf("it has format %d and this Berth knows formats up to %d: run the newer Berth that wrote it", version, len(steps))
		}
		if version == len(steps) {
			return nil
		}
		for _, step := range steps[version:] {
			if _, err := tx.Exec(ctx, step); err != nil {
				return err
			}
		}
		_, err := tx.Exec(ctx, `INSERT INTO berth_format VALUES ($1, $2) ON CONFLICT (part) DO UPDATE SET version = $2`, part, len(steps))
		return err
	})
	if err != nil {
		return fmt.Errorf("open the %s tables: %w", part, explainLogin(err))
	}
	return nil
}
