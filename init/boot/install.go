//go:build linux

package boot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/diskfs/go-diskfs/partition/gpt"
	"github.com/google/uuid"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/init/internal/control"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/efi"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/storage"
)

// mustInstall is false on an installed disk, whose copy of the seed still names a target.
func (m *machine) mustInstall(target config.Disk) bool {
	if target.Device == "" {
		return false
	}
	device, _ := disk.Resolve(target.Device)
	return device != m.store.System && !installed(m.store.System)
}

func installed(device string) bool {
	d, err := disk.OpenReadOnly(device)
	if err != nil {
		return false
	}
	defer d.Close()
	return d.WasInstalled()
}

func (m *machine) installAndReboot(ctx context.Context, target config.Disk) error {
	m.board.setState("Waiting for the disk to install on")
	device, err := storage.Await(ctx, func() (string, error) { return disk.Resolve(target.Device) })
	if err != nil {
		return fmt.Errorf("install: %w", err)
	}
	// Even with wipe: a firmware that prefers the stick would have the machine erased at every start.
	if installed(device) {
		return fmt.Errorf("%s already has Berth: remove the stick and restart, or run `system install --wipe %[1]s` to replace it and its data", device)
	}
	_, err = m.install(ctx, target, func(_ string, percent int) {
		m.board.setState(fmt.Sprintf("Installing on %s: %d%%", device, percent/10*10))
	})
	if err != nil {
		return fmt.Errorf("install: %w", err)
	}
	m.stop(way{reason: "Berth is installed on " + device, reboot: true})
	return nil
}

// install copies the running system and its seed to a disk, and returns the kernel's name for that.
func (m *machine) install(ctx context.Context, target config.Disk, progress control.Progress) (string, error) {
	if m.onTrial.Load() {
		return "", errOnTrial
	}
	if !m.disks.TryLock() {
		return "", errBusy
	}
	defer m.disks.Unlock()
	if m.seed == nil {
		return "", errors.New("the copy would have no configuration, since this boot had no usable seed: supply one and restart")
	}
	to, err := storage.OpenTarget(target.Device, m.seedDevice())
	if err != nil {
		return "", err
	}
	defer to.Close()
	from, err := disk.OpenReadOnly(m.store.System)
	if err != nil {
		return "", err
	}
	defer from.Close()
	verified, err := os.Open(paths.Root)
	if err != nil {
		return "", err
	}
	defer verified.Close()

	job := disk.Installation{From: from, Verified: verified, Wipe: target.Wipe, Seed: m.copySeed, Progress: progress.Counter("Copying and reading back")}
	job.Root, job.Tree = m.updater.Root.Partitions()
	if err := to.Install(ctx, job); errors.Is(err, disk.ErrNotEmpty) {
		return "", fmt.Errorf("%w; to erase it, give --wipe or set wipe: true under install", err)
	} else if err != nil {
		return "", err
	}
	m.log.Info("the system was installed", "disk", to.Path, "uptime", uptime())
	m.bootFirst(ownTitle, to.Path)
	return to.Path, nil
}

// The titles in the firmware's boot menu.
const (
	ownTitle    = "Berth"
	mirrorTitle = "Berth mirror"
)

// bootFirst only logs a failure. Without an entry, most firmware still finds the loader under its default name.
func (m *machine) bootFirst(title, path string) {
	var esp gpt.Partition
	d, err := disk.OpenReadOnly(path)
	if err == nil {
		defer d.Close()
		esp, err = d.ESPEntry()
	}
	if err == nil {
		err = efi.BootFirst(efi.Entry{
			Title: title, Loader: `\EFI\BOOT\BOOTX64.EFI`,
			Partition: uint32(esp.Index), UUID: uuid.MustParse(esp.GUID), Start: esp.Start, Sectors: esp.End - esp.Start + 1,
		})
	}
	if err != nil {
		m.log.Warn("cannot change the firmware's boot order", "error", err)
	}
}

// copySeed writes the seed that is in use, which may have come from another disk, to a seed partition.
func (m *machine) copySeed(device string) error {
	partition, err := os.OpenFile(device, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer partition.Close()
	size, err := partition.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	return errors.Join(seedfs.Write(partition, 0, size, m.seed.Files()), partition.Sync())
}
