//go:build linux

// Package hostload remembers how busy this machine has been in the last minutes.
package hostload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	interval = 2 * time.Second
	kept     = 300
)

// Sample is one look at the machine.
type Sample struct {
	At time.Time `json:"at"`
	// CPU counts cores, and the others bytes.
	CPU    Share `json:"cpu"`
	Memory Share `json:"memory"`
	Disk   Share `json:"disk"`
}

// Share is how much of something is taken.
type Share struct {
	Used  float64 `json:"used"`
	Total float64 `json:"total"`
}

// History is safe for concurrent use.
type History struct {
	// Dir is on the disk to look at.
	Dir string

	mu      sync.Mutex
	samples []Sample
	err     error
	last    procfs.CPUStat
}

// Samples returns those of the last ten minutes, oldest first, or why the newest could not be taken.
func (h *History) Samples() ([]Sample, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return append([]Sample{}, h.samples...), h.err
}

// Keep takes samples until ctx ends.
func (h *History) Keep(ctx context.Context) {
	for tick := time.Tick(interval); ; {
		sample, err := h.look()
		h.mu.Lock()
		if h.err = err; err == nil {
			h.samples = append(slices.Delete(h.samples, 0, max(len(h.samples)+1-kept, 0)), sample)
		}
		h.mu.Unlock()
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}

// look counts the processor's time since the last look, and the first time since the boot.
func (h *History) look() (Sample, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return Sample{}, err
	}
	var disk unix.Statfs_t
	stat, errStat := proc.Stat()
	memory, errMemory := proc.Meminfo()
	if err := errors.Join(errStat, errMemory, unix.Statfs(h.Dir, &disk)); err != nil {
		return Sample{}, fmt.Errorf("look at this machine: %w", err)
	}
	cores, block := float64(len(stat.CPU)), float64(disk.Bsize)
	sample := Sample{
		At: time.Now(), CPU: Share{busyShare(h.last, stat.CPUTotal) * cores, cores},
		Memory: Share{float64(*memory.MemTotalBytes - *memory.MemAvailableBytes), float64(*memory.MemTotalBytes)},
		Disk:   Share{float64(disk.Blocks-disk.Bfree) * block, float64(disk.Blocks-disk.Bfree+disk.Bavail) * block},
	}
	h.last = stat.CPUTotal
	return sample, nil
}

// busyShare leaves out the guests' time, which the kernel counts in the users' too.
func busyShare(before, after procfs.CPUStat) float64 {
	busy := func(s procfs.CPUStat) float64 { return s.User + s.Nice + s.System + s.IRQ + s.SoftIRQ + s.Steal }
	worked, idled := busy(after)-busy(before), after.Idle+after.Iowait-before.Idle-before.Iowait
	if worked <= 0 {
		return 0
	}
	return worked / (worked + max(idled, 0))
}
