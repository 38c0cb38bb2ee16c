//go:build linux

package cluster

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/berth/berth/internal/sleep"
)

const (
	// maxStarts is how many clusters start their members at once.
	maxStarts = 4
	// memoryPerStored is how many bytes an apiserver's caches and their garbage take for one in its store.
	memoryPerStored = 4
	// takingTime is how long after a start the controllers and the vault may still be taking their memory.
	takingTime       = 3 * time.Second
	memoryInterval   = time.Second / 4
	waitingForMemory = "waiting until the host has the memory for another cluster"
)

// A gate lets starts through as the processors and the memory allow, in the order in which they came.
type gate struct {
	// queue is held by the first start that needs memory, and short is true while the host lacks that.
	queue chan struct{}
	short atomic.Bool
	// starts counts those that wait, and those that need no turn, too.
	starts atomic.Int32
	// promised is the memory that admitted starts may have yet to take.
	promised atomic.Int64
	turns    chan struct{}
}

func newGate() *gate {
	atOnce := maxStarts
	// On a single processor, apiservers that start together miss their own deadlines.
	if runtime.NumCPU() == 1 {
		atOnce = 1
	}
	return &gate{queue: make(chan struct{}, 1), turns: make(chan struct{}, atOnce)}
}

func (g *gate) busy() bool { return g.starts.Load() > 0 || len(g.turns) > 0 }

func enter(ctx context.Context, slots chan struct{}) (leave func(), err error) {
	select {
	case slots <- struct{}{}:
		return func() { <-slots }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// awaitTurn gets a version's programs, and waits until they may be started. The restart of a member needs no
// memory that its cluster did not have.
func (s *start) awaitTurn(ctx context.Context, version string) (done func(), err error) {
	s.step.Store(new("getting Kubernetes " + version))
	late := time.AfterFunc(checkInterval, func() { s.Poke(s.in.key) }) // a step that is soon over needs no status
	defer late.Stop()
	programs, err := s.Programs(ctx, version)
	if err != nil {
		return nil, err
	}
	s.plane.launch = launchOf(s.cfg, s.cluster, s.lowMemory, programs)
	s.step.Store(new("waiting for other clusters to start"))
	late.Reset(checkInterval)
	var need int64
	if len(s.plane.running()) == 0 {
		if need, err = s.awaitMemory(ctx); err != nil {
			return nil, err
		}
	}
	leave, err := enter(ctx, s.gate.turns)
	if err != nil {
		s.gate.promised.Add(-need)
		return nil, err
	}
	return func() {
		leave()
		time.AfterFunc(takingTime, func() { s.gate.promised.Add(-need) })
	}, nil
}

// awaitMemory returns what it has been promised. A large cluster that does not fit lets smaller ones pass.
func (s *start) awaitMemory(ctx context.Context) (need int64, err error) {
	need = min(memoryToStart+memoryPerStored*s.in.plane.store.Usage().Objects, int64(s.cfg.Limits.Memory))
	s.queued.Store(true)
	defer s.queued.Store(false)
	for {
		if promised, err := s.askForMemory(ctx, need); promised || err != nil {
			return need, err
		}
		s.tooLarge.Store(true)
		if !sleep.For(ctx, memoryInterval) {
			return 0, ctx.Err()
		}
	}
}

// askForMemory keeps its place in the queue until there is room for the smallest cluster.
func (s *start) askForMemory(ctx context.Context, need int64) (promised bool, err error) {
	leave, err := enter(ctx, s.gate.queue)
	if err != nil {
		return false, err
	}
	defer leave()
	defer s.gate.short.Store(false)
	for {
		left, err := s.memoryLeft()
		if err != nil {
			return false, err
		}
		free := left - s.gate.promised.Load()
		if free >= need {
			s.gate.promised.Add(need)
			return true, nil
		}
		if s.evictSpares(); free >= memoryToStart {
			return false, nil
		}
		s.gate.short.Store(left < memoryToStart)
		if !sleep.For(ctx, memoryInterval) {
			return false, ctx.Err()
		}
	}
}

// starved reports whether the start is waiting for memory, or behind one that is.
func (s *start) starved() bool {
	return s != nil && s.queued.Load() && (s.gate.short.Load() || s.tooLarge.Load())
}
