//go:build linux

// Package daemon is `berth serve`. It constructs Berth's parts, starts them in order, and stops them in the reverse order.
//
// The order is in start. What a part decides is in that part's package, under appliance/internal.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/access"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/deps"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/appliance/internal/links"
	"github.com/berth/berth/appliance/internal/localmarkets"
	"github.com/berth/berth/appliance/internal/logtail"
	"github.com/berth/berth/appliance/internal/preflight"
	"github.com/berth/berth/appliance/internal/settings"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/appliance/internal/stores"
	"github.com/berth/berth/components/controlapi"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/components/programs"
)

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

// Programs returns what finds and fetches the programs that the daemon runs.
func (o Options) Programs() deps.Installer {
	return deps.Installer{Cache: programs.Cache(o.CacheDir), State: o.state()}
}

// daemon holds the parts that have been made, in the order of their start.
type daemon struct {
	Options
	services services
	logTail  logtail.Tail
	// config is the configuration in force.
	config      atomic.Pointer[config.Config]
	host        host
	stores      *stores.Stores
	links       *links.Links
	markets     *localmarkets.Services
	iroh        *iroh.Host
	access      *access.Access
	control     *controlapi.Server
	controllers controllers
	handlers    handlers
}

// Serve runs the daemon until ctx ends or a service fails. Then it stops all that it started, and keeps the data.
func Serve(ctx context.Context, options Options) error {
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	d := &daemon{Options: options}
	d.Log = slog.New(slog.NewMultiHandler(d.Log.Handler(), slog.NewTextHandler(&d.logTail, nil)))
	d.services.fail, d.services.log = fail, d.Log

	err := d.start(running)
	if err == nil {
		d.Log.Info("Berth is ready", "version", d.Version, "listen", d.host.listener.Addr().String(), "kubeconfig", d.state().AdminKubeconfig())
		<-running.Done()
	}
	if ctx.Err() != nil {
		d.Log.Info("stopping")
		err = nil
	} else if running.Err() != nil {
		err = context.Cause(running)
	} else if _, unsaved := os.Stat(d.state().Config()); d.ConfigFile == "" && unsaved == nil && d.host.cgroup != nil {
		err = fmt.Errorf("%w (the configuration is %s; --config replaces it)", err, d.state().Config())
	}
	if err != nil && d.host.inherited {
		d.Log.Warn("leaving the previous daemon's processes for the next one to adopt")
		return err
	}
	return errors.Join(err, d.services.stop())
}

func (d *daemon) start(ctx context.Context) error {
	startedAt := time.Now()
	// Every step that can refuse to start comes before the first that touches data or a surviving process.
	doc, err := settings.Load(d.ConfigFile, d.state())
	if err != nil {
		return err
	}
	cfg := doc.Config
	if err := preflight.CheckStart(cfg, d.Programs()); err != nil {
		return err
	}
	d.config.Store(cfg)
	if os.Geteuid() != 0 {
		return errors.New("serve needs root, for namespaces, cgroups and user ids: run it with sudo")
	}
	syscall.Umask(0o022)
	if err := d.host.acquire(ctx, d.Options, cfg, &d.services); err != nil {
		return err
	}
	postgres, err := d.Programs().InstallPostgres(ctx, cfg, d.Progress)
	if err != nil {
		return err
	}
	// An update may bring another default version. The clusters that exist must not wait for that, so the first that needs it fetches it.
	if !d.host.stamp.Provisioned || cfg.Kubernetes.Version != kubeversion.Default || cfg.Kubernetes.Paths[kubeversion.Default] != "" {
		if _, err := d.Programs().InstallKubernetes(ctx, cfg, cfg.Kubernetes.Version, d.Progress); err != nil {
			return err
		}
	}
	routeLibraryLogs(d.Log)

	// Each part uses only those above it.
	if err := d.host.open(d.Options, cfg, &d.services); err != nil {
		return err
	}
	if err := d.openStores(ctx, postgres); err != nil {
		return err
	}
	for _, step := range []func(context.Context) error{d.openLinks, d.openIroh, d.startControlAPI, d.joinGroup, d.startControllers} {
		if err := step(ctx); err != nil {
			return err
		}
	}

	// The routes open once the configured objects exist and each cluster has been reconciled.
	applier := d.newApplier()
	if err := errors.Join(applier.Start(ctx, doc), d.controllers.clusters.controller.SyncAll(ctx)); err != nil {
		return err
	}
	d.handlers = d.newHandlers(applier, startedAt)
	d.services.started.Store(true)
	d.services.background(d.host.load.Keep)
	d.services.background(func(ctx context.Context) { d.host.clock.Keep(ctx, d.host.clockFile(), d.Log, d.refresh) })
	d.services.background(func(ctx context.Context) { d.host.fabric.Keep(ctx, d.refresh) })
	return nil
}

