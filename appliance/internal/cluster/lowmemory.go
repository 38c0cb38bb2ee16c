//go:build linux

package cluster

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

// This file runs a cluster whose objects do not fit into its memory, so that its tenant can delete some.

// worstExpansion is how many bytes of the apiserver's memory a listed byte may need: a custom object of many small
// fields is 45 times its JSON once it is decoded, a list copies it, and the garbage collector lags behind.
const worstExpansion = 256

// lowMemory is the state of a cluster that takes only deletions.
type lowMemory struct {
	lifecycle.LowMemory
	// configured is limits.memory as it was at the kills, and granted what the members have instead.
	configured config.Bytes
	granted    int64
	// stopEmptying is set while deleted namespaces and kinds are emptied beside the passes.
	stopEmptying context.CancelFunc
}

// maxListed is the most stored bytes that the apiserver may be asked for at once.
func (l *lowMemory) maxListed() int64 { return l.granted / worstExpansion }

// pageSize takes each object to be as large as one can be.
func (l *lowMemory) pageSize() int64 { return max(l.maxListed()>>20, 1) }

func (l *lowMemory) message() string {
	return fmt.Sprintf("this cluster ran out of the %s that limits.memory allows, so it takes only deletions: "+
		"delete its largest objects by name, or their namespace, and it starts again by itself", humanize.IBytes(uint64(l.configured)))
}

// enterLowMemory restarts the members without their caches.
func (p *pass) enterLowMemory() {
	p.in.log.Error("the cluster keeps running out of memory, so it is restarted to take only deletions")
	p.restartMembers()
	// The apiserver still keeps every pod and Secret, so the members get up to twice their limit, as in an upgrade.
	limit := p.Config().Limits.Memory
	free, _ := p.memoryLeft() // without the figure they keep their limit
	p.in.health.lowMemory = &lowMemory{configured: limit, granted: min(max(free, int64(limit)), 2*int64(limit))}
}

// leaveLowMemory gives a cluster that takes only deletions an ordinary start.
func (p *pass) leaveLowMemory() {
	if p.in.health.lowMemory != nil {
		p.in.health.endLowMemory()
		p.restartMembers()
	}
}

func (h *health) endLowMemory() {
	if h.lowMemory != nil && h.lowMemory.stopEmptying != nil {
		h.lowMemory.stopEmptying()
	}
	h.lowMemory = nil
}

// restartMembers stops them for the next pass to start. The store, the vault and the nodes' links stay.
func (p *pass) restartMembers() {
	in := p.in
	p.hold()
	in.cancelStart()
	in.cancelRoll()
	in.plane.stopMembers(kube.Members()...)
	in.attempts = attempts{}
	p.after(0)
}

// allowDeletions opens the front, and goes back to an ordinary start once enough has been deleted.
func (p *pass) allowDeletions(d lifecycle.Decision) {
	in, low, access := p.in, p.in.health.lowMemory, p.in.plane.access
	p.limitStore()
	in.front.Open(front.Backend{
		Address: access.Address,
		Trusted: kube.SmallPages{RoundTripper: access.Trusted, Limit: low.pageSize()},
		Plain:   kube.SmallPages{RoundTripper: access.Plain, Limit: low.pageSize()},
	})
	in.refuseIfLapsed()
	if low.stopEmptying == nil {
		var emptying context.Context
		emptying, low.stopEmptying = context.WithCancel(context.Background())
		go wait.UntilWithContext(emptying, func(ctx context.Context) {
			if err := access.EmptyDeleted(ctx, low.pageSize()); err != nil {
				in.log.Debug("a deleted namespace or kind is not empty yet", "err", err)
			}
		}, probeInterval)
	}
	in.attempts.since, in.attempts.cause = time.Time{}, nil
	p.report(d, low.message())
	p.after(probeInterval)
	if low.Observe(time.Now(), in.plane.store.Usage().Objects) || p.Config().Limits.Memory != low.configured {
		p.leaveLowMemory()
	}
}
