//go:build linux

// Package whole fills an appliance's databases, images and volumes from its backup, while no daemon runs.
package whole

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/volume/store"
	"github.com/berth/berth/internal/durable"
	"github.com/berth/berth/internal/fsutil"
)

// A Loader is used once.
type Loader struct {
	State    state.Dir
	Stamp    state.Stamp
	Postgres *postgres.Server
	// KeepDatabases is true if they have outlived the machine. They are then newer than the backup's.
	KeepDatabases bool
	Volumes       *volumes.Service

	// KeptVolumes counts those that were there already, and so are newer too.
	KeptVolumes int

	instance string
	// made has what to undo, by instance. The appliance's own databases are under "".
	made map[string]*made
	// open is the database that takes tables.
	open     *postgres.Pool
	openName string
}

type made struct{ databases, volumes []string }

// Load returns how many clusters there are. If it fails, it removes the databases and the volumes that it made.
func (l *Loader) Load(ctx context.Context, file *backup.ApplianceReader) (clusters int, err error) {
	l.made = map[string]*made{"": {}}
	err = l.loadSections(ctx, file)
	if l.closeDatabase(); err == nil {
		clusters, err = l.settle(ctx)
	} else if ctx.Err() == nil && !errors.Is(err, backup.ErrInvalid) {
		// Damage is the better explanation, and PostgreSQL does not pass a reader's error on.
		if damage := file.Check(); damage != nil {
			err = damage
		}
	}
	if err != nil {
		for id := range l.made {
			err = errors.Join(err, l.undo(context.WithoutCancel(ctx), id))
		}
	}
	return clusters, errors.Join(err, os.RemoveAll(l.pool().Dir))
}

// pool has each archive until the clusters that loaded it have their links.
func (l *Loader) pool() *images.Store {
	return &images.Store{Dir: filepath.Join(string(l.State), "restored-images")}
}

func (l *Loader) loadSections(ctx context.Context, file *backup.ApplianceReader) error {
	for {
		section, err := file.Next()
		switch {
		case section == nil:
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case section.Image != "":
			err = l.loadImage(section.Image, file)
		case section.Instance != "":
			err = l.beginInstance(ctx, section.Instance, section.Images)
		case section.Volume != nil:
			err = l.loadVolume(*section.Volume, file)
		case !l.KeepDatabases:
			err = l.loadDatabase(ctx, section, file)
		}
		if err != nil {
			return err
		}
	}
}

func unusable(format string, args ...any) error {
	return fmt.Errorf("%w: %s", backup.ErrInvalid, fmt.Sprintf(format, args...))
}

func isHex(text string, digits int) bool {
	return len(text) == digits && regexp.MustCompile(`^[0-9a-f]+$`).MatchString(text)
}

func (l *Loader) loadImage(sum string, body io.Reader) error {
	if !isHex(sum, 2*sha256.Size) {
		return unusable("%.80q is not the checksum of an image", sum)
	}
	if err := os.MkdirAll(l.pool().Dir, 0o700); err != nil {
		return err
	}
	return backup.WriteFile(l.pool().Path(sum), func(to io.Writer) error {
		_, err := io.Copy(to, body)
		return err
	})
}

func (l *Loader) beginInstance(ctx context.Context, id string, loaded []api.Image) error {
	if !isHex(id, len(controlplane.NewID())) || slices.ContainsFunc(loaded, func(image api.Image) bool { return !isHex(image.SHA256, 2*sha256.Size) }) {
		return unusable("%.80q is not a cluster's instance", id)
	}
	l.closeDatabase()
	if err := l.undo(ctx, id); err != nil {
		return err
	}
	l.instance, l.made[id] = id, new(made)
	if len(loaded) == 0 {
		return nil
	}
	dir := l.State.Images(id)
	return cmp.Or(l.pool().LinkTo(dir, loaded), durable.SyncDir(dir), durable.SyncDir(filepath.Dir(dir)), durable.SyncDir(l.State.Clusters()))
}

