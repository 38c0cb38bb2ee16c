//go:build linux

package restore

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/jackc/pgx/v5"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/openbao/server"
	"github.com/berth/berth/components/postgres"
)

// Databases fills the databases of a restore's new instance from a backup.
type Databases interface {
	Load(context.Context, records.Restore, *backup.Reader) error
}

// Postgres implements Databases.
type Postgres struct{ *postgres.Server }

// Load implements Databases.
func (p Postgres) Load(ctx context.Context, r records.Restore, file *backup.Reader) error {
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
	err := kine.Load(ctx, p.Server, controlplane.Database(r.Instance), known, func() (*kine.Object, error) {
		o, err := file.Object()
		if o == nil || err != nil {
			return nil, err
		}
		return &kine.Object{Key: o.Key, Value: o.Value, Lease: o.Lease}, nil
	})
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

// checkVolumes refuses a restore in place that would destroy a volume on a rented node.
func checkVolumes(ctx context.Context, nodes Nodes, key types.NamespacedName, file io.Reader) error {
	missing, err := nodes.VolumesMissing(ctx, key, func() (map[string]bool, error) { return volumesIn(file) })
	if err != nil || missing.Count == 0 {
		return err
	}
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusConflict, Reason: api.ReasonVolumesAtRisk,
		Message: fmt.Sprintf("the backup does not know these volumes, which would be destroyed: %s; copy their data off first, or set deleteVolumes=true", missing),
		Details: &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: api.ReasonVolumesAtRisk, Message: missing.String()}}},
	}}
}

// volumesIn returns the names of a backup's PersistentVolumes.
func volumesIn(from io.Reader) (map[string]bool, error) {
	file, err := backup.NewReader(from)
	if err != nil {
		return nil, err
	}
	names := map[string]bool{}
	for {
		o, err := file.Object()
		if o == nil || err != nil {
			return names, err
		}
		if name, ok := strings.CutPrefix(o.Key, "/registry/persistentvolumes/"); ok {
			names[name] = true
		}
	}
}
