//go:build linux

package export

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/durable"
	"github.com/berth/berth/internal/refusal"
)

// rounds is how often an appliance's backup goes back for the clusters that have changed meanwhile.
const rounds = 10

var (
	errChanged  = errors.New("clusters kept being made or restored during the backup: try again")
	errCutShort = errors.New("write the backup")
)

// Appliance writes backups of all that an appliance has. It is safe for concurrent use.
type Appliance struct {
	*Exporter
	Config func() *config.Config
	Ports  config.PortRange
}

// An instanceState is what an instance's data must agree with, in the appliance's own database.
type instanceState struct {
	provisioned, bootstrapped bool
	vaultKeys                 [sha256.Size]byte
}

// An applianceRun is one backup in the making.
type applianceRun struct {
	*Appliance
	to     io.Writer
	saved  map[string]instanceState
	images map[string]bool
}

// BackUp saves the clusters first and the appliance's own databases last, so that one which is deleted meanwhile stays deleted.
// No snapshot spans two databases, so it saves a cluster again whose record has moved on.
func (a *Appliance) BackUp(ctx context.Context, to io.Writer) error {
	manifest, err := a.manifest()
	if err != nil {
		return err
	}
	return backup.WriteAppliance(to, manifest, func(to io.Writer) error {
		run := applianceRun{Appliance: a, to: to, saved: map[string]instanceState{}, images: map[string]bool{}}
		for round := 1; ; round++ {
			err := run.saveInstances(ctx)
			if err == nil {
				err = run.spool(ctx, run.saveOwnDatabases)
			}
			if !errors.Is(err, errChanged) || round == rounds {
				return err
			}
		}
	})
}

// BackedUp notes that a backup is safely stored, which only its receiver knows.
func (a *Appliance) BackedUp() error {
	return durable.WriteFile(state.Dir(a.StateDir).LastBackup(), nil)
}

func (a *Appliance) manifest() (m backup.ApplianceManifest, err error) {
	cfg, dir := a.Config(), state.Dir(a.StateDir)
	if cfg.Group.Name != "" {
		return m, refusal.New(http.StatusConflict, "a group's clusters and keys are in its PostgreSQL, and belong to no one appliance: back that up, and the clusters by a schedule")
	}
	m = backup.ApplianceManifest{TakenAt: time.Now().UTC(), Appliance: a.Exporter.Appliance, Ports: a.Ports}
	var errConfig, errCA, errKey error
	m.Config, errConfig = os.ReadFile(dir.Config())
	m.ControlCA, errCA = os.ReadFile(dir.ControlCA())
	if cfg.Vault.OpenBao.Address == "" {
		m.VaultKey, errKey = os.ReadFile(cmp.Or(cfg.Vault.KeyFile, dir.VaultKey()))
	}
	if err := errors.Join(errConfig, errCA, errKey); err != nil {
		return m, fmt.Errorf("read the appliance's files: %w", err)
	}
	return m, nil
}

// states leaves the spares out, which hold nobody's data.
func (r *applianceRun) states(ctx context.Context) (map[string]instanceState, error) {
	instances, errInstances := r.Records.Instances(ctx)
	spares, errSpares := r.Records.Spares(ctx)
	if err := cmp.Or(errInstances, errSpares); err != nil {
		return nil, err
	}
	states := map[string]instanceState{}
	for _, record := range instances {
		if slices.ContainsFunc(spares, func(s records.Spare) bool { return s.Instance == record.ID }) {
			continue
		}
		keys, err := r.Vault.Get(ctx, controlplane.VaultKeysPath(record.ID))
		if err != nil && !errors.Is(err, vault.ErrNotFound) {
			return nil, fmt.Errorf("read the keys of a cluster's vault: %w", err)
		}
		states[record.ID] = instanceState{record.Provisioned, record.Bootstrapped, sha256.Sum256(keys)}
	}
	return states, nil
}

func (r *applianceRun) saveInstances(ctx context.Context) error {
	states, err := r.states(ctx)
	if err != nil {
		return err
	}
	for id, now := range states {
		if before, saved := r.saved[id]; saved && before == now {
			continue
		}
		definition, err := r.Records.Definition(ctx, id)
		if err != nil && !errors.Is(err, records.ErrNoOrphan) {
			return err
		}
		cluster := &definition.Cluster
		cluster.Name, cluster.Status.Instance = cmp.Or(cluster.Name, id), id
		delete(r.saved, id)
		if err = r.saveInstance(ctx, cluster, now); err == nil {
			r.saved[id] = now
		} else if !r.mayPass(ctx, id, now, err) {
			return fmt.Errorf("cluster %s: %w", cluster.Name, err)
		}
	}
	return nil
}

// mayPass reports whether an instance that was not saved is being deleted, or is worth another try in the next round.
func (r *applianceRun) mayPass(ctx context.Context, id string, before instanceState, failure error) bool {
	after, err := r.Records.Instance(ctx, id)
	if err != nil || errors.Is(failure, errCutShort) {
		return false
	}
	return errors.Is(failure, errChanged) || errors.Is(failure, errNewVolume) || after.ID != id || after.Bootstrapped != before.bootstrapped
}

