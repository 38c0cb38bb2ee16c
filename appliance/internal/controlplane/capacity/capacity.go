//go:build linux

// Package capacity says whether the host has room for a cluster, and lets clusters start in turn.
package capacity

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/prometheus/procfs"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/reserve"
	"github.com/berth/berth/internal/channel"
)

// What a cluster needs of the host. The memory is that of idle processes, with a margin.
const (
	memoryToStart = 400 << 20
	diskToCreate  = 512 << 20
)

// ErrNoRoom marks a refusal whose text a tenant may see.
var ErrNoRoom = errors.New("the host has no room")

// Options describe the host.
type Options struct {
	// MaxClusters is how many it has subnets and ports for.
	MaxClusters int
	Config      func() *config.Config
	// FreeMemory and FreeDisk return bytes.
	FreeMemory, FreeDisk func() (int64, error)
	// GroupRoom returns how many more clusters the appliances of its group can run.
	GroupRoom func() int64
}

// Meter measures what is left of the host. It is safe for concurrent use.
type Meter struct {
	Options
	spares, readySpares atomic.Int32
	shortage            chan struct{}
}

// NewMeter returns the meter of a host without spares.
func NewMeter(options Options) *Meter {
	return &Meter{Options: options, shortage: make(chan struct{}, 1)}
}

// RoomToCreate returns nil if the host can keep one cluster more than it has.
func (m *Meter) RoomToCreate(clusters int) error {
	if clusters >= m.MaxClusters {
		return fmt.Errorf("%w: it has addresses and ports for %d clusters, and all are taken", ErrNoRoom, m.MaxClusters)
	}
	free, err := m.FreeDisk()
	if err == nil && free < diskToCreate {
		err = fmt.Errorf("%w: its disk has %d MiB free, and a new cluster needs %d", ErrNoRoom, free>>20, diskToCreate>>20)
	}
	return err
}

// RoomToWake returns nil if the host has the memory for so many more control planes, and for some bytes besides.
func (m *Meter) RoomToWake(clusters int, moreBytes int64) error {
	free, err := m.MemoryLeft()
	if _, spares := m.Spares(); err == nil && free < int64(clusters-spares)*memoryToStart+moreBytes {
		return ErrNoRoom
	}
	return err
}

// RoomToStart returns nil if the host, or another of its group, has the memory for one cluster beside those that are starting.
func (m *Meter) RoomToStart(starting int) error {
	if m.GroupRoom() > int64(starting) {
		return nil
	}
	// The memory of a spare counts as free, since a new cluster either takes the spare or evicts it.
	_, spares := m.Spares()
	free, err := m.MemoryLeft()
	if free -= int64(starting-spares) * memoryToStart; err == nil && free < memoryToStart {
		err = fmt.Errorf("%w: it has %d MiB of memory to spare, and a cluster needs %d", ErrNoRoom, max(free, 0)>>20, memoryToStart>>20)
	}
	return err
}

// MemoryLeft returns what clusters may still take.
func (m *Meter) MemoryLeft() (int64, error) {
	free, err := m.FreeMemory()
	return free - int64(m.Config().Limits.KeepFree), err
}

// Spares returns how many there are, and how many of those have started.
func (m *Meter) Spares() (all, ready int) { return int(m.spares.Load()), int(m.readySpares.Load()) }

// SetSpares is for the pool.
func (m *Meter) SetSpares(all, ready int) {
	m.spares.Store(int32(all))
	m.readySpares.Store(int32(ready))
}

// EvictSpares asks for the spares' memory, subnets and ports, and reports whether there are any.
func (m *Meter) EvictSpares() bool {
	if m.spares.Load() == 0 {
		return false
	}
	channel.Notify(m.shortage)
	return true
}

// Shortages receives a value after EvictSpares.
func (m *Meter) Shortages() <-chan struct{} { return m.shortage }

// Room returns how many more clusters a host with a state directory could run.
func Room(stateDir string, limits config.Limits) int64 {
	memory, errMemory := FreeMemory()
	disk, errDisk := reserve.FreeDisk(stateDir)
	if errMemory != nil || errDisk != nil || disk < diskToCreate {
		return 0
	}
	return max(memory-int64(limits.KeepFree), 0) / memoryToStart
}

// FreeMemory returns the bytes that this machine's kernel calls available.
func FreeMemory() (int64, error) {
	var memory procfs.Meminfo
	proc, err := procfs.NewDefaultFS()
	if err == nil {
		memory, err = proc.Meminfo()
	}
	if err != nil {
		return 0, fmt.Errorf("measure the free memory: %w", err)
	}
	return int64(*cmp.Or(memory.MemAvailableBytes, new(uint64))), nil
}