func (l *Loader) loadVolume(volume backup.Volume, file *backup.ApplianceReader) error {
	if err := store.Spec(volume).Check(); err != nil || l.instance == "" {
		return unusable("the volume %.80q is not a cluster's", volume.Name)
	}
	if fsutil.Exists(filepath.Join(l.Volumes.Dir, l.instance, volume.Name)) {
		l.KeptVolumes++
		return nil
	}
	l.made[l.instance].volumes = append(l.made[l.instance].volumes, volume.Name)
	return l.Volumes.Of(l.instance).Store.Import(store.Spec(volume), file.Fill)
}

func (l *Loader) loadDatabase(ctx context.Context, section *backup.Section, file *backup.ApplianceReader) (err error) {
	name := section.Database
	if name != l.openName {
		if err := l.beginDatabase(ctx, name); err != nil {
			return err
		}
	}
	if section.Revision != nil {
		next := file.Objects()
		return kine.Load(ctx, l.Postgres, name, *section.Revision, func() (*kine.Object, error) {
			o, err := next()
			if o == nil {
				return nil, err
			}
			return &kine.Object{Key: o.Key, Value: o.Value, Lease: o.Lease}, nil
		})
	}
	if l.open == nil {
		if l.open, err = l.Postgres.Open(ctx, postgres.Database{Name: name, Create: true, Connections: 1, Own: true}); err != nil {
			return err
		}
		l.openName = name
	}
	if err := l.open.Load(ctx, section.Table, file); err != nil {
		return fmt.Errorf("fill the database %s: %w", name, err)
	}
	return nil
}

// beginDatabase drops what an earlier restore has left of it. It takes only the appliance's names, since the server may be shared.
func (l *Loader) beginDatabase(ctx context.Context, name string) error {
	l.closeDatabase()
	owner := l.made[""]
	if l.instance != "" && (name == controlplane.Database(l.instance) || name == controlplane.VaultDatabase(l.instance)) {
		owner = l.made[l.instance]
	} else if !strings.HasPrefix(name, l.Stamp.Database()) {
		return unusable("%.80q is not a database of its appliance", name)
	}
	owner.databases = append(owner.databases, name)
	return l.Postgres.Drop(ctx, name)
}

func (l *Loader) closeDatabase() {
	if l.open != nil {
		l.open.Close()
		l.open, l.openName = nil, ""
	}
}

// settle removes the clusters that were deleted during the backup. The spares, which it has no data of, are left to the collector.
func (l *Loader) settle(ctx context.Context) (clusters int, err error) {
	db, err := l.Postgres.Open(ctx, postgres.Database{Name: l.Stamp.Database(), Connections: 1, Own: true})
	if err != nil {
		return 0, err
	}
	defer db.Close()
	tables, err := records.Open(ctx, db)
	if err != nil {
		return 0, err
	}
	instances, errInstances := tables.Instances(ctx)
	spares, errSpares := tables.Spares(ctx)
	definitions, errDefinitions := tables.Definitions(ctx)
	if err = errors.Join(errInstances, errSpares, errDefinitions); err != nil {
		return 0, err
	}
	for _, spare := range spares {
		err = errors.Join(err, tables.DropSpare(ctx, spare.Instance))
	}
	for id := range l.made {
		if id != "" && !slices.ContainsFunc(instances, func(record records.Instance) bool { return record.ID == id }) {
			err = errors.Join(err, l.undo(ctx, id))
		}
	}
	return len(definitions), err
}

func (l *Loader) undo(ctx context.Context, id string) (err error) {
	made := l.made[id]
	if made == nil {
		return nil
	}
	delete(l.made, id)
	for _, database := range made.databases {
		err = errors.Join(err, l.Postgres.Drop(ctx, database))
	}
	for _, volume := range made.volumes {
		err = errors.Join(err, l.Volumes.Of(id).Store.Delete(volume))
	}
	if id != "" {
		err = errors.Join(err, os.RemoveAll(filepath.Join(l.State.Clusters(), id)))
	}
	return err
}
