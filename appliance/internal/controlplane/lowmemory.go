//go:build linux

package controlplane

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

const (
	// worstExpansion is how many bytes of the apiserver's memory a listed byte may need: a custom object of many small
	// fields is 45 times its JSON once it is decoded, a list copies it, and the garbage collector lags behind.
	worstExpansion = 256
	emptyInterval  = 2 * time.Second
)

// LowMemory is the mode of a cluster whose objects do not fit into its memory. It runs without caches and takes only
// deletions, so that its tenant can make it fit again.
type LowMemory struct {
	// configured is limits.memory as it was at the kills, and granted what the processes have instead.
	configured config.Bytes
	granted    int64
	progress   lifecycle.LowMemory
	// stopEmptying is set while deleted namespaces and kinds are emptied in the background.
	stopEmptying context.CancelFunc
}

// MaxListed is the most stored bytes that the apiserver may be asked for at once.
func (l *LowMemory) MaxListed() int64 { return l.granted / worstExpansion }

// PageSize takes each object to be as large as one can be.
func (l *LowMemory) PageSize() int64 { return max(l.MaxListed()>>20, 1) }

// Message tells the tenant what to do.
func (l *LowMemory) Message() string {
	return fmt.Sprintf("this cluster ran out of the %s that limits.memory allows, so it takes only deletions: "+
		"delete its largest objects by name, or their namespace, and it starts again by itself", humanize.IBytes(uint64(l.configured)))
}

// LowMemory returns nil for a cluster that runs as usual.
func (h *Health) LowMemory() *LowMemory { return h.lowMemory }

// SetLowMemory stops the processes, so that the next start is in that mode or out of it. The store and the network namespace stay.
func (h *Health) SetLowMemory(on bool) {
	h.endLowMemory()
	h.in.CancelStart()
	h.in.CancelRollout()
	h.in.active.stop(kube.Members()...)
	if !on {
		return
	}
	// The apiserver still keeps every pod and Secret, so the processes get up to twice their limit, as in an upgrade.
	limit := h.in.Configured().Limits.Memory
	free, _ := h.in.host.Meter.MemoryLeft() // without the figure they keep their limit
	h.lowMemory = &LowMemory{configured: limit, granted: min(max(free, int64(limit)), 2*int64(limit))}
}

func (h *Health) endLowMemory() {
	if h.lowMemory != nil && h.lowMemory.stopEmptying != nil {
		h.lowMemory.stopEmptying()
	}
	h.lowMemory = nil
}

// FinishDeletions empties the namespaces and kinds that the tenant deletes, and reports whether to try an ordinary start.
func (h *Health) FinishDeletions() (enough bool) {
	in, low, apiServer := h.in, h.lowMemory, h.in.active.api
	if low.stopEmptying == nil {
		var emptying context.Context
		emptying, low.stopEmptying = context.WithCancel(context.Background())
		go wait.UntilWithContext(emptying, func(ctx context.Context) {
			if err := apiServer.EmptyDeleted(ctx, low.PageSize()); err != nil {
				in.log().Debug("a deleted namespace or kind is not empty yet", "err", err)
			}
		}, emptyInterval)
	}
	return low.progress.Observe(time.Now(), in.store.Usage().Objects) || in.Configured().Limits.Memory != low.configured
}
