//go:build linux

package kine

import (
	"slices"
	"sort"
	"sync"

	"github.com/k3s-io/kine/pkg/server"
)

// maxRecent bounds the memory of recent events. A watch that falls further behind reads the table.
const maxRecent = 1 << 20

// history is what the store keeps in memory: its revisions and its latest events.
type history struct {
	mu        sync.RWMutex
	current   int64
	compacted int64
	// grown is what the live values have gained since the store was opened.
	grown int64
	// events holds every event after revision from, and sizes their sizes.
	from    int64
	events  []*server.Event
	sizes   []int
	size    int
	changed chan struct{}
}

func newHistory(current, compacted int64) *history {
	return &history{current: current, compacted: compacted, from: current, changed: make(chan struct{})}
}

func (h *history) revisions() (current, compacted int64) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.current, h.compacted
}

func (h *history) growth() (revision, grown int64) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.current, h.grown
}

// publish makes committed rows visible to reads and watches, unless they are already.
func (h *history) publish(rows []*row) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if rows = rows[sort.Search(len(rows), func(i int) bool { return rows[i].id > h.current }):]; len(rows) == 0 {
		return
	}
	dropped := 0
	for ; h.size > maxRecent; dropped++ {
		h.from, h.size = h.events[dropped].KV.ModRevision, h.size-h.sizes[dropped]
	}
	// Readers take copies, so the slots can be cleared, which frees their values.
	clear(h.events[:dropped])
	h.events, h.sizes = h.events[dropped:], h.sizes[dropped:]
	for _, r := range rows {
		h.events, h.sizes, h.size = append(h.events, r.event()), append(h.sizes, r.size()), h.size+r.size()
		h.current, h.grown = r.id, h.grown+r.growth()
	}
	close(h.changed)
	h.changed = make(chan struct{})
}

// since returns the events after a revision, if memory still has them, and a channel that closes when there are more.
func (h *history) since(revision int64) (batch server.EventBatch, more <-chan struct{}, ok bool) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	batch.CurrentRev = h.current
	if revision < h.from {
		return batch, h.changed, false
	}
	first := sort.Search(len(h.events), func(i int) bool { return h.events[i].KV.ModRevision > revision })
	batch.Events = slices.Clone(h.events[first:])
	return batch, h.changed, true
}

// skipTo follows another writer's compaction. If that took rows which were never published, every watch ends.
func (h *history) skipTo(compacted int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.compacted = max(h.compacted, compacted); h.current+1 < compacted {
		h.current, h.from, h.events, h.sizes, h.size = compacted-1, compacted-1, nil, nil, 0
	}
}

// forget refuses reads before a revision from now on. It comes before the rows are removed.
func (h *history) forget(revision int64) (current int64, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case revision > h.current:
		return h.current, server.ErrFutureRev
	case revision <= h.compacted:
		return h.current, server.ErrCompacted
	}
	h.compacted = revision
	return h.current, nil
}
