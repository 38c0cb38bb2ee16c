//go:build linux

// Package controlplanetest is a host for control planes in memory, for the controllers' unit tests. It works under testing/synctest.
//
// Each side effect is one of controllertest's steps. Processes, databases, records and secrets outlast a crash, as real ones do.
package controlplanetest

import (
	"cmp"
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/capacity"
	"github.com/berth/berth/appliance/internal/metrics"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/vault"
)

// Fake has the parts of a host that outlive a daemon.
type Fake struct {
	Machine *Machine
	Records *Records
	Vault   *Vault
	// FreeMemory is in bytes.
	FreeMemory atomic.Int64
	DiskFull   atomic.Bool

	config atomic.Pointer[config.Config]
}

// New returns a host with room for eight clusters. Its processes end with the test.
func New(t testing.TB, steps *controllertest.Steps) *Fake {
	f := &Fake{Machine: newMachine(t, steps), Records: NewRecords(steps), Vault: &Vault{steps: steps}}
	f.FreeMemory.Store(16 << 30)
	f.config.Store(config.Default())
	return f
}

// Configure changes the configuration.
func (f *Fake) Configure(edit func(*config.Config)) {
	next := *f.config.Load()
	edit(&next)
	f.config.Store(&next)
}

// Full implements the daemon's view of the disk.
func (f *Fake) Full() bool { return f.DiskFull.Load() }

// Host returns what a new daemon makes of it.
func (f *Fake) Host() *controlplane.Host {
	meter := capacity.NewMeter(capacity.Options{
		MaxClusters: 8, Config: f.config.Load, GroupRoom: func() int64 { return 0 },
		FreeMemory: func() (int64, error) { return f.FreeMemory.Load(), nil }, FreeDisk: func() (int64, error) { return 1 << 40, nil },
	})
	return &controlplane.Host{
		Runtime: f.Machine, Records: f.Records, Vault: f.Vault, Meter: meter, Queue: capacity.NewQueue(meter), Config: f.config.Load, DiskFull: f.Full,
		Range: netip.MustParsePrefix("10.0.0.0/16"), Metrics: metrics.New(nil, meter.Spares, nil),
		// A version's directory has that version as its name.
		Programs:  func(_ context.Context, version string) (string, error) { return version, nil },
		Addresses: records.Pool{Subnets: 8, Ports: config.PortRange{First: 7000, Last: 7099}, Usable: func(int) bool { return true }},
	}
}

// Vault implements vault.Vault.
type Vault struct {
	// Sealed makes every read fail.
	Sealed atomic.Bool

	steps   *controllertest.Steps
	secrets sync.Map
}

// Get implements vault.Vault.
func (v *Vault) Get(ctx context.Context, path string) ([]byte, error) {
	secret, found := v.secrets.Load(path)
	if err := v.Check(ctx); err != nil || !found {
		return nil, cmp.Or(err, vault.ErrNotFound)
	}
	return secret.([]byte), nil
}

// Create implements vault.Vault.
func (v *Vault) Create(ctx context.Context, path string, secret []byte) error {
	if _, found := v.secrets.Load(path); found {
		return vault.ErrExists
	}
	return v.Put(ctx, path, secret)
}

// Put implements vault.Vault.
func (v *Vault) Put(_ context.Context, path string, secret []byte) error {
	return v.steps.Do(func() error {
		v.secrets.Store(path, secret)
		return nil
	})
}

// Delete implements vault.Vault.
func (v *Vault) Delete(_ context.Context, path string) error {
	return v.steps.Do(func() error {
		v.secrets.Delete(path)
		return nil
	})
}

// Check implements vault.Vault.
func (v *Vault) Check(context.Context) error {
	if v.Sealed.Load() {
		return vault.ErrSealed
	}
	return nil
}

// Paths lists the secrets.
func (v *Vault) Paths() (paths []string) {
	for path := range v.secrets.Range {
		paths = append(paths, path.(string))
	}
	return paths
}
