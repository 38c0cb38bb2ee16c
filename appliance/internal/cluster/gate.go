//go:build linux

package cluster

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// maxStarts is how many clusters start their members at once.
	maxStarts        = 4
	waitingForMemory = "waiting until the host has the memory for another cluster"
)

// A gate lets starts through as the processors and the memory allow, in the order in which they came.
type gate struct {
	// queue is held by the first start that needs memory, and short is true while the host lacks that.
	queue chan struct{}
	short atomic.Bool
	turns chan struct{}
}

func newGate() *gate {
	atOnce := maxStarts
	// On a single processor, apiservers that start together miss their own deadlines.
	if runtime.NumCPU() == 1 {
		atOnce = 1
	}
	return &gate{queue: make(chan struct{}, 1), turns: make(chan struct{}, atOnce)}
}

func (g *gate) busy() bool { return len(g.queue)+len(g.turns) > 0 }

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
	s.plane.launch = launchOf(s.cfg, s.cluster, programs)
	s.step.Store(new("waiting for other clusters to start"))
	late.Reset(checkInterval)
	if len(s.plane.running()) == 0 {
		s.queued.Store(true)
		defer s.queued.Store(false)
		leave, err := enter(ctx, s.gate.queue)
		if err != nil {
			return nil, err
		}
		defer leave()
		if err := s.awaitMemory(ctx); err != nil {
			return nil, err
		}
	}
	return enter(ctx, s.gate.turns)
}

// awaitMemory counts the starts in progress as if they had yet to take theirs.
func (s *start) awaitMemory(ctx context.Context) error {
	defer s.gate.short.Store(false)
	for tick := time.Tick(time.Second / 4); ; {
		left, err := s.memoryLeft()
		if err != nil || left >= int64(len(s.gate.turns)+1)*memoryToStart {
			return err
		}
		s.gate.short.Store(left < memoryToStart)
		s.evictSpares()
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// starved reports whether the start is waiting for memory, or behind one that is.
func (s *start) starved() bool { return s != nil && s.queued.Load() && s.gate.short.Load() }
