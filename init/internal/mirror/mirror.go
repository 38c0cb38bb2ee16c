//go:build linux

// Package mirror keeps the data partition on two disks, as a RAID 1 of the kernel's that mdadm manages.
// docs/image-reference.md has the rules.
package mirror

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/internal/sleep"
)

// Device holds the data while a Mirror is in use.
const Device = "/dev/md0"

// ErrOutdated means that the machine has gone on without the only disk that is there.
var ErrOutdated = errors.New("is out of date, because the machine has run without it")

// A Mirror is the data on up to two disks. Its methods may be called from any goroutine.
type Mirror struct {
	// UUID is that of the RAID, and of the data partition on both disks.
	UUID string
	// Run runs a program, as a Reaper does.
	Run func(args ...string) (output string, err error)
	Log *slog.Logger

	// mu is held while the members change, or are written to the roster.
	mu sync.Mutex
}

func (m *Mirror) mdadm(args ...string) error {
	if _, err := m.Run("/usr/sbin/modprobe", "raid1"); err != nil {
		return err
	}
	_, err := m.Run(append([]string{"/usr/sbin/mdadm"}, args...)...)
	return err
}

// Create makes a disk's data partition, which must not be in use, the only member.
func (m *Mirror) Create(d *disk.Disk) error {
	err := d.MirrorData(func(device string, size int64) error {
		// Metadata 1.0 lies behind the data. With the bitmap, only the parts that were being written are compared after a power cut.
		return m.mdadm("--create", Device, "--run", "--level=1", "--raid-devices=2", "--metadata=1.0", "--bitmap=internal",
			"--homehost=berth", "--uuid="+m.UUID, fmt.Sprintf("--size=%dK", size>>10), device, "missing")
	})
	if err != nil {
		_ = m.mdadm("--stop", Device) // it may not have started
		return fmt.Errorf("make the mirror: %w", err)
	}
	return nil
}

// Assemble starts the mirror with the disks that were in it last, or with one of them once ctx has ended.
func (m *Mirror) Assemble(ctx context.Context) error {
	roster := m.roster()
	expected := 2
	if roster != nil {
		expected = len(roster)
	}
	var current, outdated []string
	for waiting := true; waiting; waiting = len(current) < expected && sleep.For(ctx, 200*time.Millisecond) {
		current, outdated = nil, nil
		for _, h := range disk.Halves(m.UUID) {
			if roster == nil || slices.Contains(roster, h.GUID) {
				current = append(current, h.Partition)
			} else {
				outdated = append(outdated, h.Disk)
			}
		}
	}
	if len(current) == 0 {
		return fmt.Errorf("%s %w: connect the mirror's other disk and restart, or give up what was written since with `system accept-outdated`",
			strings.Join(outdated, ", "), ErrOutdated)
	}
	if err := m.mdadm(append([]string{"--assemble", Device, "--run", "--uuid=" + m.UUID}, current...)...); err != nil {
		return fmt.Errorf("its mirror does not start (%w): connect the other disk and restart, or discard the data with `system reset`", err)
	}
	m.Check()
	return nil
}

// Add fills a disk from the one that works. A disk that has been in the mirror needs no wipe. Open opens any other.
func (m *Mirror) Add(path string, wipe bool, open func() (*disk.Disk, error)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	state := Look()
	if live := state.Live(); len(live) != 1 {
		return fmt.Errorf("the mirror already has %s: disconnect the disk that is to be replaced", state)
	}
	if err := m.mdadm("--manage", Device, "--fail", "detached", "--remove", "failed", "--remove", "detached"); err != nil {
		return err
	}
	half, ok := disk.HalfOn(path, m.UUID)
	if !ok {
		var err error
		if half, err = m.layOut(state.Live()[0].Disk, wipe, open); err != nil {
			return err
		}
	}
	// A disk that returns may have been written to elsewhere, which the bitmap would not show. Without a superblock, all is copied.
	_ = m.mdadm("--zero-superblock", half.Partition) // a new disk has none
	if err := m.mdadm("--manage", Device, "--add", half.Partition); err != nil {
		return fmt.Errorf("add %s to the mirror: %w", path, err)
	}
	m.enrol(Look())
	return nil
}

func (m *Mirror) layOut(from string, wipe bool, open func() (*disk.Disk, error)) (disk.Half, error) {
	source, err := disk.OpenReadOnly(from)
	if err != nil {
		return disk.Half{}, err
	}
	defer source.Close()
	target, err := open()
	if err != nil {
		return disk.Half{}, err
	}
	defer target.Close()
	if err := target.Mirror(source, wipe); err != nil {
		return disk.Half{}, err
	}
	return disk.Half{Disk: target.Path, Partition: target.Data().Device}, nil
}

// Check returns the present state, and keeps the roster up with it.
func (m *Mirror) Check() State {
	m.mu.Lock()
	defer m.mu.Unlock()
	state := Look()
	m.enrol(state)
	return state
}
