//go:build linux

// Package daemon is `berth serve`. It is the one place where the components are wired together.
package daemon

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/cluster"
	"github.com/berth/berth/appliance/internal/endpoint"
	"github.com/berth/berth/appliance/internal/gateway"
	"github.com/berth/berth/appliance/internal/grants"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/hostalloc"
	"github.com/berth/berth/appliance/internal/hostload"
	"github.com/berth/berth/appliance/internal/logtail"
	"github.com/berth/berth/appliance/internal/nodes"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/reserve"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/appliance/internal/trade"
	"github.com/berth/berth/components/controlapi"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/netns"
)

// runDir holds the sockets. Their paths must be short, whatever the state directory's is.
const runDir = "/run/berth"

// Options are what the command line says.
type Options struct {
	// StateDir and CacheDir are absolute.
	StateDir, CacheDir string
	// ConfigFile replaces the configuration that the state directory remembers.
	ConfigFile string
	// Listen and Spares, if set, override the configuration's.
	Listen  string
	Spares  *int
	Version string
	Log     *slog.Logger
	// Progress is told of downloads.
	Progress func(step string, done, total int64)
}

func (o Options) state() state.Dir { return state.Dir(o.StateDir) }

// readableStamp also refuses a directory that cannot hold the state.
func (o Options) readableStamp() (state.Stamp, error) {
	stamp, err := o.state().Stamp()
	switch {
	case strings.HasPrefix(o.StateDir, "/usr/"):
		// Members see the host's /usr, with its permissions, in place of their own directories.
		err = fmt.Errorf("members cannot reach a state directory under /usr: name another with --state-dir, such as %s", state.DefaultDir)
	case errors.Is(err, syscall.ENOTDIR):
		err = fmt.Errorf("%s is not a directory: name one with --state-dir", o.StateDir)
	}
	return stamp, err
}

type daemon struct {
	Options
	startedAt time.Time
	// cfg is the configuration in force. Only settings that can change live ever differ from those of the start.
	cfg      atomic.Pointer[config.Config]
	applying sync.Mutex
	// started is set once every field below is, and the clusters have had their first pass.
	started atomic.Bool
	// undo holds the steps of a shutdown, which run last first.
	undo []func() error
	// fail ends the daemon, for a service that cannot go on.
	fail context.CancelCauseFunc
	// describers each add one part's checks and alerts to the status.
	describers []func(context.Context, *api.Status)
	// inherited is true if processes of a previous daemon were found. A start that fails then undoes nothing.
	inherited bool

	stamp    state.Stamp
	claim    hostalloc.Claim
	group    *process.Group
	clock    *safeclock.Clock
	disk     reserve.Reserve
	listener net.Listener
	fabric   *netns.Fabric
	postgres *postgres.Server
	// database is the appliance's own. common has the records and the vault, and is the same unless there is a group.
	database, common *postgres.Pool
	stores           []ownStore
	peers            *ha.Group
	records          *records.Records
	vault            vault.Vault
	ca               *pki.Pair
	control          *controlapi.Server
	objects          client.Client
	cache            client.Reader
	clusters         *cluster.Reconciler

	links     links
	endpoints endpoint.Sources
	grants    *grants.Store
	market    *trade.Market
	downloads *downloads.Downloads
	nodes     *nodes.Manager
	gateways  *gateway.Reconciler

	// load and logTail are for the operator's console.
	load    hostload.History
	logTail logtail.Tail
}

// Serve runs the daemon until ctx ends. Then it stops all that it started, and keeps the data.
func Serve(ctx context.Context, options Options) error {
	d := &daemon{Options: options, startedAt: time.Now()}
	d.load.Dir, d.Log = d.StateDir, slog.New(slog.NewMultiHandler(d.Log.Handler(), slog.NewTextHandler(&d.logTail, nil)))
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	d.fail = fail
	err := d.start(running)
	if err == nil {
		d.Log.Info("Berth is ready", "version", d.Version, "listen", d.listener.Addr().String(), "kubeconfig", d.state().AdminKubeconfig())
		<-running.Done()
	}
	if ctx.Err() != nil {
		d.Log.Info("stopping")
		err = nil
	} else if running.Err() != nil {
		err = context.Cause(running)
	} else if _, unsaved := os.Stat(d.state().Config()); d.ConfigFile == "" && unsaved == nil && d.group != nil {
		err = fmt.Errorf("%w (the configuration is %s; --config replaces it)", err, d.state().Config())
	}
	if err != nil && d.inherited {
		d.Log.Warn("leaving the previous daemon's processes for the next one to adopt")
		return err
	}
	d.started.Store(false)
	for _, step := range slices.Backward(d.undo) {
		err = errors.Join(err, step())
	}
	return err
}

func (d *daemon) onStop(step func() error) { d.undo = append(d.undo, step) }

// background runs a duty until the shutdown reaches it.
func (d *daemon) background(duty func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { duty(ctx) })
	d.onStop(func() error {
		cancel()
		running.Wait()
		return nil
	})
}

// essential runs a service until the shutdown reaches it. If it returns before that, the daemon stops with an error, so
// that its supervisor starts a new one and nobody relies on a daemon that does nothing.
func (d *daemon) essential(name string, service func(context.Context) error) {
	d.background(func(ctx context.Context) {
		if err := service(ctx); ctx.Err() == nil {
			d.started.Store(false)
			d.fail(fmt.Errorf("%s stopped: %w", name, cmp.Or(err, errors.New("no reason was given"))))
		} else if err != nil {
			d.Log.Warn("a service did not stop cleanly", "service", name, "err", err)
		}
	})
}

