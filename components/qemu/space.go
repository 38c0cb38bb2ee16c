//go:build linux

package qemu

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// maxReserve bounds the tenth of the file system that guests' sparse disks must leave to PostgreSQL and the clusters.
const maxReserve = 4 << 30

func (h *Host) space() (free, reserve int64, err error) {
	var system unix.Statfs_t
	if err := unix.Statfs(h.options.Dir, &system); err != nil {
		return 0, 0, fmt.Errorf("measure the guests' file system: %w", err)
	}
	return int64(system.Bavail) * system.Bsize, min(int64(system.Blocks)*system.Bsize/10, maxReserve), nil
}

// CheckSpace returns an error if the host's disk is too full for one more guest.
func (h *Host) CheckSpace() error {
	free, reserve, err := h.space()
	if err == nil && free < 2*reserve {
		err = fmt.Errorf("the host's disk has %d MiB free, and a new guest needs %d", free>>20, 2*reserve>>20)
	}
	return err
}

// stored returns how much of the host's disk the guest's takes.
func (g *guest) stored() int64 {
	var file unix.Stat_t
	_ = unix.Stat(g.file(diskFile), &file) // a guest without a disk takes nothing
	return file.Blocks * 512
}

// evictIfLargest ends the guest if the reserve is broken into and its disk is the largest. Where guests together
// take less than the reserve, something else has filled the disk, and they are spared.
func (g *guest) evictIfLargest(end func(cause error)) {
	// Until one guest's blocks are back, the next would look as if it had to go too.
	g.host.evicting.Lock()
	defer g.host.evicting.Unlock()
	free, reserve, err := g.host.space()
	if err != nil || free >= reserve {
		return
	}
	var largest *guest
	var most, all int64
	for _, other := range g.host.all() {
		size := other.stored()
		if all += size; size > most {
			largest, most = other, size
		}
	}
	if largest == g && all >= reserve {
		end(fmt.Errorf("it was ended because the host's disk had %d MiB left, and its own was the largest, at %d MiB", free>>20, most>>20))
	}
}
