//go:build linux

package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// What a cluster needs of the host. The memory is that of idle members, with a margin.
const (
	memoryToStart = 400 << 20
	diskToCreate  = 512 << 20
)

// ErrNoRoom marks a refusal whose text a tenant may see.
var ErrNoRoom = errors.New("the host has no room")

// RoomToCreate returns nil if the host can keep one cluster more than it has.
func (r *Reconciler) RoomToCreate(clusters int) error {
	subnets, _ := netns.GuestSubnets(r.Range)
	if most := min(subnets, r.Ports.Last-r.Ports.First+1); clusters >= most {
		return fmt.Errorf("%w: it has addresses and ports for %d clusters, and all are taken", ErrNoRoom, most)
	}
	var disk unix.Statfs_t
	if err := unix.Statfs(filepath.Dir(r.Dir), &disk); err != nil {
		return fmt.Errorf("look at the disk: %w", err)
	}
	if free := disk.Bavail * uint64(disk.Bsize); free < diskToCreate {
		return fmt.Errorf("%w: its disk has %d MiB free, and a new cluster needs %d", ErrNoRoom, free>>20, diskToCreate>>20)
	}
	return nil
}

// RoomToStart returns nil if the host has the memory for one cluster beside those that are starting.
func (r *Reconciler) RoomToStart(starting int) error {
	var memory procfs.Meminfo
	proc, err := procfs.NewDefaultFS()
	if err == nil {
		memory, err = proc.Meminfo()
	}
	if err != nil {
		return fmt.Errorf("look at the memory: %w", err)
	}
	if free := int64(*cmp.Or(memory.MemAvailableBytes, new(uint64))) - int64(starting)*memoryToStart; free < memoryToStart {
		return fmt.Errorf("%w: it has %d MiB of memory to spare, and a cluster needs %d", ErrNoRoom, max(free, 0)>>20, memoryToStart>>20)
	}
	return nil
}
