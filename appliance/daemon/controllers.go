//go:build linux

package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"os"
	"runtime"

	"github.com/berth/berth/appliance/internal/nodes/local"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/console"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controller/contract"
	gatewaycontroller "github.com/berth/berth/appliance/internal/controller/gateway"
	"github.com/berth/berth/appliance/internal/controller/marketapp"
	"github.com/berth/berth/appliance/internal/controller/marketnetwork"
	sshcontroller "github.com/berth/berth/appliance/internal/controller/sshgateway"
	"github.com/berth/berth/appliance/internal/controlplane/capacity"
	"github.com/berth/berth/appliance/internal/credentials"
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
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/stream"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/qemu"
)

// controllers holds the controllers, and what several of them share.
type controllers struct {
	// group is nil for an appliance that stands alone.
	group *ha.Group
	// objects asks the control API, and cache answers from the controllers' watches.
	objects   client.Client
	cache     client.Reader
	downloads *downloads.Downloads
	guests    links.GuestDialer
	endpoints endpoint.Sources
	market    market
	volumes   *volumes.Service
	local     *local.Host
	nodes     *nodes.Nodes
	clusters  clusters
	gateways  *gateway.Servers
}

func (c *controllers) keptVolumes() volumes.Kept {
	return volumes.Kept{Volumes: c.volumes, Placement: c.clusters.placement, Instances: c.nodes.Instances}
}

// market holds the parts of package trade that the routes and other controllers use.
type market struct {
	grants     *grants.Store
	trust      trade.Trust
	inspector  trade.Inspector
	guests     *trade.Guests
	requesters *trade.Requesters
	contracts  *trade.Contracts
	streams    *stream.Hub

	bidderQueue, requesterQueue, networkQueue controller.Queue
}

