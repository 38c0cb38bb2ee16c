//go:build linux

package daemon

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"os"
	"runtime"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/console"
	ingresses "github.com/berth/berth/appliance/internal/controller/ingress"
	"github.com/berth/berth/appliance/internal/controller/marketnetwork"
	"github.com/berth/berth/appliance/internal/endpoint"
	"github.com/berth/berth/appliance/internal/gateway"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/grants"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/httpapi"
	"github.com/berth/berth/appliance/internal/links"
	"github.com/berth/berth/appliance/internal/nodes"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/sshgateway"
	"github.com/berth/berth/appliance/internal/trade"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/qemu"
)

// controllers holds the controllers, and what several of them share.
type controllers struct {
	// group is nil for an appliance that stands alone.
	group *ha.Group
	// ingresses is nil without a shared port.
	ingresses *ingresses.Controller
	// objects asks the control API, and cache answers from the controllers' watches.
	objects   client.Client
	cache     client.Reader
	downloads *downloads.Downloads
	guests    links.GuestDialer
	endpoints endpoint.Sources
	grants    *grants.Store
	market    *trade.Market
	nodes     *nodes.Nodes
	clusters  clusters
	gateways  *gateway.Reconciler
}

func (d *daemon) joinGroup(ctx context.Context) error {
	if d.config.Load().Group.Name == "" {
		return nil
	}
	pool, err := d.stores.OpenLeaseDatabase(ctx)
	if err != nil {
		return err
	}
	d.controllers.group, err = ha.Join(ctx, ha.Options{
		DB: pool, Appliance: d.host.stamp.Appliance, Log: d.Log,
		Self: func() ha.Self {
			cfg, address := d.config.Load(), d.access.GroupAddress()
			return ha.Self{
				Address: address, Names: append(d.access.Names(), address),
				Room: roomForClusters(d.StateDir, cfg.Limits), Most: int64(ptr.Deref(cfg.Group.MaxClusters, math.MaxInt32)),
			}
		},
		Changed: func() {
			if d.services.started.Load() {
				d.controllers.clusters.refresh()
			}
		},
	})
	if err == nil {
		d.services.background(d.controllers.group.Keep)
	}
	return err
}

func (d *daemon) startControllers(ctx context.Context) error {
	c, loopback := &d.controllers, d.control.Loopback
	loopback.QPS = -1
	mgr, err := manager.New(loopback, manager.Options{
		Scheme: api.NewScheme(), Metrics: metricsserver.Options{BindAddress: "0"}, Logger: logr.FromSlogHandler(libraryHandler{d.Log.Handler()}),
	})
	if err == nil {
		c.objects, err = client.New(loopback, client.Options{Scheme: mgr.GetScheme(), Mapper: mgr.GetRESTMapper(), HTTPClient: mgr.GetHTTPClient()})
	}
	if err != nil {
		return fmt.Errorf("connect the controllers: %w", err)
	}
	c.cache, c.guests = mgr.GetCache(), links.GuestDialer{Links: d.links, Objects: c.objects}
	c.downloads = downloads.New(func() (programs.Nodes, config.Downloads) {
		cfg := d.config.Load()
		return d.Programs().Nodes(cfg), cfg.Nodes.Downloads
	})
	// Bidders and requesters trade in local markets, nodes are rented, clusters have nodes, and gateways make clusters.
	for _, add := range []func(context.Context, manager.Manager) error{d.addLocalMarkets, d.addMarket, d.addNodes, d.addClusters, d.addGateways} {
		if err := add(ctx, mgr); err != nil {
			return err
		}
	}
	d.services.essential("the controllers", mgr.Start)
	return nil
}

