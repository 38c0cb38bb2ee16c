//go:build linux

// Package storage finds or makes the machine's data partition, and mounts it.
package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/luks"
	"github.com/berth/berth/init/internal/mirror"
	"github.com/berth/berth/init/internal/mounts"
	"github.com/berth/berth/init/internal/reaper"
	"github.com/berth/berth/init/internal/tpm"
	"github.com/berth/berth/internal/sleep"
)

const (
	// diskWait is how long a disk gets to appear.
	diskWait  = 30 * time.Second
	blockSize = 4096
	// resizeRequest is EXT4_IOC_RESIZE_FS.
	resizeRequest = 0x40086610
)

// A Store is for one goroutine at a time.
type Store struct {
	// System is the disk that the machine runs from.
	System string
	// Path is the mount point.
	Path string
	// Run runs a program, as a Reaper does.
	Run func(args ...string) (output string, err error)
	Log *slog.Logger
	// Step is told of work that may take long.
	Step func(doing string)

	// disk is set once the partition is found, and device once it is mounted.
	disk, device string
	mirror       *mirror.Mirror

	tpm tpm.Chip
	// volume is nil unless the partition is encrypted. The TPM has then withheld its key or given it out, if it was asked.
	volume           *luks.Volume
	sealed, unsealed bool
}

// Mounted reports whether the data partition is mounted.
func (s *Store) Mounted() bool { return s.device != "" }

// Device returns the mounted partition.
func (s *Store) Device() string { return s.device }

// Open mounts the data of an earlier boot. It is no error if there is none. Afterwards the TPM is locked.
func (s *Store) Open(ctx context.Context) error {
	defer s.lockTPM()
	d, err := s.holder(func(uuid string) (string, error) {
		s.Step("Waiting for the data disk")
		return Await(ctx, func() (string, error) { return disk.Holding(uuid) })
	})
	if errors.Is(err, disk.ErrNotFound) {
		return fmt.Errorf("%w: connect it and restart, or discard its data with `system reset`", err)
	} else if err != nil {
		return err
	}
	defer d.Close()
	if data := d.Data(); data == nil || !data.Formatted {
		return nil
	}
	return s.mount(ctx, d, false)
}

// holder opens the system disk, or the one that it points to.
func (s *Store) holder(find func(uuid string) (string, error)) (*disk.Disk, error) {
	system, err := disk.Open(s.System)
	if err != nil || system.DataElsewhere() == "" {
		return system, err
	}
	defer system.Close()
	path, err := find(system.DataElsewhere())
	if err != nil {
		return nil, err
	}
	return disk.Open(path)
}

// Provide makes and mounts a data partition where the configuration wants it, unless Open found one.
// It never erases the disk that holds the seed device.
func (s *Store) Provide(ctx context.Context, want config.Disk, encrypt bool, seed string) error {
	if s.Mounted() {
		// Names like /dev/sdb change between boots, so only a move away from the system disk is certain.
		if path, _ := disk.Resolve(want.Device); want.Device != "" && s.disk == s.System && path != s.System {
			return fmt.Errorf("it stays on %s, since data is never moved: remove dataDisk, or erase the data with `system reset`", s.disk)
		}
		return s.checkEncrypted(encrypt)
	}
	path := s.System
	if want.Device != "" {
		s.Step("Waiting for the data disk")
		var err error
		if path, err = Await(ctx, func() (string, error) { return disk.Resolve(want.Device) }); err != nil {
			return err
		}
	}
	system, err := disk.Open(s.System)
	if err != nil {
		return err
	}
	defer system.Close()
	if path == s.System {
		if err := system.AddData(); err != nil {
			return fmt.Errorf("%w; use a larger disk, name another under dataDisk, or run `system install`", err)
		}
		return s.mount(ctx, system, encrypt)
	}

	other, err := OpenTarget(path, seed)
	if err != nil {
		return err
	}
	defer other.Close()
	if err := other.Dedicate(want.Wipe); errors.Is(err, disk.ErrNotEmpty) {
		return fmt.Errorf("%w; to erase it, set wipe: true under dataDisk", err)
	} else if err != nil {
		return err
	}
	if err := system.SetDataElsewhere(other.Data().UUID); err != nil {
		return err
	}
	if err := s.mount(ctx, other, encrypt); err != nil {
		return err
	}
	return s.checkEncrypted(encrypt)
}

func (s *Store) checkEncrypted(wanted bool) error {
	if wanted && !s.Encrypted() {
		return errors.New("it is not encrypted, since only a new one can be: remove encryptData, or erase the data with `system reset`")
	}
	return nil
}

