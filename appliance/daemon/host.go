//go:build linux

package daemon

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/hostalloc"
	"github.com/berth/berth/appliance/internal/hostload"
	"github.com/berth/berth/appliance/internal/preflight"
	"github.com/berth/berth/appliance/internal/reserve"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/appliance/internal/settings"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/netns"
)

const (
	// runDir holds the sockets. Their paths must be short, whatever the state directory's is.
	runDir = "/run/berth"
	// firstClusterUser is where clusters start in the appliance's block of user ids. PostgreSQL has the block's first.
	firstClusterUser             = 1024
	irohDialUser, irohListenUser = 1, 2
)

// host is what the appliance has of its machine.
type host struct {
	stamp  state.Stamp
	cgroup *process.Group
	// inherited is true if processes of a previous daemon were found. A daemon that fails then stops nothing.
	inherited bool
	// allocation has the user ids, addresses and ports that no other appliance on this machine uses.
	allocation hostalloc.Claim
	// listener is the control API's.
	listener net.Listener
	disk     reserve.Reserve
	clock    *safeclock.Clock
	fabric   *netns.Fabric
	load     hostload.History
}

// acquire locks the state directory, allocates a share of the machine and opens the control API's port. It touches no
// data and no process.
func (h *host) acquire(ctx context.Context, o Options, cfg *config.Config, services *services) error {
	if _, err := process.RootGroup(); err != nil {
		return err
	}
	if _, err := o.state().Check(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	unlock, err := o.state().Lock(ctx)
	if err != nil {
		return err
	}
	services.onStop(unlock)
	if stamp, _ := o.state().Stamp(); stamp.Restoring != "" {
		return fmt.Errorf("%s holds a restore that did not finish: run `berth appliance restore` again", o.StateDir)
	}
	if err := h.allocate(ctx, o, cfg); err != nil {
		return err
	}
	h.listener, err = preflight.ListenControl(cmp.Or(o.Listen, cfg.Listen, net.JoinHostPort("127.0.0.1", strconv.Itoa(h.allocation.Ports.First))))
	return err
}

// allocate needs the state directory's lock.
func (h *host) allocate(ctx context.Context, o Options, cfg *config.Config) error {
	root, err := process.RootGroup()
	if err != nil {
		return err
	}
	if h.stamp, err = readOrWriteStamp(o.state()); err != nil {
		return err
	}
	h.cgroup = root.Child(cgroupName(h.stamp.Appliance))
	h.inherited = h.cgroup.Populated()
	if err := preflight.CheckGroup(cfg, h.stamp); err != nil {
		return err
	}
	network, err := netns.ReadHost()
	if err != nil {
		return err
	}
	wanted := hostalloc.Claim{Appliance: h.stamp.Appliance, StateDir: o.StateDir, Range: cfg.Network.Range.Prefix, Ports: cfg.Network.Ports}
	h.allocation, err = hostalloc.Make(ctx, hostalloc.HostDir, wanted, network, func(other hostalloc.Claim) bool {
		stamp, err := state.Dir(other.StateDir).Stamp()
		moved := errors.Is(err, fs.ErrNotExist) || err == nil && stamp.Appliance != other.Appliance
		// Processes of a state directory that was removed under them keep their user ids.
		return moved && (other.Appliance == h.stamp.Appliance || !root.Child(cgroupName(other.Appliance)).Populated())
	})
	return err
}

// open reserves room on the disk, and sets up the clock and the clusters' network.
func (h *host) open(o Options, cfg *config.Config, services *services) (err error) {
	services.onStop(func() error { return errors.Join(h.cgroup.Remove(), os.RemoveAll(h.sockets())) })
	h.load.Dir, h.disk.Dir, h.disk.Log = o.StateDir, o.StateDir, o.Log
	h.clock = safeclock.New(h.clockFile())
	services.background(h.disk.Keep)
	if h.fabric, err = netns.OpenFabric(h.stamp.Appliance, h.allocation.Range, settings.Allowed(cfg), o.Log); err != nil {
		return fmt.Errorf("%w; `berth doctor` says what the host lacks", err)
	}
	services.onStop(h.fabric.Close)
	return nil
}

// udpPorts halves the appliance's ports, of which clusters use only the TCP ones.
func (h *host) udpPorts() (endpoints, guests netns.Ports) {
	first, count := h.allocation.Ports.First, h.allocation.Ports.Last-h.allocation.Ports.First+1
	return netns.Ports{First: first, Count: count - count/2}, netns.Ports{First: first + count - count/2, Count: count / 2}
}

func cgroupName(appliance string) string { return "berth-" + appliance }

// readOrWriteStamp gives a new state directory the id of a new appliance.
func readOrWriteStamp(dir state.Dir) (state.Stamp, error) {
	stamp, err := dir.Stamp()
	if !errors.Is(err, fs.ErrNotExist) {
		return stamp, err
	}
	if major, err := postgres.DataMajor(dir.Postgres()); major != 0 || err != nil {
		return stamp, fmt.Errorf("%s holds data but %s is missing: restore that file from a backup", dir, dir.StampFile())
	}
	var id [4]byte
	rand.Read(id[:])
	stamp = state.NewStamp(hex.EncodeToString(id[:]))
	return stamp, state.WriteJSON(dir.StampFile(), stamp)
}

func (h *host) sockets() string { return filepath.Join(runDir, h.stamp.Appliance) }

// clockFile is removed with the sockets, so after an orderly stop the next daemon trusts the system clock.
func (h *host) clockFile() string { return filepath.Join(h.sockets(), "clock.json") }