func (d *daemon) addLocalMarkets(ctx context.Context, mgr manager.Manager) error {
	c := &d.controllers
	networks, err := marketnetwork.New(mgr, marketnetwork.Host{
		Appliance: d.host.stamp.Appliance, Objects: c.objects, Vault: d.stores.Vault, Postgres: d.stores.Postgres, Log: d.Log,
	})
	if err != nil {
		return err
	}
	d.services.closeOnStop(networks.Close)
	c.endpoints = endpoint.Sources{Fronts: d.links.Fronts, Link: d.links.Node, Local: networks.Site, Shared: d.links.SharedSite, Log: d.Log}
	return networks.Resume(ctx)
}

func (d *daemon) addMarket(ctx context.Context, mgr manager.Manager) error {
	var system unix.Sysinfo_t
	program, err := os.Executable()
	if err := errors.Join(err, unix.Sysinfo(&system)); err != nil {
		return fmt.Errorf("look at this machine: %w", err)
	}
	c, h := &d.controllers, &d.host
	c.grants = &grants.Store{Vault: d.stores.Vault}
	c.market, err = trade.New(ctx, mgr, trade.Host{
		Objects: c.objects, DB: d.stores.Database, Vault: d.stores.Vault, Grants: c.grants, Endpoints: c.endpoints, Downloads: c.downloads, Log: d.Log,
		Clock: h.clock, Size: api.Capacity{CPUs: int64(runtime.NumCPU()), MemoryMiB: int64(system.Totalram) * int64(system.Unit) >> 20},
		Guests: qemu.Options{
			Dir: d.state().Guests(), Cache: programs.Cache(d.CacheDir), Group: h.cgroup.Child("guests"), Fabric: h.fabric,
			Range: h.allocation.Range, FirstUser: h.allocation.FirstUser + firstClusterUser, Program: program, Log: d.Log,
		},
	})
	if err == nil {
		d.services.onStop(c.market.Close)
	}
	return err
}

func (d *daemon) addNodes(_ context.Context, mgr manager.Manager) (err error) {
	c := &d.controllers
	c.nodes, err = nodes.New(mgr, nodes.Options{
		Appliance: d.host.stamp.Appliance, Objects: c.objects, Records: d.stores.Records, Market: c.market, Downloads: c.downloads, Link: d.links.Node,
		Dir: d.state().Clusters(), Clock: d.host.clock, Config: d.config.Load, Log: d.Log,
	})
	return err
}

func (d *daemon) addGateways(_ context.Context, mgr manager.Manager) (err error) {
	c, pages := &d.controllers, http.NewServeMux()
	pages.Handle("/", console.Tenant())
	pages.Handle(console.OperatorPath, d.onceStarted(&d.handlers.gatewayConsole))
	c.gateways, err = gateway.New(mgr, gateway.Host{
		Host: &service.Host{Objects: c.objects, Clusters: c.clusters.forGateways, HasVersion: func(version string) bool {
			_, err := d.Programs().Kubernetes(d.config.Load()).Find(version)
			return err == nil
		}},
		Records: d.stores.Records, Vault: d.stores.Vault, Grants: c.grants, Market: c.market, Endpoints: c.endpoints, Downloads: c.downloads,
		CA: d.access.CA, Console: pages, Log: d.Log,
	})
	if err != nil {
		return err
	}
	d.services.closeOnStop(c.gateways.Close)
	ssh, err := sshgateway.New(mgr, sshgateway.Host{
		Objects: c.objects, Vault: d.stores.Vault, Market: c.market, Gateway: c.gateways.Service, Renting: c.nodes.Renting, Dial: c.guests.DialSSH, Log: d.Log,
	})
	d.services.closeOnStop(ssh.Close)
	return err
}

// openGateways gives the routes what they need of the gateways.
type openGateways struct{ gateways *gateway.Reconciler }

func (o openGateways) Tokens(key client.ObjectKey) httpapi.Tokens {
	if open := o.gateways.Service(key); open != nil {
		return open
	}
	return nil
}

func (o openGateways) TrustedOrigin(key client.ObjectKey) string {
	if open := o.gateways.Service(key); open != nil && open.Way.CA == "" {
		return open.Way.URL
	}
	return ""
}
