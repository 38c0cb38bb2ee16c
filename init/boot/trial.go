//go:build linux

package boot

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/init/internal/update"
	"github.com/berth/berth/internal/sleep"
)

const (
	// earlyTime is what a trial gets until its own limit is known, which is on the data partition.
	earlyTime = 10 * time.Minute
	trialPoll = 2 * time.Second
	// trialStarts is how often the daemon may fail before a trial is given up. Its pauses add up to 15 seconds.
	trialStarts = 6
	// rejectTime bounds the writes of a trial that may have failed because a disk hangs.
	rejectTime = 30 * time.Second
)

var errOnTrial = errors.New("an update is on trial: wait until `system status` says that it was kept, or end it with `system rollback`")

// settle ends what the last boot left of an update, or starts this boot's trial. Early is the trial's first deadline.
func (m *machine) settle(ctx context.Context, early *time.Timer) error {
	trial, err := m.updater.Settle()
	switch {
	case err != nil:
		return err
	case trial == nil && m.onTrial.Load():
		return errors.New("no update to this root partition is pending, or it has already failed its trial boot")
	case trial == nil:
		m.board.update(func(f *facts) { f.update = m.updater.Outcome() })
		m.updater.KeepNodePrograms()
		go m.resume(ctx)
		return nil
	}
	m.onTrial.Store(true)
	early.Stop() // the copy takes as long as the data is large
	m.board.setState("Starting the trial")
	if err := trial.Protect(); err != nil {
		return err
	}
	if err := trial.UpgradePostgres(); err != nil {
		return err
	}
	m.updater.KeepNodePrograms()
	go func() {
		if err := m.safely(func() error { return m.judge(ctx, trial) }); ctx.Err() == nil && err != nil {
			m.undo(err)
		} else if err == nil {
			m.resume(ctx)
		}
	}()
	return nil
}

// judge keeps the root as soon as everything is back, or returns why it must go.
func (m *machine) judge(ctx context.Context, trial *update.Trial) error {
	limited, cancel := context.WithTimeout(ctx, trial.Timeout)
	defer cancel()
	for lacking := errors.New("the daemon does not answer"); ; {
		m.board.update(func(f *facts) { f.update = fmt.Sprintf("%s is on trial: %v.", trial.Title, lacking) })
		if !sleep.For(limited, trialPoll) {
			return fmt.Errorf("after %v, %w", trial.Timeout, lacking)
		}
		daemon := m.daemon.Load()
		if daemon == nil {
			continue
		}
		if status := daemon.Status(); status.Failures >= trialStarts {
			return fmt.Errorf("the daemon cannot start: %s", status.Failure)
		}
		if err := trial.Check(limited); err == nil {
			break
		} else if limited.Err() == nil {
			lacking = err
		}
	}
	m.verdict.Lock()
	defer m.verdict.Unlock()
	if m.undone || ctx.Err() != nil {
		return context.Canceled
	}
	if err := trial.Keep(); err != nil {
		return err
	}
	m.onTrial.Store(false)
	m.board.update(func(f *facts) { f.update = trial.Title + " was kept." })
	return nil
}

// undo restarts into the root from before, if this one is still on trial. It returns false if the root is kept.
func (m *machine) undo(cause error) bool {
	rejected := make(chan bool, 1)
	go func() {
		m.verdict.Lock()
		defer m.verdict.Unlock()
		due := m.onTrial.Load() && !m.undone
		if due {
			m.undone = true
			m.log.Warn("the update's trial boot has failed", "cause", cause)
		}
		// Without the note, the loader's own count still ends the trial.
		if note := m.reject.Load(); due && note != nil {
			if err := m.safely(func() error { return (*note)(cause.Error()) }); err != nil {
				m.log.Warn("cannot record that the trial boot failed", "error", err)
			}
		}
		rejected <- due
	}()
	select {
	case due := <-rejected:
		if !due {
			return m.onTrial.Load()
		}
	case <-time.After(rejectTime):
	}
	m.stop(way{reason: "the trial has failed, because " + cause.Error(), reboot: true})
	return true
}

// resume has the bidders that a drain suspended sell again, once the daemon is there.
func (m *machine) resume(ctx context.Context) {
	for m.safely(func() error { return m.updater.Resume(ctx) }) != nil && sleep.For(ctx, trialPoll) {
		continue
	}
}
