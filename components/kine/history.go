//go:build linux

package kine

import (
	"slices"
	"sort"
	"sync"

	"github.com/k3s-io/kine/pkg/server"

	"github.com/berth/berth/internal/channel"
)

const (
	// maxRecent bounds the memory of recent events. A watch that falls further behind reads the table.
	maxRecent = 1 << 20
	// markEvery is how many bytes are written from one mark to the next.
	markEvery = 1 << 20
)

// A mark says how many bytes a compaction up to its revision removes, with all that was removed before.
type mark struct{ revision, dead int64 }

// history is what the store keeps in memory: its revisions and its latest events.
type history struct {
	mu        sync.RWMutex
	current   int64
	compacted int64
	// newest is the row of the current revision, if it passed through this store.
	newest *row
	// live is the size of the live values. dead is that of all the rows which others have followed, of which forgotten are compacted.
	live, dead, forgotten int64
	marks                 []mark
	unmarked              int
	// untidy has a value after each mark and each compaction.
	untidy chan struct{}
	// events holds every event after revision from, and weights their sizes.
	from    int64
	events  []*server.Event
	weights []int
	size    int
	changed chan struct{}
}

func newHistory(current, compacted, live, dead int64) *history {
	return &history{
		current: current, compacted: compacted, live: live, dead: dead, marks: []mark{{current, dead}},
		untidy: make(chan struct{}, 1), from: current, changed: make(chan struct{}),
	}
}

func (h *history) revisions() (current, compacted int64) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.current, h.compacted
}

func (h *history) tip() tip {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return tip{h.current, h.newest}
}

// await returns the current revision, and a channel that closes when there is a newer one.
func (h *history) await() (int64, <-chan struct{}) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.current, h.changed
}

// sizes returns that of the live values, and about that of the revisions before them which can still be read.
func (h *history) sizes() (live, dead int64) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.live, h.dead - h.forgotten
}

func (h *history) forgottenBytes() int64 {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.forgotten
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
		h.from, h.size = h.events[dropped].KV.ModRevision, h.size-h.weights[dropped]
	}
	// Readers take copies, so the slots can be cleared, which frees their values.
	clear(h.events[:dropped])
	h.events, h.weights = h.events[dropped:], h.weights[dropped:]
	for _, r := range rows {
		h.events, h.weights, h.size = append(h.events, r.event()), append(h.weights, r.size()), h.size+r.size()
		h.current, h.live, h.dead = r.id, h.live+r.growth(), h.dead+r.buries()
		if h.unmarked += r.size(); h.unmarked >= markEvery {
			h.marks, h.unmarked = append(h.marks, mark{h.current, h.dead}), 0
			channel.Notify(h.untidy)
		}
	}
	h.newest = rows[len(rows)-1]
	h.notify()
}

func (h *history) notify() {
	close(h.changed)
	h.changed = make(chan struct{})
}

// restartAt forgets all that came before a revision, which ends every watch.
func (h *history) restartAt(revision, live int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.live, h.forgotten, h.marks = live, h.dead, nil
	h.compactTo(max(revision, h.compacted))
	if revision > h.current {
		h.dropEventsUpTo(revision)
	}
	h.notify()
}

func (h *history) dropEventsUpTo(revision int64) {
	h.current, h.newest, h.from, h.events, h.weights, h.size = revision, nil, revision, nil, nil, 0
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
	if compacted > h.compacted {
		h.compactTo(compacted)
	}
	if h.current+1 < compacted {
		h.dropEventsUpTo(compacted - 1)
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
	h.compactTo(revision)
	return h.current, nil
}

// shed forgets the older half of a history that has outgrown a size.
func (h *history) shed(most int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for over := h.dead-h.forgotten > most; over && len(h.marks) > 0; over = h.dead-h.forgotten > most/2 {
		h.compactTo(max(h.marks[0].revision, h.compacted))
	}
}

func (h *history) compactTo(revision int64) {
	for h.compacted = revision; len(h.marks) > 0 && h.marks[0].revision <= revision; h.marks = h.marks[1:] {
		h.forgotten = h.marks[0].dead
	}
	channel.Notify(h.untidy)
}
