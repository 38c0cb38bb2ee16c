//go:build linux

package controlplane

import (
	"context"
	"sync/atomic"
	"time"
)

// A task is work that runs in the background. Its owner polls it, and is told when it ends or begins a step.
type task struct {
	step    atomic.Pointer[string]
	changed func()
	cancel  context.CancelFunc
	done    chan struct{}
	// err may be read once the task has ended.
	err error
}

func (t *task) run(step string, changed func(), work func(context.Context) error) {
	ctx, cancel := context.WithCancel(context.Background())
	t.changed, t.cancel, t.done = changed, cancel, make(chan struct{})
	t.step.Store(&step)
	go func() {
		defer changed()
		defer close(t.done)
		defer cancel()
		t.err = work(ctx)
	}()
}

func (t *task) announce(step string) {
	t.step.Store(&step)
	t.changed()
}

// announceIfSlow saves a write of the status for a step that is soon over. The caller calls over when it is.
func (t *task) announceIfSlow(step string) (over func() bool) {
	t.step.Store(&step)
	return time.AfterFunc(checkInterval, t.changed).Stop
}

func (t *task) ended() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

func (t *task) cancelAndWait() {
	t.cancel()
	<-t.done
}
