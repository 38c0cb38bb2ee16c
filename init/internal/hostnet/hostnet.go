// Package hostnet runs the image's own network: links, addresses, routes, resolv.conf, mDNS and the clock.
//
// It leaves alone every link that it was not asked to make and that is not a card, and all whose names
// start with "bt", which are the daemon's.
package hostnet

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/netconfig"
)

// Options are fixed for a Manager's life.
type Options struct {
	// ResolvConf is the file to write. Its directory must be writable.
	ResolvConf string
	// BuildTime is the earliest that the clock can be.
	BuildTime time.Time
	// LoadModule, if set, is called with "bonding" or "8021q" before a link that needs it is made.
	LoadModule func(name string) error
	Log        *slog.Logger
}

// Settings are what first-boot data asks for.
type Settings struct {
	// Hostname is sent to DHCP servers and answered as HOSTNAME.local. The caller sets the kernel's.
	Hostname string
	// Network is nil for DHCPv4 and IPv6 autoconfiguration on every card.
	Network *netconfig.Config
	NTP     config.NTP
}

// Status is for the console.
type Status struct {
	// Addresses are those that another machine can use: IPv4 first, and none that is link-local.
	Addresses []netip.Addr
	// TimeSource is the server that last gave the time. It is empty if none has.
	TimeSource string
	// Problems are whole sentences, with the root cause first. One that follows from another is left out.
	Problems []string
}

// A Manager keeps the network as its Settings ask. Its methods may be called from any goroutine.
type Manager struct{}

// Start raises the clock to the build time and brings loopback up before it returns. It touches no card and asks no
// time server until the first Configure. The Manager runs until Close.
func Start(options Options) (*Manager, error) { return &Manager{}, nil }

// Configure replaces the settings and returns at once. What they share with the ones before is not disturbed.
func (m *Manager) Configure(settings Settings) {}

// KeepClock raises the clock to the time that is saved in file, and from then on saves it there, now and then
// and at Close. Call it when the data partition is mounted, before anything makes a certificate.
func (m *Manager) KeepClock(file string) error { return nil }

// WaitOnline returns when the current settings have given the machine an address. If ctx ends first, the error
// names the cause.
func (m *Manager) WaitOnline(ctx context.Context) error { return nil }

// WaitClock returns when a time server has answered, or at once if NTP is off. If ctx ends first, so does the wait.
func (m *Manager) WaitClock(ctx context.Context) error { return nil }

// Status returns the present state. It is cheap.
func (m *Manager) Status() Status { return Status{} }

// Close saves the time and stops the Manager. Addresses stay as they are.
func (m *Manager) Close() error { return nil }
