//go:build linux

package boot

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/channel"
)

const (
	// downDeadline ends a shutdown that hangs, on a dead disk for one.
	downDeadline = 6 * time.Minute
	sshGrace     = 5 * time.Second
	strayGrace   = 15 * time.Second
)

// A way is a request to take the machine down.
type way struct {
	reason string
	reboot bool
	// last, if set, runs once the data is unmounted.
	last func() error
}

// stop returns at once. The first request wins.
func (m *machine) stop(w way) { channel.TrySend(m.down, w) }

// shutDown is the only way down once prepare has succeeded. It waits until started is closed, so that nothing starts behind its back.
func (m *machine) shutDown(w way, started <-chan struct{}) {
	command, doing := unix.LINUX_REBOOT_CMD_POWER_OFF, "Turning off"
	if w.reboot {
		command, doing = unix.LINUX_REBOOT_CMD_RESTART, "Restarting"
	}
	say := func(text string) { m.board.update(func(f *facts) { f.stopping = doing + ": " + text }) }
	m.log.Info("the machine is going down", "reason", w.reason, "reboot", w.reboot)
	say(w.reason)
	m.console.Flush()

	done := make(chan error, 1)
	go func() {
		<-started
		done <- m.safely(func() error { return m.stopAll(w) })
	}()
	select {
	case err := <-done:
		if err != nil {
			say(err.Error())
		} else {
			say("everything has stopped, and the data is safe")
		}
	case <-time.After(downDeadline):
		say("something did not stop in time")
	}
	m.console.Flush()
	if !w.reboot {
		m.power.Disarm()
	}
	err := unix.Reboot(command)
	_ = os.WriteFile("/dev/kmsg", fmt.Appendf(nil, "<2>Berth has stopped, but the machine stays on: %v\n", err), 0)
	for {
		time.Sleep(time.Hour)
	}
}

func (m *machine) stopAll(w way) error {
	if daemon := m.daemon.Load(); daemon != nil {
		daemon.Stop()
	}
	if m.ssh != nil {
		m.ssh.Close(sshGrace)
	}
	// What is left are commands, and control planes whose daemon crashed.
	for _, signal := range []unix.Signal{unix.SIGTERM, unix.SIGKILL} {
		_ = unix.Kill(-1, signal) // it fails if there is nobody
		for start := time.Now(); !m.reaper.Childless() && time.Since(start) < strayGrace; {
			time.Sleep(20 * time.Millisecond)
		}
	}
	// An installation ends with its command. The lock is never given back.
	m.disks.Lock()
	if err := m.net.Close(); err != nil {
		m.log.Warn("cannot save the current time to disk", "error", err)
	}
	if err := witness().End(); err != nil {
		m.log.Warn("cannot record the shutdown", "error", err)
	}
	m.log.Info("everything has stopped", "uptime", uptime())
	m.book.Detach()
	unix.Sync()
	if m.store == nil {
		return nil
	}
	if err := m.store.Close(); err != nil || w.last == nil {
		return err
	}
	return w.last()
}
