//go:build linux

package records

import (
	"context"
	"errors"
	"time"

	"github.com/berth/berth/appliance/api"
)

// The table has a format of its own, so that a release which does not know it can still open the others.
const definitionsSchema = `CREATE TABLE definitions (
	instance text PRIMARY KEY REFERENCES instances ON DELETE CASCADE, cluster jsonb NOT NULL, orphaned_at timestamptz)`

// Definition is a copy of what an instance's Cluster object said, from which that can be made again if it is lost.
type Definition struct {
	Instance string
	Cluster  api.Cluster
	// OrphanedAt is when the object was found to be gone, or nil.
	OrphanedAt *time.Time
}

// ErrNoOrphan reports an instance that is gone, or that a cluster has.
var ErrNoOrphan = errors.New("no such orphan")

// Define records the Cluster of an instance that has a subnet and a port, and ends its time as an orphan.
func (r *Records) Define(ctx context.Context, instance string, cluster *api.Cluster) error {
	return r.exec(ctx, "record the cluster's definition", `INSERT INTO definitions SELECT id, $2 FROM instances WHERE id = $1
		AND NOT EXISTS (SELECT FROM definitions WHERE instance = $1 AND cluster = $2 AND orphaned_at IS NULL)
		ON CONFLICT (instance) DO UPDATE SET cluster = $2, orphaned_at = NULL`, instance, cluster)
}

// Definitions lists those of all instances.
func (r *Records) Definitions(ctx context.Context) ([]Definition, error) {
	return queryAll[Definition](ctx, r, "read the clusters' definitions", `SELECT instance, cluster, orphaned_at FROM definitions`)
}

// SetOrphanedAt records since when an instance has had no Cluster. Nil says that it has one.
func (r *Records) SetOrphanedAt(ctx context.Context, instance string, at *time.Time) error {
	return r.exec(ctx, "record whether the instance is an orphan", `UPDATE definitions SET orphaned_at = $2 WHERE instance = $1`, instance, at)
}

// Definition returns an instance's, or ErrNoOrphan if it has none.
func (r *Records) Definition(ctx context.Context, instance string) (Definition, error) {
	return queryOne[Definition](ctx, r, "read the cluster's definition", ErrNoOrphan,
		`SELECT instance, cluster, orphaned_at FROM definitions WHERE instance = $1`, instance)
}

// Abandon removes each sign that an instance was a cluster's. It comes before the first step that destroys its data.
func (r *Records) Abandon(ctx context.Context, instance string) error {
	return r.exec(ctx, "record that the data is being removed", `WITH forgotten AS (DELETE FROM definitions WHERE instance = $1)
		UPDATE instances SET bootstrapped = false WHERE id = $1`, instance)
}