// mount first formats a new partition, encrypted if asked, or opens, checks and grows an old one.
func (s *Store) mount(ctx context.Context, d *disk.Disk, encrypt bool) (err error) {
	s.disk = d.Path
	if err := d.GrowData(); err != nil {
		return err
	}
	if err := d.Announce(); err != nil {
		return err
	}
	data := d.Data()
	if data.Mirrored {
		if err := s.assemble(ctx, data); err != nil {
			return err
		}
		data.Device = mirror.Device
	}
	prepare, device := s.format, data.Device
	if data.Formatted {
		prepare = s.check
		device, err = s.decrypt(data.Device)
	} else if encrypt {
		device, err = s.encrypt(data.Device)
	}
	if err != nil {
		return err
	}
	if err := prepare(d, device); err != nil {
		return err
	}
	return s.attach(data.Device, device)
}

// attach mounts the device, which is the partition or what its encryption maps.
func (s *Store) attach(partition, device string) error {
	// Programs that the daemon fetches are run from here.
	err := mounts.Make(mounts.Mount{Source: device, Path: s.Path, Type: "ext4", Options: "errors=remount-ro", Flags: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME})
	if err != nil {
		return err
	}
	s.device = partition
	return s.grow(device)
}

func (s *Store) format(d *disk.Disk, device string) error {
	s.Step("Making the data partition on " + d.Path)
	if _, err := s.Run("/usr/sbin/mke2fs", "-q", "-F", "-t", "ext4", "-b", fmt.Sprint(blockSize), "-m", "1", "-L", "berth-data", device); err != nil {
		return err
	}
	return d.FinishData()
}

func (s *Store) check(_ *disk.Disk, device string) error {
	s.Step("Checking the data partition")
	// Codes below 4 say that it mended what it found.
	output, err := s.Run("/usr/sbin/e2fsck", "-p", device)
	s.Log.Info("the data partition was checked", "output", output)
	if exit, ok := errors.AsType[*reaper.ExitError](err); err == nil || ok && exit.Code < 4 {
		return nil
	}
	return fmt.Errorf("%s is damaged, and was not mounted (%w): repair it with e2fsck on another machine, or erase it with `system reset`", device, err)
}

// grow is called at every boot, as a power cut may have come between the partition's growth and this.
func (s *Store) grow(device string) error {
	holder, err := os.Open(device)
	if err != nil {
		return err
	}
	defer holder.Close()
	size, err := holder.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	dir, err := os.Open(s.Path)
	if err != nil {
		return err
	}
	defer dir.Close()
	blocks := uint64(size / blockSize)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, dir.Fd(), resizeRequest, uintptr(unsafe.Pointer(&blocks))); errno != 0 {
		return fmt.Errorf("grow the file system of %s: %w", s.device, errno)
	}
	return nil
}

// Reset gives up the data, so that the next boot starts empty. It returns the devices that held it.
func (s *Store) Reset() (devices []string, err error) {
	d, err := s.holder(func(uuid string) (string, error) {
		// Holding does not see a partition that was made or grown in this boot, as the kernel has no name for it.
		if live := mirror.Look().Live(); len(live) > 0 {
			return live[0].Disk, nil
		} else if s.disk != "" {
			return s.disk, nil
		}
		return disk.Holding(uuid)
	})
	if err == nil {
		defer d.Close()
		if data := d.Data(); data != nil {
			if devices = []string{data.Device}; s.mirror != nil {
				devices, err = s.dissolve(d.Path)
			}
			if err == nil {
				err = d.ResetData()
			}
		}
		if err != nil || d.Path == s.System {
			return devices, err
		}
	} else if !errors.Is(err, disk.ErrNotFound) {
		return nil, err
	}
	system, err := disk.Open(s.System)
	if err != nil {
		return nil, err
	}
	defer system.Close()
	return devices, system.SetDataElsewhere("")
}

// Close unmounts the data partition. If something still holds it, read-only is as safe.
func (s *Store) Close() error {
	if !s.Mounted() || unix.Unmount(s.Path, 0) == nil {
		if s.volume != nil {
			_ = s.volume.Close(mappedName) // it may never have been open, and only an erasure needs it closed
		}
		return nil
	}
	if err := unix.Mount("", s.Path, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""); err != nil {
		return fmt.Errorf("unmount the data partition: %w", err)
	}
	return nil
}

// OpenTarget opens a disk that an operator named to be written. It refuses one that is in use or holds the seed device.
func OpenTarget(name, seed string) (*disk.Disk, error) {
	path, err := disk.Resolve(name)
	if err != nil {
		return nil, err
	}
	d, err := disk.OpenUnused(path)
	if err == nil && d.Holds(seed) {
		d.Close()
		return nil, fmt.Errorf("%s holds the seed: name another disk", path)
	}
	return d, err
}

// Await calls find until the disk that it looks for is there, or has had its time.
func Await(ctx context.Context, find func() (string, error)) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, diskWait)
	defer cancel()
	for {
		path, err := find()
		if !errors.Is(err, disk.ErrNotFound) || !sleep.For(ctx, 200*time.Millisecond) {
			return path, err
		}
	}
}