func (d *daemon) openStores(ctx context.Context, postgres programs.Installation) (err error) {
	d.stores, err = stores.Open(ctx, stores.Options{
		Config: d.config.Load(), State: d.state(), Stamp: &d.host.stamp, Sockets: d.host.sockets(),
		Programs: postgres, User: d.host.allocation.FirstUser, Cgroup: d.host.cgroup.Child("postgres"),
		Clock: d.host.clock, Log: d.Log, OnStop: d.services.onStop,
	})
	return err
}

func (d *daemon) openLinks(ctx context.Context) error {
	d.links = &links.Links{
		Appliance: d.host.stamp.Appliance, Config: d.config.Load, Vault: d.stores.Vault, Network: d.host.fabric,
		Fronts: ingress.NewFronts(d.stores.Vault, d.Log), Log: d.Log,
	}
	// Each needs the other: the link relays for the markets' other machines, whose invitations name the link.
	d.markets = &localmarkets.Services{
		Appliance: d.host.stamp.Appliance, Vault: d.stores.Vault, Postgres: d.stores.Postgres, Fronts: d.links.Fronts, Link: d.links.Node,
		Changed: d.controllers.market.networkQueue.Enqueue, Log: d.Log,
	}
	d.links.Invited = d.markets.HasMember
	d.services.onStop(d.links.Close)
	return d.links.Open(ctx)
}

func (d *daemon) openIroh(context.Context) (err error) {
	h := &d.host
	ports, _ := h.udpPorts()
	d.iroh, err = iroh.Open(iroh.Options{
		Program: func(ctx context.Context) (string, error) {
			return programs.Cache(d.CacheDir).Dumbpipe(ctx, d.config.Load().Market.Dumbpipe, nil)
		},
		Fabric: h.fabric, Group: h.cgroup.Child("iroh"), Ports: ports, Log: d.Log,
		DialUser: h.allocation.FirstUser + irohDialUser, ListenUser: h.allocation.FirstUser + irohListenUser,
	})
	if err == nil {
		d.services.onStop(d.iroh.Close)
	}
	return err
}

func (d *daemon) newApplier() *settings.Applier {
	return &settings.Applier{
		Current: &d.config, StartupFile: d.ConfigFile, State: d.state(), Fence: d.host.fabric, Links: d.links, Changed: d.refresh, Log: d.Log,
		Objects: settings.Objects{Client: d.controllers.objects, Vault: d.stores.Vault, Market: &d.controllers.market},
		Preflight: preflight.Checker{
			Running: d.config.Load, Stamp: d.host.stamp, ControlPort: d.access.Control.Port, Network: d.host.fabric,
			Programs: d.Programs(), Stores: d.stores, Links: d.links, IdentityPath: controlplane.IdentityPath,
		},
	}
}

// refresh is called after a change of the configuration, the host's addresses or the clock.
func (d *daemon) refresh() {
	d.control.Renew()
	d.controllers.clusters.spares.Enqueue()
	d.controllers.clusters.controller.EnqueueAll()
	d.controllers.nodes.Instances.EnqueueAll()
}
