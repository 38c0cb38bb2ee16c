//go:build linux

package daemon

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/whole"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/appliance/internal/stores"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/process"
)

// Restored says what Restore has done.
type Restored struct {
	Appliance string
	TakenAt   time.Time
	Clusters  int
	// KeptDatabases and KeptVolumes are about what had outlived the machine, and was left as it is.
	KeptDatabases bool
	KeptVolumes   int
}

// A restoration is one Restore at work.
type restoration struct {
	Options
	file  *backup.ApplianceReader
	cfg   *config.Config
	stamp state.Stamp
	// begun is true once the directory is known to hold nothing of anyone else's.
	begun bool
}

// Restore fills an empty state directory from an appliance's backup that is not encrypted. After a failure it is empty again.
func Restore(ctx context.Context, options Options, from io.Reader) (Restored, error) {
	if os.Geteuid() != 0 {
		return Restored{}, errors.New("a restore needs root, as serve does: run it with sudo")
	}
	syscall.Umask(0o022)
	r := &restoration{Options: options}
	var err error
	if r.file, err = backup.OpenAppliance(from); err != nil {
		return Restored{}, err
	}
	if r.ConfigFile != "" {
		r.cfg, err = config.Load(r.ConfigFile)
	} else if r.cfg, err = config.Parse(r.file.Manifest.Config); err != nil {
		err = cmp.Or(r.file.Check(), fmt.Errorf("the backup's configuration: %w; run the Berth that wrote it, or pass --config", err))
	}
	if err != nil {
		return Restored{}, err
	}
	// The clusters' addresses have these in them.
	r.cfg.Network.Ports = cmp.Or(r.cfg.Network.Ports, r.file.Manifest.Ports)
	if _, err := r.state().Check(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Restored{}, err
	}
	unlock, err := r.state().Lock(ctx)
	if err != nil {
		return Restored{}, err
	}
	result, err := r.run(ctx)
	if err != nil && r.begun {
		err = errors.Join(err, r.empty())
	}
	return result, errors.Join(err, unlock())
}

func (r *restoration) run(ctx context.Context) (result Restored, err error) {
	if err := r.begin(); err != nil {
		return result, err
	}
	var h host
	var started services
	result, err = r.load(ctx, &h, &started)
	if err = errors.Join(err, started.stop()); err != nil {
		return result, err
	}
	m := r.file.Manifest
	if r.ConfigFile != "" {
		doc, errLoad := config.LoadDocument(r.ConfigFile)
		err = cmp.Or(errLoad, state.WriteJSON(r.state().Config(), doc))
	} else {
		err = state.WriteFile(r.state().Config(), m.Config)
	}
	if err = errors.Join(err, state.WriteFile(r.state().ControlCA(), m.ControlCA)); err == nil && m.VaultKey != nil {
		err = state.WriteFile(r.vaultKey(), m.VaultKey)
	}
	if err != nil {
		return result, err
	}
	r.stamp.Restoring, r.stamp.Provisioned = "", true
	return result, state.WriteJSON(r.state().StampFile(), r.stamp)
}

func (r *restoration) vaultKey() string { return cmp.Or(r.cfg.Vault.KeyFile, r.state().VaultKey()) }

// begin takes a directory that is empty, or has what an unfinished restore left.
func (r *restoration) begin() error {
	m := r.file.Manifest
	r.stamp = state.NewStamp(m.Appliance)
	if r.stamp.Restoring = state.RestoringFiles; !r.stamp.Valid() {
		return fmt.Errorf("%w: %.20q is not an appliance's id", backup.ErrInvalid, m.Appliance)
	}
	if key, err := os.ReadFile(r.cfg.Vault.KeyFile); err == nil && m.VaultKey != nil && !bytes.Equal(key, m.VaultKey) {
		return fmt.Errorf("%s holds another key than the backup's: move it away", r.cfg.Vault.KeyFile)
	}
	left, err := r.contents()
	if err != nil {
		return err
	}
	if earlier, _ := r.state().Stamp(); earlier.Restoring != "" {
		root, err := process.RootGroup()
		if err != nil {
			return err
		}
		if err := cmp.Or(root.Child(cgroupName(earlier.Appliance)).Remove(), r.empty()); err != nil {
			return err
		}
		if earlier.Appliance == m.Appliance {
			r.stamp.Restoring = earlier.Restoring
		}
	} else if len(left) > 0 {
		return fmt.Errorf("%s is not empty, and nothing was changed: move it away, or name another with --state-dir", r.StateDir)
	}
	r.begun = true
	return state.WriteJSON(r.state().StampFile(), r.stamp)
}

func (r *restoration) load(ctx context.Context, h *host, started *services) (result Restored, err error) {
	if err := h.allocate(ctx, r.Options, r.cfg); err != nil {
		return result, err
	}
	started.onStop(func() error { return errors.Join(h.cgroup.Remove(), os.RemoveAll(h.sockets())) })
	programs, err := r.Programs().InstallPostgres(ctx, r.cfg, r.Progress)
	if err != nil {
		return result, err
	}
	server, err := stores.OpenPostgres(ctx, stores.Options{
		Config: r.cfg, State: r.state(), Stamp: &r.stamp, Sockets: h.sockets(), Programs: programs,
		User: h.allocation.FirstUser, Cgroup: h.cgroup.Child("postgres"), Log: r.Log, OnStop: started.onStop,
	})
	if err != nil {
		return result, err
	}
	survived, err := server.Has(ctx, r.stamp.Database())
	if err != nil {
		return result, err
	}
	if !survived {
		r.stamp.Restoring = state.RestoringDatabases
		if err := state.WriteJSON(r.state().StampFile(), r.stamp); err != nil {
			return result, err
		}
	}
	loader := &whole.Loader{
		State: r.state(), Stamp: r.stamp, Postgres: server, KeepDatabases: r.stamp.Restoring != state.RestoringDatabases,
		Volumes: &volumes.Service{Dir: cmp.Or(r.cfg.Volumes.Dir, r.state().Volumes())},
	}
	clusters, err := loader.Load(ctx, r.file)
	return Restored{
		Appliance: r.stamp.Appliance, TakenAt: r.file.Manifest.TakenAt, Clusters: clusters, KeptDatabases: loader.KeepDatabases, KeptVolumes: loader.KeptVolumes,
	}, err
}

// contents leaves out what an empty directory may have.
func (r *restoration) contents() ([]os.DirEntry, error) {
	entries, err := os.ReadDir(r.StateDir)
	return slices.DeleteFunc(entries, func(entry os.DirEntry) bool { return entry.Name() == "lock" || entry.Name() == "lost+found" }), err
}

// empty removes the stamp last, since that says that the rest may go.
func (r *restoration) empty() error {
	entries, err := r.contents()
	for _, entry := range entries {
		if path := filepath.Join(r.StateDir, entry.Name()); path != r.state().StampFile() {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	if err == nil {
		err = os.RemoveAll(r.state().StampFile())
	}
	if err != nil {
		return fmt.Errorf("remove what the restore has left: %w", err)
	}
	return nil
}
