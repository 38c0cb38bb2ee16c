//go:build linux

package cluster

import (
	"context"
	"math"
	"sync"

	"github.com/berth/berth/appliance/internal/gateway/terms"
)

// storedStep is how coarsely a status gives a size, so that a busy cluster does not rewrite it on every pass.
const storedStep = 64 << 10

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
	given, err := terms.Of(ctx, p.cache, p.cluster)
	if err == nil {
		p.storedQuota = given.Quota.StoredBytesPerAccount
		p.countStored()
	}
	return err
}

// countStored enters a cluster with a quota into the tally. One that is not awake counts with its last size.
func (p *pass) countStored() {
	status := &p.cluster.Status
	if p.storedQuota == math.MaxInt64 || p.in.start != nil {
		return
	}
	size := p.in.plane.stored
	if size != nil {
		status.StoredBytes = (size() + storedStep - 1) / storedStep * storedStep
	} else {
		last := status.StoredBytes
		size = func() int64 { return last }
	}
	p.stored.set(p.cluster.Subject(), p.in.id, size)
}

// limitStore puts the account's quota in force on a cluster that is about to serve, or is parked. A start lifts it again, so that
// a full cluster still comes up.
func (p *pass) limitStore(ctx context.Context) (err error) {
	plane, quota, account := &p.in.plane, p.storedQuota, p.cluster.Subject()
	if quota == math.MaxInt64 {
		plane.store.Limit(nil)
		return nil
	}
	if plane.stored == nil {
		if plane.stored, err = plane.store.Measure(ctx); err != nil {
			return err
		}
		p.countStored()
	}
	stored := &p.stored
	plane.store.Limit(func() int64 { return quota - stored.sum(account) })
	return nil
}
