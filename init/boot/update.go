//go:build linux

package boot

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/u-root/u-root/pkg/cmdline"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/init/internal/control"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/efi"
	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/init/internal/mounts"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/release"
	"github.com/berth/berth/init/internal/update"
	"github.com/berth/berth/init/internal/verity"
)

func (m *machine) newUpdater(system string) (u *update.Updater, err error) {
	u = &update.Updater{
		System: system, Dir: paths.Update, Stored: paths.Stored, Kubernetes: paths.Kubernetes, KubernetesCache: paths.KubernetesCache,
		NodesCache: paths.NodesCache, Kubeconfig: paths.AdminKubeconfig, Run: m.reaper.Run, Log: m.log, SecureBoot: efi.SecureBoot(), Signers: efi.Signers(),
		WithESP:  func(work func(esp.Dir) error) error { return m.withESP(system, work) },
		WithRoot: func(hash verity.RootHash, work func(string) error) error { return withRoot(system, hash, work) },
		Online:   func() bool { return len(m.net.Status().Addresses) > 0 },
	}
	flag, _ := cmdline.Flag("roothash")
	if u.Root, err = verity.ParseRootHash(flag); err != nil {
		return nil, err
	}
	u.Release, err = release.Load(paths.Release)
	return u, err
}

// withESP mounts the boot partition for as short a time as it can, since FAT has no journal.
func (m *machine) withESP(system string, work func(esp.Dir) error) error {
	m.esp.Lock()
	defer m.esp.Unlock()
	d, err := disk.OpenReadOnly(system)
	if err != nil {
		return err
	}
	defer d.Close()
	if err := mounts.Make(mounts.Mount{Source: d.ESP(), Path: paths.ESP, Type: "vfat", Options: "umask=077", Flags: mounts.Inert | unix.MS_DIRSYNC}); err != nil {
		return fmt.Errorf("mount the boot partition: %w", err)
	}
	err = work(paths.ESP)
	// A program that is being started holds a copy of each open file for a moment, so the unmount is a lazy one.
	// Only a flush of the disk then empties its cache.
	unix.Sync()
	return errors.Join(err, unix.Unmount(paths.ESP, unix.MNT_DETACH), d.Sync())
}

// withRoot mounts the root that does not run.
func withRoot(system string, hash verity.RootHash, work func(dir string) error) (err error) {
	const name = "other"
	d, err := disk.OpenReadOnly(system)
	if err != nil {
		return err
	}
	defer d.Close()
	data, tree := hash.Partitions()
	device, err := verity.Open(name, d.Partition(data), d.Partition(tree), hash)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, verity.Close(name)) }()
	if err := mounts.Make(mounts.Mount{Source: device, Path: paths.OtherRoot, Type: "erofs", Flags: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_RDONLY}); err != nil {
		return fmt.Errorf("mount the other root partition: %w", err)
	}
	return errors.Join(work(paths.OtherRoot), unix.Unmount(paths.OtherRoot, unix.MNT_DETACH))
}

// move updates or rolls back, and restarts into the trial.
func (m *machine) move(ctx context.Context, request control.Request, progress control.Progress) (string, error) {
	if m.onTrial.Load() {
		switch {
		case request.Action != control.Rollback:
			return "", errOnTrial
		case !m.undo(errors.New("`system rollback` was run")):
			return "", errors.New("the trial has just ended, and the update was kept: run `system rollback` again to go back")
		}
		return "The trial boot is cancelled. The machine restarts into the previous version.", nil
	}
	if !m.disks.TryLock() {
		return "", errBusy
	}
	defer m.disks.Unlock()
	if !m.store.Mounted() {
		return "", errNoData
	}
	options := update.Options{Timeout: request.Timeout, Drain: request.Drain, EndGuests: request.Force, BackedUp: request.BackedUp, Progress: progress}
	options.Mirrored = m.store.Mirror() != nil
	if cfg, err := config.Load(paths.Config); err == nil {
		options.ExternalDatabase, options.Kubernetes = cfg.Postgres.URL != "", cfg.Kubernetes.Version
	}
	var version string
	var err error
	if request.Action == control.Rollback {
		version, err = m.updater.Rollback(ctx, options)
	} else {
		version, err = m.update(ctx, request.Target, options)
	}
	if err != nil {
		return "", err
	}
	m.stop(way{reason: "system " + string(request.Action), reboot: true})
	return fmt.Sprintf("The machine restarts into Berth %s, and returns to the current version unless everything is running again within %v. `system status` will say which.", version, request.Timeout), nil
}

func (m *machine) update(ctx context.Context, path string, options update.Options) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	defer context.AfterFunc(ctx, func() { file.Close() })()
	return m.updater.Update(ctx, file, m.updateKeys, options)
}
