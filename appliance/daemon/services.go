//go:build linux

package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
)

// services remembers what has been started, so that it can be stopped in the reverse order.
type services struct {
	// started is true from the end of the start until the daemon stops or fails.
	started atomic.Bool
	// fail ends the daemon with an error.
	fail  context.CancelCauseFunc
	log   *slog.Logger
	stops []func() error
}

// onStop adds a step to the shutdown, ahead of those that were added before.
func (s *services) onStop(step func() error) { s.stops = append(s.stops, step) }

// closeOnStop is onStop for a step that cannot fail.
func (s *services) closeOnStop(step func()) {
	s.onStop(func() error {
		step()
		return nil
	})
}

// background runs a loop until the shutdown reaches it.
func (s *services) background(loop func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { loop(ctx) })
	s.closeOnStop(func() {
		cancel()
		running.Wait()
	})
}

// essential runs a service until the shutdown reaches it. If it returns before that, the daemon stops with an error, so
// that its supervisor starts a new one and nobody relies on a daemon that does nothing.
func (s *services) essential(name string, service func(context.Context) error) {
	s.background(func(ctx context.Context) {
		if err := service(ctx); ctx.Err() == nil {
			s.started.Store(false)
			s.fail(fmt.Errorf("%s stopped: %w", name, cmp.Or(err, errors.New("no reason was given"))))
		} else if err != nil {
			s.log.Warn("a service did not stop cleanly", "service", name, "err", err)
		}
	})
}

// stop runs every step of the shutdown, even after one has failed.
func (s *services) stop() (err error) {
	s.started.Store(false)
	for _, step := range slices.Backward(s.stops) {
		err = errors.Join(err, step())
	}
	return err
}
