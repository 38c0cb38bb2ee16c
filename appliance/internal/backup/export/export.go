//go:build linux

// Package export writes backups of clusters. It reads only the databases, the vault and the volumes, so it wakes nothing.
package export

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/semaphore"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/refusal"
)

const (
	// MaxTransfers is how many backups and restores use the database at once. Each has up to two connections outside the budget.
	MaxTransfers = 2
	// directLimit is how long a backup's reader may keep its snapshots open when the disk has no room for a copy.
	directLimit = time.Minute
	// attempts is how often a backup begins while volumes are being made.
	attempts = 3
)

// Exporter is safe for concurrent use.
type Exporter struct {
	// Objects reads without a cache.
	Objects  client.Client
	Records  *records.Records
	Vault    vault.Vault
	Postgres *postgres.Server
	Volumes  *volumes.Service
	Nodes    Nodes
	// Appliance is this one's id.
	Appliance string
	StateDir  string
	// Transfers has MaxTransfers places, and is shared with restores.
	Transfers *semaphore.Weighted
}

// BackUp streams a backup that needs no other file.
func (e *Exporter) BackUp(ctx context.Context, cluster *api.Cluster, withVolumes bool, to io.Writer) error {
	contents, err := e.Open(ctx, cluster, withVolumes)
	if err != nil {
		return err
	}
	defer contents.Close()
	return contents.Write(to)
}

// Open takes a backup, whose contents the caller must close. With volumes, it fails unless each PersistentVolume has its own.
func (e *Exporter) Open(ctx context.Context, cluster *api.Cluster, withVolumes bool) (*backup.Contents, error) {
	if cluster.DeletionTimestamp != nil {
		return nil, refusal.New(http.StatusConflict, "cluster %s is being deleted", cluster.Name)
	}
	for attempt := 1; ; attempt++ {
		if contents, err := e.open(ctx, cluster, withVolumes); !errors.Is(err, errNewVolume) || attempt == attempts {
			return contents, err
		}
	}
}

func (e *Exporter) open(ctx context.Context, cluster *api.Cluster, withVolumes bool) (contents *backup.Contents, err error) {
	if err := e.Transfers.Acquire(ctx, 1); err != nil {
		return nil, fmt.Errorf("wait for other backups and restores: %w", err)
	}
	closeSpool, closeVolumes := func() {}, func() {}
	// The volumes may take hours, and need neither the database nor the state directory.
	release := sync.OnceFunc(func() { closeSpool(); e.Transfers.Release(1) })
	closeAll := func() { release(); closeVolumes() }
	defer func() {
		if err != nil {
			closeAll()
		}
	}()
	contents, check := &backup.Contents{Close: closeAll}, func(kine.Object) error { return nil }
	if withVolumes {
		snapshot, err := e.snapshotVolumes(ctx, cluster)
		if err != nil {
			return nil, err
		}
		contents.Disks, check, closeVolumes = snapshot.disks(ctx), snapshot.check, snapshot.close
	}
	if len(contents.Disks) > 0 {
		if contents.Secret, err = e.secret(ctx, cluster.Status.Instance); err != nil {
			return nil, fmt.Errorf("read the cluster's keys: %w", err)
		}
	}
	spooled, done, err := target.Spool{Dir: e.StateDir, DirectLimit: directLimit}.Open(ctx, func(ctx context.Context, to io.Writer) error {
		return e.write(ctx, cluster, check, to)
	})
	if err != nil {
		return nil, err
	}
	closeSpool, contents.Cluster = done, releasing{spooled, release}
	return contents, nil
}

// A releasing reader calls release at its end.
type releasing struct {
	from    io.Reader
	release func()
}

func (r releasing) Read(into []byte) (int, error) {
	n, err := r.from.Read(into)
	if err != nil {
		r.release()
	}
	return n, err
}

// secret is one that a restore keeps, so that the chunks from before it are still of use.
func (e *Exporter) secret(ctx context.Context, instance string) ([]byte, error) {
	bundle, err := e.Vault.Get(ctx, controlplane.IdentityPath(instance))
	if err != nil {
		return nil, err
	}
	identity, err := kube.ParseIdentity(bundle, instance)
	if err != nil {
		return nil, err
	}
	return identity.SecretsKey, nil
}