// Retry enqueues the bidder and the requester of a name, whose password may have changed.
func (m *market) Retry(key client.ObjectKey) {
	m.bidderQueue.Enqueue(key)
	m.requesterQueue.Enqueue(key)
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
				Room: capacity.Room(d.StateDir, cfg.Limits), Most: int64(ptr.Deref(cfg.Group.MaxClusters, math.MaxInt32)),
			}
		},
		Changed: func() {
			if d.services.started.Load() {
				d.controllers.clusters.controller.EnqueueAll()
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
	c.cache, c.guests = mgr.GetCache(), links.GuestDialer{Links: d.links, Iroh: d.iroh, Objects: c.objects}
	c.downloads = downloads.New(d.StateDir, func() (programs.Nodes, config.Downloads) {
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
	c, services := &d.controllers, d.markets
	d.services.closeOnStop(services.Close)
	networks := &marketnetwork.Reconciler{Objects: c.objects, Services: services, Vault: d.stores.Vault, Log: d.Log}
	if err := networks.Register(mgr, &c.market.networkQueue); err != nil {
		return err
	}
	c.endpoints = endpoint.Sources{
		Fronts: d.links.Fronts, Link: d.links.Node, Local: services.Site, Shared: d.links.SharedSite, Iroh: d.iroh, Limits: atproto.NewLimits(),
		Vault: d.stores.Vault, Log: d.Log,
	}
	return networks.Resume(ctx)
}

func (d *daemon) addMarket(ctx context.Context, mgr manager.Manager) error {
	var system unix.Sysinfo_t
	program, err := os.Executable()
	if err := errors.Join(err, unix.Sysinfo(&system)); err != nil {
		return fmt.Errorf("look at this machine: %w", err)
	}
	ledgers, err := app.OpenLedgers(ctx, d.stores.Database)
	if err != nil {
		return err
	}
	c, m, h, apps := &d.controllers, &d.controllers.market, &d.host, new(trade.Registry)
	_, guestPorts := h.udpPorts()
	m.guests, err = trade.OpenGuests(apps, qemu.Options{
		Dir: d.state().Guests(), Cache: programs.Cache(d.CacheDir), Group: h.cgroup.Child("guests"), Fabric: h.fabric,
		Range: h.allocation.Range, FirstUser: h.allocation.FirstUser + firstClusterUser, Ports: guestPorts, Program: program, Log: d.Log,
	}, api.Capacity{CPUs: int64(runtime.NumCPU()), MemoryMiB: int64(system.Totalram) * int64(system.Unit) >> 20})
	if err != nil {
		return err
	}
	d.services.onStop(m.guests.Close)
	d.services.closeOnStop(apps.Close)

	contractQueue := new(controller.Queue)
	m.grants, m.trust = &grants.Store{Vault: d.stores.Vault}, trade.Trust{Registry: apps}
	launcher := &trade.Launcher{Registry: apps, Ledgers: ledgers, Vault: d.stores.Vault, Grants: m.grants, Endpoints: c.endpoints, Clock: h.clock, Log: d.Log}
	m.streams = app.NewStreams()
	launcher.Streams = m.streams
	m.inspector = trade.Inspector{Launcher: launcher, Objects: c.objects, Config: d.config.Load, Network: h.fabric}
	bidders := &trade.Bidders{Launcher: launcher, Objects: c.objects, Guests: m.guests, Queue: &m.bidderQueue}
	m.requesters = &trade.Requesters{Launcher: launcher, Objects: c.objects, Downloads: c.downloads, Queue: &m.requesterQueue, Contracts: contractQueue}
	m.contracts = &trade.Contracts{Objects: c.objects, Registry: apps, Ledgers: ledgers, Vault: d.stores.Vault}
	return errors.Join(
		(&marketapp.Reconciler[*api.MarketBidder]{Kind: new(api.MarketBidder), Objects: c.objects, Apps: bidders, Log: d.Log}).Register(mgr, &m.bidderQueue),
		(&marketapp.Reconciler[*api.MarketRequester]{Kind: new(api.MarketRequester), Objects: c.objects, Apps: m.requesters, Log: d.Log}).Register(mgr, &m.requesterQueue),
		(&contract.Reconciler{Objects: c.objects, Contracts: m.contracts, Clock: h.clock, Log: d.Log}).Register(mgr, contractQueue),
		mgr.Add(manager.RunnableFunc(bidders.CheckGuests)))
}

func (d *daemon) addNodes(_ context.Context, mgr manager.Manager) (err error) {
	c := &d.controllers
	c.volumes = &volumes.Service{Dir: cmp.Or(d.config.Load().Volumes.Dir, d.state().Volumes()), Shared: c.group != nil, Config: d.config.Load, Clusters: c.cache}
	// The clusters add the queue, which they share with these nodes.
	c.local = &local.Host{
		Dir: d.state().LocalNodes(), Group: d.host.cgroup.Child("nodes"), Fabric: d.host.fabric, Config: d.config.Load,
		Programs: func() programs.Nodes { return d.Programs().Nodes(d.config.Load()) },
	}
	c.nodes, err = nodes.New(mgr, nodes.Options{
		Appliance: d.host.stamp.Appliance, Objects: c.objects, Records: d.stores.Records, Market: c.market.contracts, Downloads: c.downloads, Link: d.links.Node,
		Dir: d.state().Clusters(), Volumes: c.volumes, Local: c.local, Clock: d.host.clock, Config: d.config.Load, Log: d.Log,
	})
	return err
}

func (d *daemon) addGateways(_ context.Context, mgr manager.Manager) error {
	c, pages := &d.controllers, http.NewServeMux()
	pages.Handle("/", console.Tenant())
	pages.Handle(console.OperatorPath, d.onceStarted(&d.handlers.gatewayConsole))
	forTenants := struct {
		*credentials.Service
		*capacity.Meter
		volumes.Kept
	}{c.clusters.credentials, c.clusters.host.Meter, c.keptVolumes()}
	queue := new(controller.Queue)
	c.gateways = &gateway.Servers{Options: gateway.Options{
		Shared:  &service.Shared{Objects: c.objects, Cache: c.cache, Clusters: forTenants, Config: d.config.Load, Versions: d.kubernetesVersions},
		Records: d.stores.Records, Vault: d.stores.Vault, Grants: c.market.grants, Requesters: c.market.requesters, Endpoints: c.endpoints,
		GatewayQueue: queue, RequesterQueue: &c.market.requesterQueue, CA: d.access.CA, Console: pages, Log: d.Log,
	}}
	d.services.closeOnStop(c.gateways.Close)
	ssh := &sshgateway.Servers{Options: sshgateway.Options{
		Objects: c.objects, Cache: c.cache, Vault: d.stores.Vault, Keys: c.market.contracts, Clock: d.host.clock,
		Service: c.gateways.Service, Renting: c.nodes.Renting, Dial: c.guests.DialSSH, Log: d.Log,
	}}
	d.services.closeOnStop(ssh.Close)
	gateways := &gatewaycontroller.Reconciler{
		Objects: c.objects, Cache: c.cache, Servers: c.gateways, Vault: d.stores.Vault, Clusters: c.clusters.placement, Downloads: c.downloads, Log: d.Log,
	}
	return errors.Join(
		gateways.Register(mgr, queue),
		(&sshcontroller.Reconciler{Objects: c.objects, Cache: c.cache, Servers: ssh, Log: d.Log}).Register(mgr),
		mgr.Add(manager.RunnableFunc(c.gateways.RevokeLostKeys)))
}

// openGateways gives the routes what they need of the gateways.
type openGateways struct{ gateways *gateway.Servers }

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
