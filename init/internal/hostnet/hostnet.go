// Package hostnet runs the image's own network: links, addresses, routes, resolv.conf, mDNS and the clock.
//
// It leaves alone every link that it was not asked to make and that is not a card, and all whose names
// start with "bt", which are the daemon's.
package hostnet

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/init/internal/hostnet/internal/clock"
	"github.com/berth/berth/internal/channel"
)

// Options are fixed for a Manager's life.
type Options struct {
	// ResolvConf is the file to write. Its directory must be writable.
	ResolvConf string
	// BuildTime is the earliest that the clock can be.
	BuildTime time.Time
	// LoadModule, if set, is called with "bonding", "bridge" or "8021q" before a link that needs it is made.
	LoadModule func(name string) error
	Log        *slog.Logger
}

// Settings are what first-boot data asks for.
type Settings struct {
	// Hostname is sent to DHCP servers and answered as HOSTNAME.local. The caller sets the kernel's.
	Hostname string
	// Network is nil for DHCP and IPv6 autoconfiguration on every card.
	Network *netconfig.Config
	NTP     config.NTP
}

// Status is for the console.
type Status struct {
	// Addresses are those that another machine can use: IPv4 first, and none that is link-local.
	Addresses []netip.Addr
	// NameTaken means that HOSTNAME.local leads to another machine.
	NameTaken bool
	// TimeSource is the server that last gave the time. It is empty if none has.
	TimeSource string
	// Problems are whole sentences, with the root cause first. One that follows from another is left out.
	Problems []string
}

// settleTime is how long cards get to appear and to find their cables before their absence is a problem.
const settleTime = 10 * time.Second

// A Manager keeps the network as its Settings ask. Its methods may be called from any goroutine.
type Manager struct {
	clock   *clock.Keeper
	wake    chan struct{}
	stop    context.CancelFunc
	running sync.WaitGroup

	mu       sync.Mutex
	settings *Settings // nil before the first Configure
	settled  time.Time
	seen     report
	updated  chan struct{} // closed and replaced with each report
}

// Start raises the clock to the build time and brings loopback up before it returns. It touches no card and asks no
// time server until the first Configure. The Manager runs until Close.
func Start(options Options) (*Manager, error) { return start(options, clock.System{}) }

func start(options Options, system clock.Clock) (*Manager, error) {
	keeper, err := clock.New(system, options.BuildTime, options.Log)
	if err != nil {
		return nil, err
	}
	loopback, err := netlink.LinkByName("lo")
	if err == nil {
		err = netlink.LinkSetUp(loopback)
	}
	if err != nil {
		return nil, fmt.Errorf("bring loopback up: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	m := &Manager{clock: keeper, wake: make(chan struct{}, 1), stop: stop, updated: make(chan struct{})}
	kernel, err := watchKernel(m.enqueue)
	if err != nil {
		stop()
		return nil, err
	}
	r := &reconciler{Options: options, kernel: kernel, changed: m.enqueue, made: map[string]netlink.Link{}, ports: map[int]*port{}}
	m.running.Go(func() { kernel.run(ctx) })
	m.running.Go(func() { keeper.Run(ctx) })
	m.running.Go(func() { m.run(ctx, r) })
	return m, nil
}

func (m *Manager) enqueue() { channel.Notify(m.wake) }

func (m *Manager) run(ctx context.Context, r *reconciler) {
	defer r.stop()
	var again <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-m.wake:
		case <-again:
		}
		m.mu.Lock()
		settings := m.settings
		m.mu.Unlock()
		if settings == nil {
			continue
		}
		seen, err := r.reconcile(ctx, settings)
		if err != nil {
			r.Log.Warn("the links could not be listed", "error", err)
			again = time.After(time.Second)
			continue
		}
		// This retries what failed, and drops what has expired.
		again = time.After(30 * time.Second)
		m.clock.Use(seen.timeServers)
		m.mu.Lock()
		m.seen = seen
		close(m.updated)
		m.updated = make(chan struct{})
		m.mu.Unlock()
	}
}

// Configure replaces the settings and returns at once. What they share with the ones before is not disturbed.
func (m *Manager) Configure(settings Settings) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.settings == nil {
		m.settled = time.Now().Add(settleTime)
	}
	m.settings = &settings
	m.enqueue()
}

// KeepClock raises the clock to the time that is saved in file, and from then on saves it there, now and then
// and at Close. Call it when the data partition is mounted, before anything makes a certificate.
func (m *Manager) KeepClock(file string) error { return m.clock.Keep(file) }

// WaitOnline returns when the current settings have given the machine an address. If ctx ends first, the error
// names the cause.
func (m *Manager) WaitOnline(ctx context.Context) error {
	for {
		m.mu.Lock()
		seen, current, updated := m.seen, m.seen.settings == m.settings, m.updated
		m.mu.Unlock()
		if current && len(seen.addresses) > 0 {
			return nil
		}
		select {
		case <-updated:
		case <-ctx.Done():
			if len(seen.problems) == 0 {
				return errors.New("the machine has no address yet")
			}
			return errors.New(strings.TrimSuffix(seen.problems[0], "."))
		}
	}
}

// WaitClock returns when a time server has answered, or at once if NTP is off. If ctx ends first, so does the wait.
func (m *Manager) WaitClock(ctx context.Context) error {
	m.mu.Lock()
	off := m.settings != nil && m.settings.NTP.Off()
	m.mu.Unlock()
	if off {
		return nil
	}
	select {
	case <-m.clock.Synced():
		return nil
	case <-ctx.Done():
		return fmt.Errorf("wait for a time server: %w", ctx.Err())
	}
}

// Status returns the present state. It is cheap.
func (m *Manager) Status() Status {
	source, failure := m.clock.Status()
	m.mu.Lock()
	defer m.mu.Unlock()
	status := Status{Addresses: slices.Clone(m.seen.addresses), NameTaken: m.seen.nameTaken, TimeSource: source}
	if time.Now().After(m.settled) {
		status.Problems = slices.Clone(m.seen.problems)
	}
	if failure != nil && len(m.seen.problems) == 0 {
		status.Problems = append(status.Problems, fmt.Sprintf(
			"No time server answers (%v), so the clock may be wrong. Name a server under ntp: in user-data, or set enabled: false there.", failure))
	}
	return status
}

// Close saves the time and stops the Manager. Addresses stay as they are.
func (m *Manager) Close() error {
	m.stop()
	m.running.Wait()
	return m.clock.Save()
}
