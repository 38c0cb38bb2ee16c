//go:build linux

// Package storage limits what a cluster's store may take: by the configuration, by its account's quota, and by the host's disk.
package storage

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/dustin/go-humanize"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
)

// fullDiskRate makes the disk's reserve last for a while, since a change that adds nothing still takes room.
const fullDiskRate = 16 << 10

// Tally knows how many bytes each account's clusters store. The zero value is ready, and it is safe for concurrent use.
type Tally struct {
	mu sync.Mutex
	// sizes is by account, and then by instance.
	sizes map[string]map[string]func() int64
}

// Set counts an instance towards an account.
func (t *Tally) Set(account, instance string, size func() int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sizes == nil {
		t.sizes = map[string]map[string]func() int64{}
	}
	if t.sizes[account] == nil {
		t.sizes[account] = map[string]func() int64{}
	}
	t.sizes[account][instance] = size
}

// Forget stops counting an instance.
func (t *Tally) Forget(instance string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for account, sizes := range t.sizes {
		if delete(sizes, instance); len(sizes) == 0 {
			delete(t.sizes, account)
		}
	}
}

func (t *Tally) sum(account string) (total int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, size := range t.sizes[account] {
		total += size()
	}
	return total
}

// Limits are what applies to one store.
type Limits struct {
	Configured config.Limits
	Account    string
	// Quota bounds the bytes in all of the account's clusters. It is math.MaxInt64 if there is none.
	Quota int64
	// RollingOut lets a new apiserver write its default objects, also into a full store.
	RollingOut bool
	LowMemory  *controlplane.LowMemory
}

// Limiter limits one store.
type Limiter struct {
	Tally    *Tally
	DiskFull func() bool
	// fullAt is the size of the store's objects when the disk filled, or zero.
	fullAt atomic.Int64
}

// Apply puts limits in force. The store works out its room again for each write.
func (l *Limiter) Apply(store controlplane.Store, limits Limits) {
	cfg, low, lowMessage := limits.Configured, limits.LowMemory, ""
	own := kine.Limits{
		Rate:    int64(cfg.WriteRate),
		Full:    fmt.Sprintf("this cluster holds the %s that limits.storage allows: delete some objects", humanize.IBytes(uint64(cfg.Storage))),
		Hurried: fmt.Sprintf("this cluster writes more than the %s a second that limits.writeRate allows: write less often", humanize.IBytes(uint64(cfg.WriteRate))),
	}
	if limits.RollingOut {
		own.Essential = kube.HoldsDefaults
	}
	if low != nil {
		lowMessage = low.Message()
	}
	store.Limit(func() kine.Limits {
		now, objects := own, store.Usage().Objects
		now.Room = int64(cfg.Storage) - objects
		if limits.Quota != math.MaxInt64 {
			if room := limits.Quota - l.Tally.sum(limits.Account); room < now.Room {
				now.Room, now.Full = room, "this account's clusters hold all the bytes that its quota allows: delete some objects or a cluster"
			}
		}
		if low != nil {
			now.Room, now.Full, now.MaxListed = min(now.Room, 0), lowMessage, low.MaxListed()
		}
		if !l.DiskFull() {
			l.fullAt.Store(0)
			return now
		}
		// The store's overdraft counts from its size when the disk filled.
		l.fullAt.CompareAndSwap(0, objects)
		full := controlplane.ErrDiskFull.Error()
		return kine.Limits{Room: min(now.Room, 0, l.fullAt.Load()-objects), Rate: fullDiskRate, Full: full, Hurried: full}
	})
}
