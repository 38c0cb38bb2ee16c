//go:build linux

package cluster

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/vault"
)

// maxTransfers is how many backups and restores use the database at once. Each holds up to two connections outside the budget.
const maxTransfers = 2

// directBackupLimit is how long a backup's reader may hold its snapshots when the disk has no room for a copy.
const directBackupLimit = time.Minute

// transfers is the backups and restores in progress. The zero value is ready, and it is safe for concurrent use.
type transfers struct {
	once  sync.Once
	turns chan struct{}
	// restoring has the ids of the instances that a request to this daemon is still at work on.
	restoring sync.Map
}

func (t *transfers) takeTurn(ctx context.Context) (done func(), err error) {
	t.once.Do(func() { t.turns = make(chan struct{}, maxTransfers) })
	if done, err = enter(ctx, t.turns); err != nil {
		return nil, fmt.Errorf("wait for other backups and restores: %w", err)
	}
	return done, nil
}

// BackUpInto writes a backup that is not encrypted into a directory, which it makes if need be, and returns when that
// is on disk. The file's name is the cluster's and the time. It then notes the time in the stored status.
func (r *Reconciler) BackUpInto(ctx context.Context, cluster *api.Cluster, dir string) (path string, err error) {
	began := time.Now()
	series := target.Series{Shelf: target.Dir{Path: dir, State: r.stateDir()}, Name: cluster.Name}
	if path, err = series.Add(ctx, func(to io.Writer) error { return r.BackUp(ctx, cluster, to) }); err != nil {
		return "", fmt.Errorf("back the cluster up: %w", err)
	}
	if err := r.Objects.Status().Patch(ctx, cluster.DeepCopy(), client.RawPatch(types.MergePatchType, cluster.BackupPatch(began))); err != nil {
		r.Log.Warn("a backup is not in the status", "cluster", client.ObjectKeyFromObject(cluster).String(), "err", err)
	}
	return path, nil
}

func (r *Reconciler) stateDir() string { return filepath.Dir(r.Dir) }

// BackUp streams a backup. It reads only the databases and the vault, so it needs no pass and wakes nothing.
func (r *Reconciler) BackUp(ctx context.Context, cluster *api.Cluster, to io.Writer) error {
	if cluster.DeletionTimestamp != nil {
		return refusal("cluster %s is being deleted", cluster.Name)
	}
	done, err := r.transfers.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	return target.Spool{Dir: r.stateDir(), DirectLimit: directBackupLimit}.Copy(ctx, to, func(ctx context.Context, to io.Writer) error {
		return r.writeBackup(ctx, cluster, to)
	})
}

// writeBackup holds snapshots of the cluster's databases until it returns.
func (r *Reconciler) writeBackup(ctx context.Context, cluster *api.Cluster, to io.Writer) error {
	// What the lease says was done is then in the snapshot.
	lease, err := r.Records.Instance(ctx, cluster.Status.Instance)
	if err != nil {
		return err
	} else if lease.Identity == nil {
		return refusal("cluster %s has no keys or data yet: `berth cluster get %[1]s` says what it waits for", cluster.Name)
	}
	var store *kine.Snapshot
	if lease.Provisioned {
		if store, err = kine.OpenSnapshot(ctx, r.Postgres, databaseName(lease.ID)); err != nil {
			return err
		}
		defer store.Close()
	}
	entries, err := r.snapshotVault(ctx, lease.ID)
	if err != nil {
		return err
	}
	defer entries.close()
	// The wait for a turn may have outlasted an upgrade.
	key, cluster := client.ObjectKeyFromObject(cluster), new(api.Cluster)
	if err := r.Objects.Get(ctx, key, cluster); err != nil {
		return fmt.Errorf("read the cluster: %w", err)
	} else if cluster.Status.Instance != lease.ID {
		return refusal("cluster %s was replaced meanwhile: try again", cluster.Name)
	}
	manifest, err := r.manifestOf(ctx, cluster, lease)
	if err != nil {
		return err
	}
	if manifest.Vault = entries != nil; store != nil {
		manifest.Revision = store.Revision
	}

	file, err := backup.NewWriter(to, manifest)
	if err == nil && store != nil {
		err = store.Each(ctx, func(o kine.Object) error {
			return file.Object(backup.Object{Key: o.Key, Value: o.Value, Lease: o.Lease})
		})
	}
	if err == nil && entries != nil {
		err = entries.each(ctx, file.Entry)
	}
	if err != nil {
		return err
	}
	return file.Close()
}

func (r *Reconciler) manifestOf(ctx context.Context, cluster *api.Cluster, lease records.Instance) (*backup.Manifest, error) {
	m := &backup.Manifest{
		TakenAt: time.Now().UTC(), Namespace: cluster.Namespace, Name: cluster.Name, Labels: cluster.Labels,
		Instance: lease.ID, Version: cluster.Status.Version, Bootstrapped: lease.Bootstrapped,
	}
	var errSpec, errCredentials, errDenied, errKeys, errIdentity error
	m.Spec, errSpec = json.Marshal(cluster.Spec)
	m.Credentials, errCredentials = r.Records.ExportCredentials(ctx, lease.ID)
	m.OwnerDenied, errDenied = r.Records.Denied(ctx, cluster.Subject())
	if m.VaultKeys, errKeys = r.Vault.Get(ctx, vaultKeysPath(lease.ID)); errors.Is(errKeys, vault.ErrNotFound) {
		errKeys = nil
	}
	m.Identity, errIdentity = r.Vault.Get(ctx, BundlePath(lease.ID))
	for _, err := range []error{errIdentity, errKeys, errSpec, errCredentials, errDenied} {
		if err != nil {
			return nil, fmt.Errorf("read the cluster's keys and records: %w", err)
		}
	}
	if sum := sha256.Sum256(m.Identity); !bytes.Equal(sum[:], lease.Identity) {
		return nil, fmt.Errorf("the sha256 of the vault's secret %s is not the recorded one: put that secret back, or restore an earlier backup", BundlePath(lease.ID))
	}
	return m, nil
}
