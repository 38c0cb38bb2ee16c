//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/dustin/go-humanize"

	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
)

const (
	// A status gives sizes in steps, so that a busy cluster does not rewrite it on every pass.
	storedStep = 64 << 10
	diskStep   = 1 << 20
	// fullDiskRate makes the disk's reserve last for a while, since a change that adds nothing still takes room.
	fullDiskRate = 16 << 10

	quotaMessage = "this account's clusters hold all the bytes that its quota allows: delete some objects or a cluster"
)

var errDiskFull = errors.New("the host's disk is full: delete some objects, or ask its operator to make room")

// A tally knows what each account's clusters hold. It is safe for concurrent use.
type tally struct {
	mu sync.Mutex
	// sizes is by account, and then by instance.
	sizes map[string]map[string]func() int64
}

func (t *tally) set(account, instance string, size func() int64) {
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

func (t *tally) forget(instance string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for account, sizes := range t.sizes {
		if delete(sizes, instance); len(sizes) == 0 {
			delete(t.sizes, account)
		}
	}
}

func (t *tally) sum(account string) (total int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, size := range t.sizes[account] {
		total += size()
	}
	return total
}

func (p *pass) readQuota(ctx context.Context) error {
	given, err := quota.ForCluster(ctx, p.cache, p.cluster)
	if err == nil {
		p.storedQuota, p.gatewayMissing = given.Limits.StoredBytesPerAccount, given.GatewayMissing
		p.cluster.Status.AccountQuota = 0
		if p.cluster.Spec.Gateway.Name != "" {
			p.cluster.Status.AccountQuota = quota.ForStatus(p.storedQuota)
		}
		p.countStored()
	}
	return err
}

// store returns the cluster's, unless that is closed or a start has it.
func (p *pass) store() *kine.Store {
	if p.in.start != nil {
		return nil
	}
	return p.in.plane.store
}

// countStored enters a cluster with a quota into the tally. One that is not awake counts with its last size.
func (p *pass) countStored() {
	if p.storedQuota == math.MaxInt64 {
		return
	}
	last := p.cluster.Status.StoredBytes
	size := func() int64 { return last }
	if store := p.store(); store != nil {
		size = func() int64 { return store.Usage().Objects }
	}
	p.stored.set(p.cluster.Subject(), p.in.id, size)
}

// describeStore leaves a cluster that is not awake with its last sizes.
func (p *pass) describeStore() {
	status := &p.cluster.Status
	if store := p.store(); store != nil {
		usage := store.Usage()
		status.StoredBytes, status.DiskBytes, status.CompactionLag = roundUp(usage.Objects, storedStep), roundUp(usage.Disk, diskStep), usage.Lag
	} else if p.in.start == nil {
		status.CompactionLag = 0
	}
}

func roundUp(size, step int64) int64 { return (size + step - 1) / step * step }

// diskFull reports whether the stores are on a disk that is full.
func (r *Reconciler) diskFull() bool { return r.Config().Postgres.URL == "" && r.Disk.Full() }

// limitStore puts the limits in force on a cluster that is about to serve, or is parked. A start lifts them again, so that
// a full cluster still comes up.
func (p *pass) limitStore() {
	r, store, quota, account, cfg := p.Reconciler, p.in.plane.store, p.storedQuota, p.cluster.Subject(), p.Config().Limits
	own := kine.Limits{
		Rate:    int64(cfg.WriteRate),
		Full:    fmt.Sprintf("this cluster holds the %s that limits.storage allows: delete some objects", humanize.IBytes(uint64(cfg.Storage))),
		Hurried: fmt.Sprintf("this cluster writes more than the %s a second that limits.writeRate allows: write less often", humanize.IBytes(uint64(cfg.WriteRate))),
	}
	if p.in.roll != nil {
		own.Essential = kube.HoldsDefaults
	}
	fullAt, low, lowMessage := &p.in.fullAt, p.in.health.lowMemory, ""
	if low != nil {
		lowMessage = low.message()
	}
	store.Limit(func() kine.Limits {
		limits, objects := own, store.Usage().Objects
		limits.Room = int64(cfg.Storage) - objects
		if quota != math.MaxInt64 {
			if room := quota - r.stored.sum(account); room < limits.Room {
				limits.Room, limits.Full = room, quotaMessage
			}
		}
		if low != nil {
			limits.Room, limits.Full, limits.MaxListed = min(limits.Room, 0), lowMessage, low.maxListed()
		}
		if !r.diskFull() {
			fullAt.Store(0)
			return limits
		}
		// The store's overdraft counts from its size when the disk filled.
		fullAt.CompareAndSwap(0, objects)
		return kine.Limits{Room: min(limits.Room, 0, fullAt.Load()-objects), Rate: fullDiskRate, Full: errDiskFull.Error(), Hurried: errDiskFull.Error()}
	})
}