// write writes all but the volumes, unless check refuses an object. It keeps snapshots of the cluster's databases open until it returns.
func (e *Exporter) write(ctx context.Context, cluster *api.Cluster, check func(kine.Object) error, to io.Writer) error {
	// The record is read first, so that each step which it calls done is in the snapshot.
	record, err := e.Records.Instance(ctx, cluster.Status.Instance)
	if err != nil {
		return err
	} else if record.Identity == nil {
		return refusal.New(http.StatusConflict, "cluster %s has no keys or data yet: `berth cluster get %[1]s` says what it waits for", cluster.Name)
	}
	var store *kine.Snapshot
	if record.Provisioned {
		if store, err = kine.OpenSnapshot(ctx, e.Postgres, controlplane.Database(record.ID)); err != nil {
			return err
		}
		defer store.Close()
	}
	vaultKeys, _ := e.Vault.Get(ctx, controlplane.VaultKeysPath(record.ID)) // the manifest's read reports a failure
	ownVault, err := e.snapshotVault(ctx, record.ID)
	if err != nil {
		return err
	} else if ownVault != nil {
		defer ownVault.Close()
	}
	// The wait for other backups may have outlasted an upgrade.
	key, cluster := client.ObjectKeyFromObject(cluster), new(api.Cluster)
	if err := e.Objects.Get(ctx, key, cluster); err != nil {
		return fmt.Errorf("read the cluster: %w", err)
	} else if cluster.Status.Instance != record.ID {
		return refusal.New(http.StatusConflict, "cluster %s was replaced meanwhile: try again", cluster.Name)
	}
	manifest, err := e.manifest(ctx, cluster, record)
	if err != nil {
		return err
	}
	if !bytes.Equal(vaultKeys, manifest.VaultKeys) {
		return refusal.New(http.StatusConflict, "the vault of cluster %s has just got new keys: try again", cluster.Name)
	}
	manifest.Vault = ownVault != nil
	if store != nil {
		manifest.Revision = store.Revision
	}

	file, err := backup.NewWriter(to, manifest)
	if err == nil && store != nil {
		err = store.Each(ctx, func(o kine.Object) error {
			if err := check(o); err != nil {
				return err
			}
			return file.Object(backup.Object{Key: o.Key, Value: o.Value, Lease: o.Lease})
		})
	}
	if err == nil && ownVault != nil {
		err = copyVault(ctx, ownVault, file)
	}
	if err != nil {
		return err
	}
	return file.Close()
}

func (e *Exporter) manifest(ctx context.Context, cluster *api.Cluster, record records.Instance) (*backup.Manifest, error) {
	m := &backup.Manifest{
		TakenAt: time.Now().UTC(), Namespace: cluster.Namespace, Name: cluster.Name, Labels: cluster.Labels,
		Instance: record.ID, Version: cluster.Status.Version, Bootstrapped: record.Bootstrapped,
	}
	var errSpec, errCredentials, errDenied, errKeys, errIdentity error
	m.Spec, errSpec = json.Marshal(cluster.Spec)
	m.Credentials, errCredentials = e.Records.ExportCredentials(ctx, record.ID)
	m.OwnerDenied, errDenied = e.Records.Denied(ctx, cluster.Subject())
	if m.VaultKeys, errKeys = e.Vault.Get(ctx, controlplane.VaultKeysPath(record.ID)); errors.Is(errKeys, vault.ErrNotFound) {
		errKeys = nil
	}
	path := controlplane.IdentityPath(record.ID)
	m.Identity, errIdentity = e.Vault.Get(ctx, path)
	if err := cmp.Or(errIdentity, errKeys, errSpec, errCredentials, errDenied); err != nil {
		return nil, fmt.Errorf("read the cluster's keys and records: %w", err)
	}
	if sum := sha256.Sum256(m.Identity); !bytes.Equal(sum[:], record.Identity) {
		return nil, fmt.Errorf("the sha256 of the vault's secret %s is not the recorded one: put that secret back, or restore an earlier backup", path)
	}
	return m, nil
}

// snapshotVault returns nil for an instance that has no vault of its own.
func (e *Exporter) snapshotVault(ctx context.Context, id string) (*postgres.Snapshot, error) {
	snapshot, err := e.Postgres.Snapshot(ctx, controlplane.VaultDatabase(id), nil)
	if errors.Is(err, postgres.ErrNoDatabase) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var hasTable bool
	if err = snapshot.QueryRow(ctx, `SELECT to_regclass('kv') IS NOT NULL`).Scan(&hasTable); hasTable {
		return snapshot, nil
	}
	snapshot.Close()
	if err != nil {
		return nil, fmt.Errorf("read the cluster's vault: %w", err)
	}
	return nil, nil
}

// copyVault leaves the rows sealed.
func copyVault(ctx context.Context, from *postgres.Snapshot, to *backup.Writer) error {
	rows, _ := from.Query(ctx, `SELECT parent_path, path, key, value FROM kv`)
	var row backup.Entry
	if _, err := pgx.ForEachRow(rows, []any{&row.Parent, &row.Path, &row.Key, &row.Value}, func() error { return to.Entry(row) }); err != nil {
		return fmt.Errorf("copy the cluster's vault: %w", err)
	}
	return nil
}
