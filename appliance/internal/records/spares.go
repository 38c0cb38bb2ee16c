//go:build linux

package records

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

const sparesSchema = `CREATE TABLE spares (instance text PRIMARY KEY REFERENCES instances ON DELETE CASCADE, version text NOT NULL)`

// Spare is the record of an instance that no cluster has ever had.
type Spare struct{ Instance, Version string }

// AddSpare marks a new instance, which must have its subnet and port.
func (r *Records) AddSpare(ctx context.Context, s Spare) error {
	return r.exec(ctx, "record the spare", `INSERT INTO spares VALUES ($1, $2)`, s.Instance, s.Version)
}

// Spares lists them.
func (r *Records) Spares(ctx context.Context) ([]Spare, error) {
	rows, _ := r.db.Query(ctx, `SELECT instance, version FROM spares ORDER BY instance`)
	all, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Spare])
	if err != nil {
		return nil, fmt.Errorf("read the spares: %w", err)
	}
	return all, nil
}

// DropSpare takes the mark away for good. It comes before any other use of the instance.
func (r *Records) DropSpare(ctx context.Context, instance string) error {
	return r.exec(ctx, "take the spare", `DELETE FROM spares WHERE instance = $1`, instance)
}
