//go:build linux

package restore

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/openbao/server"
	"github.com/berth/berth/components/postgres"
)

// Databases fills the databases of a restore's new instance from a backup.
type Databases interface {
	// Load takes the objects from next, and the rest from the file.
	Load(ctx context.Context, r records.Restore, file *backup.Reader, next func() (*kine.Object, error)) error
}

// Postgres implements Databases.
type Postgres struct{ *postgres.Server }

// Load implements Databases.
func (p Postgres) Load(ctx context.Context, r records.Restore, file *backup.Reader, next func() (*kine.Object, error)) error {
	// Clients may have seen a higher revision than the backup's. The store that is replaced may be lost or broken, though.
	known := file.Manifest.Revision
	if r.Replaces != "" {
		if old, err := kine.OpenSnapshot(ctx, p.Server, controlplane.Database(r.Replaces)); err == nil {
			known = max(known, old.Revision)
			old.Close()
		} else if postgres.Transient(err) || ctx.Err() != nil {
			return err
		}
	}
	err := kine.Load(ctx, p.Server, controlplane.Database(r.Instance), known, next)
	if err != nil || !file.Manifest.Vault {
		return err
	}
	db, err := p.Open(ctx, postgres.Database{Name: controlplane.VaultDatabase(r.Instance), Create: true, Connections: 1, Own: true})
	if err != nil {
		return err
	}
	defer db.Close()
	if err := db.Migrate(ctx, "vault", server.Schema); err != nil {
		return err
	}
	_, err = db.CopyFrom(ctx, pgx.Identifier{"kv"}, []string{"parent_path", "path", "key", "value"}, pgx.CopyFromFunc(func() ([]any, error) {
		e, err := file.Entry()
		if e == nil || err != nil {
			return nil, err
		}
		return []any{e.Parent, e.Path, e.Key, e.Value}, nil
	}))
	if err != nil {
		return fmt.Errorf("fill the cluster's vault: %w", err)
	}
	return nil
}
