//go:build linux

package storage

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/mirror"
)

// Mirror returns nil unless the data is mirrored. The mirror runs if the data is mounted.
func (s *Store) Mirror() *mirror.Mirror { return s.mirror }

func (s *Store) assemble(ctx context.Context, data *disk.Data) error {
	s.Step("Waiting for the mirror's disks")
	ctx, cancel := context.WithTimeout(ctx, diskWait)
	defer cancel()
	s.mirror = &mirror.Mirror{UUID: data.UUID, Run: s.Run, Log: s.Log}
	return s.mirror.Assemble(ctx)
}

// MirrorAtBoot begins the mirror that a seed asks for, while nothing uses the mounted data yet. Once there is one,
// the seed has no say: with a disk missing, the name in it could be any other's.
func (s *Store) MirrorAtBoot(ctx context.Context, want config.Disk, seed string) error {
	if want.Device == "" || s.mirror != nil {
		return nil
	}
	s.Step("Waiting for the mirror's disk")
	path, err := Await(ctx, func() (string, error) { return disk.Resolve(want.Device) })
	if err != nil {
		return err
	}
	// After a system disk was flashed again, this may be the only copy.
	if d, err := disk.OpenReadOnly(path); err == nil {
		data := d.Data()
		if d.Close(); path != s.disk && data != nil && data.Formatted {
			return fmt.Errorf("%s holds Berth's data, which a seed never erases: boot from that disk to use it, or run `system mirror --wipe %[1]s`", path)
		}
	}
	if err := s.CheckMirror(want, seed); err != nil {
		return err
	}
	if err := unix.Unmount(s.Path, 0); err != nil {
		return fmt.Errorf("unmount the data partition: %w", err)
	}
	if s.volume != nil {
		err = s.volume.Close(mappedName)
	}
	if err == nil {
		err = s.BeginMirror(want, seed)
	}
	return errors.Join(err, s.remount())
}

func (s *Store) remount() (err error) {
	partition := s.device
	s.device = ""
	if s.mirror != nil {
		partition = mirror.Device
	}
	device := partition
	if s.volume != nil {
		if device, err = s.volume.Reopen(partition, mappedName); err != nil {
			return err
		}
	}
	return s.attach(partition, device)
}

// CheckMirror returns the error that BeginMirror would, if that can be known beforehand.
func (s *Store) CheckMirror(want config.Disk, seed string) error {
	if path, _ := disk.Resolve(want.Device); path == s.disk {
		return fmt.Errorf("%s is the disk that has the data: name the other one", path)
	}
	source, err := disk.OpenReadOnly(s.disk)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := OpenTarget(want.Device, seed)
	if err != nil {
		return err
	}
	defer target.Close()
	return offerWipe(target.CheckMirror(source, want.Wipe))
}

// BeginMirror needs the data to be closed.
func (s *Store) BeginMirror(want config.Disk, seed string) error {
	d, err := disk.Open(s.disk)
	if err != nil {
		return err
	}
	defer d.Close()
	made := &mirror.Mirror{UUID: d.Data().UUID, Run: s.Run, Log: s.Log}
	if err := made.Create(d); err != nil {
		return err
	}
	s.mirror = made
	return s.AddToMirror(want, seed)
}

// AddToMirror gives a running mirror its second disk.
func (s *Store) AddToMirror(want config.Disk, seed string) error {
	path, err := disk.Resolve(want.Device)
	if err != nil {
		return err
	}
	return offerWipe(s.mirror.Add(path, want.Wipe, func() (*disk.Disk, error) { return OpenTarget(path, seed) }))
}

func offerWipe(err error) error {
	if errors.Is(err, disk.ErrNotEmpty) {
		return fmt.Errorf("%w; to erase it, give --wipe or set wipe: true under mirrorDisk", err)
	}
	return err
}

// dissolve takes the table off the mirror's other disks, and returns the devices that hold the data.
func (s *Store) dissolve(kept string) (devices []string, err error) {
	state, halves := mirror.Look(), disk.Halves(s.mirror.UUID)
	for _, member := range state.Members {
		// Halves does not see a partition that was made in this boot.
		if half, ok := disk.HalfOn(member.Disk, s.mirror.UUID); ok && !slices.Contains(halves, half) {
			halves = append(halves, half)
		}
	}
	if len(state.Members) > 0 {
		devices = append(devices, mirror.Device)
	}
	for _, half := range halves {
		if !slices.ContainsFunc(state.Members, func(m mirror.Member) bool { return m.Disk == half.Disk }) {
			devices = append(devices, half.Partition)
		}
		if half.Disk == kept {
			continue
		}
		d, err := disk.Open(half.Disk)
		if err == nil {
			err = errors.Join(d.Release(), d.Close())
		}
		if err != nil {
			return nil, fmt.Errorf("erase the mirror's other disk: %w; disconnect it, and try again", err)
		}
	}
	return devices, nil
}