func (r *applianceRun) saveInstance(ctx context.Context, cluster *api.Cluster, state instanceState) error {
	id := cluster.Status.Instance
	file, err := backup.NewSectionWriter(r.to)
	if err != nil {
		return err
	}
	loaded, err := r.saveImages(file, id)
	if err != nil {
		return err
	}
	volumes, err := r.snapshotVolumes(ctx, cluster)
	if err != nil {
		return err
	}
	defer volumes.close()
	if err := file.Add(backup.Section{Instance: id, Images: loaded}, nil); err != nil {
		return cutShort(err)
	}
	err = r.spool(ctx, func(ctx context.Context, file *backup.SectionWriter) error {
		if state.provisioned {
			// One that is being deleted has lost its database before its record.
			if err := r.saveStore(ctx, file, controlplane.Database(id), volumes.check); err != nil && (state.bootstrapped || !errors.Is(err, postgres.ErrNoDatabase)) {
				return err
			}
		}
		if err := r.saveTables(ctx, file, controlplane.VaultDatabase(id), nil); !errors.Is(err, postgres.ErrNoDatabase) {
			return err
		}
		return nil
	})
	for _, image := range volumes.images() {
		if err == nil {
			err = cutShort(file.AddVolume(backup.Disk{Volume: backup.Volume(image.Spec), Each: image.Each}))
		}
	}
	return err
}

// saveImages writes the archives that no cluster before this one had.
func (r *applianceRun) saveImages(file *backup.SectionWriter, id string) ([]api.Image, error) {
	store := images.Store{Dir: state.Dir(r.StateDir).Images(id)}
	loaded, err := store.List()
	if err != nil {
		return nil, err
	}
	for _, image := range loaded {
		if r.images[image.SHA256] {
			continue
		}
		archive, err := os.Open(store.Path(image.SHA256))
		if errors.Is(err, fs.ErrNotExist) {
			return nil, errChanged
		} else if err != nil {
			return nil, fmt.Errorf("read a loaded image: %w", err)
		}
		err = file.Add(backup.Section{Image: image.SHA256}, func(to io.Writer) error {
			_, err := io.Copy(to, archive)
			return err
		})
		if archive.Close(); err != nil {
			return nil, cutShort(err)
		}
		r.images[image.SHA256] = true
	}
	return loaded, nil
}

// saveOwnDatabases writes nothing, and returns errChanged, unless each instance is saved as they have it.
func (r *applianceRun) saveOwnDatabases(ctx context.Context, file *backup.SectionWriter) error {
	main := state.Stamp{Appliance: r.Exporter.Appliance}.Database()
	objects, err := kine.OpenSnapshot(ctx, r.Postgres, main+"_objects")
	if err != nil {
		return err
	}
	defer objects.Close()
	err = r.saveTables(ctx, file, main, func() error {
		states, err := r.states(ctx)
		for id, now := range states {
			if before, saved := r.saved[id]; !saved || before != now {
				return errChanged
			}
		}
		return err
	})
	if err == nil {
		err = addStore(ctx, file, main+"_objects", objects, nil)
	}
	markets, errMarkets := r.Postgres.Databases(ctx, main+"_market_")
	for _, market := range markets {
		if err == nil {
			err = r.saveTables(ctx, file, market, nil)
		}
	}
	return cmp.Or(err, errMarkets)
}

func (r *applianceRun) saveStore(ctx context.Context, file *backup.SectionWriter, database string, check func(kine.Object) error) error {
	store, err := kine.OpenSnapshot(ctx, r.Postgres, database)
	if err != nil {
		return err
	}
	defer store.Close()
	return addStore(ctx, file, database, store, check)
}

func addStore(ctx context.Context, file *backup.SectionWriter, database string, store *kine.Snapshot, check func(kine.Object) error) error {
	return file.AddStore(database, store.Revision, func(visit func(backup.Object) error) error {
		return store.Each(ctx, func(o kine.Object) error {
			if check != nil {
				if err := check(o); err != nil {
					return err
				}
			}
			return visit(backup.Object{Key: o.Key, Value: o.Value, Lease: o.Lease})
		})
	})
}

// saveTables calls check, if that is set, once the snapshot has begun.
func (r *applianceRun) saveTables(ctx context.Context, file *backup.SectionWriter, database string, check func() error) error {
	snapshot, err := r.Postgres.Snapshot(ctx, database, nil)
	if err != nil {
		return err
	}
	defer snapshot.Close()
	if _, err = snapshot.Exec(ctx, `SELECT`); err == nil && check != nil {
		err = check()
	}
	if err != nil {
		return err
	}
	return snapshot.Dump(ctx, func(table string, body func(io.Writer) error) error {
		return file.Add(backup.Section{Database: database, Table: table}, body)
	})
}

// spool keeps the snapshots of databases away from a slow reader.
func (r *applianceRun) spool(ctx context.Context, write func(context.Context, *backup.SectionWriter) error) error {
	if err := r.Transfers.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("wait for other backups and restores: %w", err)
	}
	defer r.Transfers.Release(1)
	spooled, done, err := target.Spool{Dir: r.StateDir, DirectLimit: directLimit}.Open(ctx, func(ctx context.Context, to io.Writer) error {
		file, err := backup.NewSectionWriter(to)
		if err != nil {
			return err
		}
		return write(ctx, file)
	})
	if err != nil {
		return err
	}
	defer done()
	written, err := io.Copy(r.to, spooled)
	if written > 0 {
		return cutShort(err)
	}
	return err
}

// cutShort marks a failure that may have left a section unfinished, after which the file is of no use.
func cutShort(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", errCutShort, err)
}
