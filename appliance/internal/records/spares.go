//go:build linux

package records

import "context"

const sparesSchema = `CREATE TABLE spares (instance text PRIMARY KEY REFERENCES instances ON DELETE CASCADE, version text NOT NULL)`

// Spare is the record of an instance that no cluster has ever had.
type Spare struct{ Instance, Version string }

// AddSpare marks a new instance, which must have its subnet and port.
func (r *Records) AddSpare(ctx context.Context, s Spare) error {
	return r.exec(ctx, "record the spare", `INSERT INTO spares VALUES ($1, $2)`, s.Instance, s.Version)
}

// Spares lists them.
func (r *Records) Spares(ctx context.Context) ([]Spare, error) {
	return queryAll[Spare](ctx, r, "read the spares", `SELECT instance, version FROM spares ORDER BY instance`)
}

// DropSpare takes the mark away for good. It comes before any other use of the instance.
func (r *Records) DropSpare(ctx context.Context, instance string) error {
	return r.exec(ctx, "delete the spare's record", `DELETE FROM spares WHERE instance = $1`, instance)
}
