//go:build linux

// Package power watches the power button and keeps the hardware watchdogs from firing.
package power

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/u-root/u-root/pkg/watchdog"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/fsutil"
)

const (
	watchdogTimeout = 60 // seconds
	keyPower        = 116
)

// A Monitor holds the devices open. Its methods may be called from any goroutine.
type Monitor struct {
	log     *slog.Logger
	pressed func()

	mu   sync.Mutex
	open map[string]bool
	// watchdogs has those that are fed. Its values are true of the kernel's own, which guards the trial of an update.
	watchdogs  map[*watchdog.Watchdog]bool
	noHardware bool
}

// New takes on the devices that are there, and calls pressed for each press of a power button.
func New(log *slog.Logger, pressed func()) *Monitor {
	m := &Monitor{log: log, pressed: pressed, open: map[string]bool{}, watchdogs: map[*watchdog.Watchdog]bool{}}
	for _, pattern := range []string{"/dev/input/event*", "/dev/watchdog*"} {
		nodes, _ := filepath.Glob(pattern)
		for _, node := range nodes {
			m.Add(node)
		}
	}
	return m
}

// Add takes on a new device node, if it is an input device or a watchdog.
func (m *Monitor) Add(node string) {
	var serve func(string) error
	switch {
	case strings.HasPrefix(node, "/dev/input/event"):
		serve = m.listen
	case strings.HasPrefix(node, "/dev/watchdog") && node != "/dev/watchdog": // which is watchdog0 again
		serve = m.feed
	default:
		return
	}
	if !m.mark(node, true) {
		return
	}
	go func() {
		defer m.mark(node, false)
		if err := serve(node); !errors.Is(err, unix.ENODEV) && !errors.Is(err, os.ErrClosed) {
			m.log.Warn("a device failed", "device", node, "error", err)
		}
	}()
}

// mark records whether a node is open, and reports whether that is news.
func (m *Monitor) mark(node string, open bool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	was := m.open[node]
	m.open[node] = open
	return was != open
}

// inputEvent is the kernel's struct input_event.
type inputEvent struct {
	Time       unix.Timeval
	Type, Code uint16
	Value      int32
}

func (m *Monitor) listen(node string) error {
	device, err := os.Open(node)
	if err != nil {
		return err
	}
	defer device.Close()
	for {
		var event inputEvent
		if err := binary.Read(device, binary.NativeEndian, &event); err != nil {
			return err
		}
		if event.Type == unix.EV_KEY && event.Code == keyPower && event.Value == 1 {
			m.pressed()
		}
	}
}

func (m *Monitor) feed(node string) error {
	dog, err := watchdog.Open(node)
	if err != nil {
		return err
	}
	m.mu.Lock()
	m.watchdogs[dog] = fsutil.Attribute("/sys/class/watchdog", filepath.Base(node), "identity") == "Software Watchdog"
	unwanted := m.noHardware
	m.mu.Unlock()
	if unwanted {
		m.DisarmHardware()
	}
	// u-root's SetTimeout hands the kernel nanoseconds. A device that refuses keeps its own time-out.
	_ = unix.IoctlSetPointerInt(int(dog.Fd()), unix.WDIOC_SETTIMEOUT, watchdogTimeout)
	timeout, _ := dog.Timeout()
	m.log.Info("the watchdog is armed", "device", node, "timeout", timeout)
	for {
		if err := dog.KeepAlive(); err != nil {
			return err
		}
		time.Sleep(max(timeout/6, 250*time.Millisecond))
	}
}

// Disarm stops the watchdogs, so that none starts a machine that was turned off.
func (m *Monitor) Disarm() { m.disarm(true) }

// DisarmHardware stops all but the kernel's own, and any that appear later.
func (m *Monitor) DisarmHardware() { m.disarm(false) }

func (m *Monitor) disarm(all bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.noHardware = true
	for dog, software := range m.watchdogs {
		if software && !all {
			continue
		}
		delete(m.watchdogs, dog)
		if err := dog.MagicClose(); err != nil {
			m.log.Warn("a watchdog did not stop", "error", err)
		} else {
			m.log.Info("a watchdog is off", "device", dog.Name())
		}
	}
}
