//go:build linux

package capacity

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/berth/berth/internal/sleep"
)

const (
	// maxStarts is how many clusters start their processes at once.
	maxStarts = 4
	// memoryPerStored is how many bytes an apiserver's caches and their garbage take for one in its store.
	memoryPerStored = 4
	// growthTime is how long after a start the controllers and the vault may still be taking their memory.
	growthTime     = 3 * time.Second
	memoryInterval = time.Second / 4
)

// Queue lets clusters start as the processors and the memory allow, in the order in which they came. It is safe for concurrent use.
type Queue struct {
	meter *Meter
	turns *semaphore.Weighted
	// first is acquired by the first start that needs memory, and hostFull is true while the host lacks that.
	first    *semaphore.Weighted
	hostFull atomic.Bool
	// reserved is the memory that admitted starts may have yet to take.
	reserved atomic.Int64
	tickets  atomic.Int32
}

// NewQueue returns an empty one.
func NewQueue(meter *Meter) *Queue {
	atOnce := int64(maxStarts)
	// On a single processor, apiservers that start together miss their own deadlines.
	if runtime.NumCPU() == 1 {
		atOnce = 1
	}
	return &Queue{meter: meter, turns: semaphore.NewWeighted(atOnce), first: semaphore.NewWeighted(1)}
}

// Busy reports whether any cluster is starting, or waiting to.
func (q *Queue) Busy() bool { return q.tickets.Load() > 0 }

// Ticket is one start's place in the queue. Other goroutines may call Queued and Starved.
type Ticket struct {
	queue    *Queue
	hasTurn  bool
	reserved int64
	// queued is true while it waits for memory, and tooLarge once it has had to let others go first.
	queued, tooLarge atomic.Bool
}

// Join announces a start, which must call Leave when it ends.
func (q *Queue) Join() *Ticket {
	q.tickets.Add(1)
	return &Ticket{queue: q}
}

// WaitForMemory reserves what a cluster with so many stored bytes needs. A large one that does not fit lets smaller ones go first.
func (t *Ticket) WaitForMemory(ctx context.Context, stored int64) error {
	need := min(memoryToStart+memoryPerStored*stored, int64(t.queue.meter.Config().Limits.Memory))
	t.queued.Store(true)
	defer t.queued.Store(false)
	for {
		reserved, err := t.queue.reserve(ctx, need)
		if reserved {
			t.reserved = need
		}
		if reserved || err != nil {
			return err
		}
		t.tooLarge.Store(true)
		if !sleep.For(ctx, memoryInterval) {
			return ctx.Err()
		}
	}
}

// reserve keeps its place in the queue until there is room for the smallest cluster.
func (q *Queue) reserve(ctx context.Context, need int64) (reserved bool, err error) {
	if err := q.first.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer q.first.Release(1)
	defer q.hostFull.Store(false)
	for {
		left, err := q.meter.MemoryLeft()
		if err != nil {
			return false, err
		}
		free := left - q.reserved.Load()
		if free >= need {
			q.reserved.Add(need)
			return true, nil
		}
		q.meter.EvictSpares()
		if free >= memoryToStart {
			return false, nil
		}
		q.hostFull.Store(left < memoryToStart)
		if !sleep.For(ctx, memoryInterval) {
			return false, ctx.Err()
		}
	}
}

// WaitForTurn returns when few enough other clusters are starting.
func (t *Ticket) WaitForTurn(ctx context.Context) error {
	err := t.queue.turns.Acquire(ctx, 1)
	t.hasTurn = err == nil
	return err
}

// Leave gives up the turn and the reserved memory.
func (t *Ticket) Leave() {
	if t.hasTurn {
		t.queue.turns.Release(1)
		time.AfterFunc(growthTime, func() { t.queue.reserved.Add(-t.reserved) })
	} else {
		t.queue.reserved.Add(-t.reserved)
	}
	t.queue.tickets.Add(-1)
}

// Queued reports whether the start is in the queue for memory.
func (t *Ticket) Queued() bool { return t.queued.Load() }

// Starved reports whether the host lacks the memory for this start, or for one before it.
func (t *Ticket) Starved() bool { return t.Queued() && (t.queue.hostFull.Load() || t.tooLarge.Load()) }
