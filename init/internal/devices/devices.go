//go:build linux

// Package devices loads the kernel module for each device, by its modalias: for those that are there at the start,
// and for those that appear later.
package devices

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/u-root/u-root/pkg/kmodule"
	"golang.org/x/sys/unix"
)

// A Manager loads modules. Its methods may be called from any goroutine.
type Manager struct {
	log    *slog.Logger
	index  *index
	prober *kmodule.Prober
	events int
	// settled is closed before complete.
	settled, complete chan struct{}
}

// Open reads the list of modules and starts to queue the kernel's events for Run.
func Open(log *slog.Logger) (*Manager, error) {
	var system unix.Utsname
	if err := unix.Uname(&system); err != nil {
		return nil, fmt.Errorf("get the kernel's release: %w", err)
	}
	index, err := readIndex(os.DirFS(filepath.Join("/usr/lib/modules", unix.ByteSliceToString(system.Release[:]))))
	if err != nil {
		return nil, err
	}
	prober, err := kmodule.NewProber(kmodule.ProbeOpts{RootDir: "/"})
	if err != nil {
		return nil, err
	}
	events, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_KOBJECT_UEVENT)
	if err == nil {
		err = errors.Join(
			unix.SetsockoptInt(events, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20),
			unix.Bind(events, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1}))
	}
	if err != nil {
		return nil, fmt.Errorf("listen for new devices: %w", err)
	}
	return &Manager{log: log, index: index, prober: prober, events: events, settled: make(chan struct{}), complete: make(chan struct{})}, nil
}

// Load loads a module by its name.
func (m *Manager) Load(name string) error {
	var err error
	// Only the last result counts. What came before it was either optional, or fails it too.
	for _, module := range m.index.plan(canonical(name)) {
		err = m.prober.Probe(m.index.files[module], "")
	}
	if err != nil {
		return fmt.Errorf("load the kernel module %s: %w", name, err)
	}
	return nil
}

// Settled is closed when the devices that were there at the start have their drivers. Disks on USB may still follow.
func (m *Manager) Settled() <-chan struct{} { return m.settled }

// Complete is closed when the processor has its modules too, KVM's among them.
func (m *Manager) Complete() <-chan struct{} { return m.complete }

// Run loads drivers for as long as the process lives. It loads one at a time, so that cards and disks get the same
// names at every boot. It calls added with the path of each new device node.
func (m *Manager) Run(added func(node string)) error {
	// The processor's modules come last, since only the daemon waits for them.
	m.scan(func(bus string) bool { return bus != "cpu" })
	err := m.follow(unix.MSG_DONTWAIT, added)
	close(m.settled)
	m.scan(func(bus string) bool { return bus == "cpu" })
	close(m.complete)
	if !errors.Is(err, unix.EAGAIN) {
		return err
	}
	return m.follow(0, added)
}

func (m *Manager) scan(wanted func(bus string) bool) {
	buses, _ := os.ReadDir("/sys/bus")
	for _, bus := range buses {
		if !wanted(bus.Name()) {
			continue
		}
		dir := filepath.Join("/sys/bus", bus.Name(), "devices")
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			// Not every device has a file named modalias: a processor has none.
			event, _ := os.ReadFile(filepath.Join(dir, entry.Name(), "uevent"))
			for line := range strings.Lines(string(event)) {
				if modalias, ok := strings.CutPrefix(line, "MODALIAS="); ok {
					m.loadFor(strings.TrimSpace(modalias))
				}
			}
		}
	}
}

func (m *Manager) follow(flags int, added func(node string)) error {
	buffer := make([]byte, 8192)
	for {
		n, _, err := unix.Recvfrom(m.events, buffer, flags)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case errors.Is(err, unix.ENOBUFS): // events were lost
			m.scan(func(string) bool { return true })
			continue
		case err != nil:
			return fmt.Errorf("read the kernel's device events: %w", err)
		}
		fields := strings.Split(string(buffer[:n]), "\x00")
		if !slices.Contains(fields, "ACTION=add") {
			continue
		}
		for _, field := range fields {
			switch key, value, _ := strings.Cut(field, "="); key {
			case "MODALIAS":
				m.loadFor(strings.TrimSpace(value))
			case "DEVNAME":
				added("/dev/" + value)
			}
		}
	}
}

func (m *Manager) loadFor(modalias string) {
	for _, module := range m.index.resolve(modalias) {
		// An alias can be wider than what its driver supports.
		if err := m.Load(module); err != nil && !errors.Is(err, unix.ENODEV) {
			m.log.Info("a driver did not load", "error", err)
		}
	}
}