// start takes every step that can refuse before the first that touches data or a surviving process.
func (d *daemon) start(ctx context.Context) error {
	doc, err := d.loadDocument()
	if err != nil {
		return err
	}
	cfg := doc.Config
	if err := errors.Join(checkLinks(cfg.Links), checkSharedPort(cfg.SharedPort), checkBind(cfg), d.checkDownloads(cfg)); err != nil {
		return err
	}
	d.cfg.Store(cfg)
	if os.Geteuid() != 0 {
		return errors.New("serve needs root, for namespaces, cgroups and user ids: run it with sudo")
	}
	syscall.Umask(0o022)
	if err := d.takeHost(ctx); err != nil {
		return err
	}
	installation, err := d.install(ctx, cfg, cfg.Kubernetes.Version)
	if err != nil {
		return err
	}
	routeLibraryLogs(d.Log)
	d.onStop(func() error { return errors.Join(d.group.Remove(), os.RemoveAll(d.sockets())) })
	d.disk.Dir, d.disk.Log, d.clock = d.StateDir, d.Log, safeclock.New(d.clockFile())
	d.background(d.disk.Keep)
	for _, step := range []func(context.Context) error{
		d.openFabric,
		func(ctx context.Context) error { return d.openPostgres(ctx, installation.Postgres) },
		d.openRecords, d.openLinks, d.openControlAPI, d.joinGroup, d.startReconcilers,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	if err := errors.Join(d.saveConfig(ctx, doc), d.createConfigured(ctx, cfg), d.clusters.Settle(ctx)); err != nil {
		return err
	}
	d.started.Store(true)
	d.background(d.load.Keep)
	d.background(func(ctx context.Context) { d.clock.Keep(ctx, d.clockFile(), d.Log, d.refresh) })
	d.background(func(ctx context.Context) { d.fabric.Keep(ctx, d.refresh) })
	return nil
}

// takeHost takes the state directory, a share of the host and the control API's port.
func (d *daemon) takeHost(ctx context.Context) error {
	root, err := process.RootGroup()
	if err != nil {
		return err
	}
	if _, err := d.readableStamp(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	unlock, err := d.state().Lock(ctx)
	if err != nil {
		return err
	}
	d.onStop(unlock)
	if err := d.readStamp(); err != nil {
		return err
	}
	d.group = root.Child(groupName(d.stamp.Appliance))
	d.inherited = d.group.Populated()
	if err := d.checkGroup(d.cfg.Load()); err != nil {
		return err
	}
	host, err := netns.ReadHost()
	if err != nil {
		return err
	}
	network := d.cfg.Load().Network
	wanted := hostalloc.Claim{Appliance: d.stamp.Appliance, StateDir: d.StateDir, Range: network.Range.Prefix, Ports: network.Ports}
	d.claim, err = hostalloc.Make(ctx, hostalloc.HostDir, wanted, host, func(claim hostalloc.Claim) bool {
		stamp, err := state.Dir(claim.StateDir).Stamp()
		moved := errors.Is(err, fs.ErrNotExist) || err == nil && stamp.Appliance != claim.Appliance
		// Processes of a state directory that was removed under them keep their user ids.
		return moved && (claim.Appliance == d.stamp.Appliance || !root.Child(groupName(claim.Appliance)).Populated())
	})
	if err != nil {
		return err
	}
	d.listener, err = listenControl(d.listenAddress())
	return err
}

func groupName(appliance string) string { return "berth-" + appliance }

func (d *daemon) readStamp() (err error) {
	if d.stamp, err = d.state().Stamp(); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if major, err := postgres.DataMajor(d.state().Postgres()); major != 0 || err != nil {
		return fmt.Errorf("%s holds data but %s is missing: restore that file from a backup", d.StateDir, d.state().StampFile())
	}
	var id [4]byte
	rand.Read(id[:])
	d.stamp = state.NewStamp(hex.EncodeToString(id[:]))
	return writeJSON(d.state().StampFile(), d.stamp)
}

func (d *daemon) sockets() string { return filepath.Join(runDir, d.stamp.Appliance) }

// clockFile goes with the sockets, so a daemon that was stopped in good order believes the clock as it finds it.
func (d *daemon) clockFile() string { return filepath.Join(d.sockets(), "clock.json") }

func (d *daemon) openFabric(context.Context) (err error) {
	if d.fabric, err = netns.OpenFabric(d.stamp.Appliance, d.claim.Range, allowed(d.cfg.Load()), d.Log); err != nil {
		return fmt.Errorf("%w; `berth doctor` says what the host lacks", err)
	}
	d.onStop(d.fabric.Close)
	return nil
}

// kubernetes returns the directory of a version's programs, and fetches them if need be.
func (d *daemon) kubernetes(ctx context.Context, version string, report programs.Progress) (string, error) {
	return d.kubernetesSource(d.cfg.Load()).Install(ctx, version, report)
}

// refresh follows a change of the configuration, the host's addresses or the clock.
func (d *daemon) refresh() {
	d.control.Renew()
	d.clusters.Refresh()
	d.nodes.Refresh()
}
