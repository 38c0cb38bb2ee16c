//go:build linux

package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config"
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
	free, err := freeDisk(filepath.Dir(r.Dir))
	if err == nil && free < diskToCreate {
		err = fmt.Errorf("%w: its disk has %d MiB free, and a new cluster needs %d", ErrNoRoom, free>>20, diskToCreate>>20)
	}
	return err
}

// RoomToStart returns nil if the host, or another of its group, has the memory for one cluster beside those that are starting.
func (r *Reconciler) RoomToStart(starting int) error {
	if r.Peers != nil && r.Peers.Room() > int64(starting) {
		return nil
	}
	// A spare is claimed, or else gives way.
	_, spares := r.Spares()
	free, err := r.memoryLeft()
	if free -= int64(starting-spares) * memoryToStart; err == nil && free < memoryToStart {
		err = fmt.Errorf("%w: it has %d MiB of memory to spare, and a cluster needs %d", ErrNoRoom, max(free, 0)>>20, memoryToStart>>20)
	}
	return err
}

// memoryLeft returns what clusters may still take.
func (r *Reconciler) memoryLeft() (int64, error) {
	free, err := freeMemory()
	return free - int64(r.Config().Limits.KeepFree), err
}

// Room returns how many more clusters a host with a state directory could run.
func Room(stateDir string, limits config.Limits) int64 {
	memory, errMemory := freeMemory()
	disk, errDisk := freeDisk(stateDir)
	if errMemory != nil || errDisk != nil || disk < diskToCreate {
		return 0
	}
	return max(memory-int64(limits.KeepFree), 0) / memoryToStart
}

func freeDisk(dir string) (uint64, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return 0, fmt.Errorf("look at the disk: %w", err)
	}
	return disk.Bavail * uint64(disk.Bsize), nil
}

func freeMemory() (int64, error) {
	var memory procfs.Meminfo
	proc, err := procfs.NewDefaultFS()
	if err == nil {
		memory, err = proc.Meminfo()
	}
	if err != nil {
		return 0, fmt.Errorf("look at the memory: %w", err)
	}
	return int64(*cmp.Or(memory.MemAvailableBytes, new(uint64))), nil
}
