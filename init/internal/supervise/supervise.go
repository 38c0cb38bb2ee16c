//go:build linux

// Package supervise keeps one program running.
package supervise

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/init/internal/reaper"
	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/retry"
)

const (
	firstPause = 500 * time.Millisecond
	maxPause   = 30 * time.Second
	// stableAfter is how long a run must last for the pauses to start short again.
	stableAfter = time.Minute
)

// Options describe the program.
type Options struct {
	Reaper *reaper.Reaper
	// Args is called before each start.
	Args func() []string
	Env  []string
	// LogFile takes the program's output. A file, unlike a pipe, never blocks it.
	LogFile string
	// Grace is the time between SIGTERM and SIGKILL.
	Grace time.Duration
	Log   *slog.Logger
}

// Status is what a Service knows of its program.
type Status struct {
	// PID is zero between two runs.
	PID int
	// Failure says how the last run ended, if nobody asked for that and no run has lasted for stableAfter since.
	Failure string
	// Failures counts such runs in a row.
	Failures int
}

// A Service is a program under supervision. Its methods may be called from any goroutine.
type Service struct {
	options Options
	restart chan syscall.Signal
	stop    context.CancelFunc
	done    chan struct{}

	mu     sync.Mutex
	status Status
}

// Start runs the program until Stop, with a growing pause after each failure.
func Start(options Options) *Service {
	ctx, stop := context.WithCancel(context.Background())
	s := &Service{options: options, restart: make(chan syscall.Signal, 1), stop: stop, done: make(chan struct{})}
	go s.loop(ctx)
	return s
}

func (s *Service) loop(ctx context.Context) {
	defer close(s.done)
	pauses := retry.Policy{First: firstPause, Max: maxPause, Jitter: 0.2}.Backoff()
	for ctx.Err() == nil {
		started := time.Now()
		err := s.run(ctx)
		if err == nil || time.Since(started) > stableAfter {
			pauses.Reset()
		}
		if err == nil {
			s.update(func(status *Status) { *status = Status{} })
			continue
		}
		pause := pauses.NextBackOff()
		s.options.Log.Warn("the program failed", "error", err, "pause", pause.Round(time.Millisecond))
		s.update(func(status *Status) { *status = Status{Failure: err.Error(), Failures: status.Failures + 1} })
		select {
		case <-time.After(pause):
		case <-s.restart:
		case <-ctx.Done():
		}
	}
}

// run returns nil only if the program was asked to stop.
func (s *Service) run(ctx context.Context) error {
	command := reaper.Command{Args: s.options.Args(), Env: s.options.Env}
	// On a full disk the program is better off without a log than not running.
	if output, err := os.OpenFile(s.options.LogFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
		defer output.Close()
		command.Files = [3]*os.File{nil, output, output}
	}
	child, err := s.options.Reaper.Start(command)
	if err != nil {
		return err
	}
	s.options.Log.Info("the program started", "pid", child.PID)
	s.update(func(status *Status) { status.PID = child.PID })
	for tick := time.Tick(stableAfter); ; {
		select {
		case <-child.Done():
			if code := child.Wait(); code > 128 {
				return fmt.Errorf("it ended on a signal: %v", syscall.Signal(code-128))
			}
			return fmt.Errorf("it ended with code %d: %s", child.Wait(), process.LastLine(s.options.LogFile))
		case <-tick:
			s.update(func(status *Status) { status.Failure, status.Failures = "", 0 })
			if err := process.RotateLog(s.options.LogFile); err != nil {
				s.options.Log.Warn("cannot rotate the program's log", "error", err)
			}
		case signal := <-s.restart:
			if signal == syscall.SIGKILL {
				child.Signal(signal)
				continue
			}
			s.end(child)
			return nil
		case <-ctx.Done():
			s.end(child)
			return nil
		}
	}
}

func (s *Service) end(child *reaper.Child) {
	child.Signal(syscall.SIGTERM)
	for kill, giveUp := time.After(s.options.Grace), time.After(2*s.options.Grace); ; {
		select {
		case <-child.Done():
			s.options.Log.Info("the program stopped", "code", child.Wait())
			return
		case signal := <-s.restart: // it is meant for this run, and not for the next
			if signal == syscall.SIGKILL {
				child.Signal(signal)
			}
		case <-kill:
			s.options.Log.Warn("the program did not stop in time; killing it")
			child.Signal(syscall.SIGKILL)
		case <-giveUp:
			s.options.Log.Warn("the program is still running after SIGKILL")
			return
		}
	}
}

func (s *Service) update(change func(*Status)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.status)
}

// Status returns the present state.
func (s *Service) Status() Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.status
}

// Restart has the program stopped and started again, and returns at once. With kill it ends as in a crash.
func (s *Service) Restart(kill bool) {
	signal := syscall.SIGTERM
	if kill {
		signal = syscall.SIGKILL
	}
	channel.TrySend(s.restart, signal) // it is dropped if another restart is under way
}

// Stop ends the program and waits for that.
func (s *Service) Stop() {
	s.stop()
	<-s.done
}
