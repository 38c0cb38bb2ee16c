//go:build linux

package qemu

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/qemu/internal/qmp"
	"github.com/berth/berth/internal/sleep"
	"github.com/berth/berth/netns"
)

const (
	monitorTimeout = 5 * time.Second
	pollInterval   = 20 * time.Millisecond
	// exitGrace is the time that QEMU gets to write out its disk's tables.
	exitGrace = 5 * time.Second
)

var errNoMonitor = errors.New("an older Berth started it, without a QEMU monitor")

// A vm is one run of a guest's QEMU.
type vm struct {
	*process.Process
	namespace *netns.Namespace
	// noMonitor is set if an older Berth started it. Only signals reach it then, and frozen is set while SIGSTOP holds it.
	noMonitor, frozen bool
}

// withMonitor runs work in a session that ends with ctx. QEMU takes one session at a time.
func (v *vm) withMonitor(ctx context.Context, timeout time.Duration, work func(*qmp.Monitor) error) error {
	if v.noMonitor {
		return errNoMonitor
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var conn *net.UnixConn
	// A QEMU that has just started is not listening yet.
	for {
		err := v.namespace.Do(func() (err error) {
			conn, err = net.DialUnix("unix", nil, &net.UnixAddr{Name: "@" + monitorSocket})
			return err
		})
		if err == nil {
			break
		} else if !v.Alive() || !sleep.For(ctx, pollInterval) {
			return fmt.Errorf("connect to QEMU's monitor: %w", err)
		}
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	deadline, _ := ctx.Deadline()
	monitor, err := qmp.Open(conn, deadline)
	if err != nil {
		return err
	}
	defer monitor.Close()
	return work(monitor)
}

func (v *vm) run(commands ...string) error {
	return v.withMonitor(context.Background(), monitorTimeout, func(m *qmp.Monitor) (err error) {
		for _, command := range commands {
			err = errors.Join(err, m.Run(command))
		}
		return err
	})
}

func (v *vm) paused() (paused bool, err error) {
	if v.noMonitor {
		return v.frozen, nil
	}
	err = v.withMonitor(context.Background(), monitorTimeout, func(m *qmp.Monitor) error {
		state, err := m.State()
		// A guest may suspend itself, which is no business of the host's.
		paused = err == nil && state != "running" && state != "suspended"
		return err
	})
	return paused, err
}

func (v *vm) pause() error {
	if v.noMonitor {
		return v.freeze(true)
	}
	return v.run("stop")
}

// resume first cancels what is left of a save that was cut short.
func (v *vm) resume() error {
	if v.noMonitor {
		return v.freeze(false)
	}
	return v.run("migrate_cancel", "cont")
}

func (v *vm) freeze(frozen bool) error {
	signal := unix.SIGCONT
	if v.frozen = frozen; frozen {
		signal = unix.SIGSTOP
	}
	if !v.Alive() {
		return nil
	}
	return unix.Kill(v.PID, signal)
}

// shutDown presses the power button until the guest has turned itself off or ctx ends. A guest that is booting misses the first presses.
func (v *vm) shutDown(ctx context.Context) error {
	for v.Alive() && ctx.Err() == nil {
		_ = v.run("migrate_cancel", "cont", "system_powerdown") // it fails while a save winds down, and when QEMU has just gone
		select {
		case <-v.Done():
		case <-ctx.Done():
		case <-time.After(watchInterval):
		}
	}
	if v.Alive() {
		return errors.New("it did not turn itself off in time")
	}
	return nil
}

// powerOff ends QEMU. To the guest that is a power cut, but all that its disk has taken is written out.
func (v *vm) powerOff() error {
	if v.frozen {
		_ = v.freeze(false) // SIGKILL follows if this fails
	}
	return v.Stop(unix.SIGTERM, exitGrace)
}
