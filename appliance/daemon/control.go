//go:build linux

package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/cluster"
	"github.com/berth/berth/appliance/internal/console"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/components/controlapi"
	"github.com/berth/berth/components/pki"
)

func (d *daemon) openControlAPI(ctx context.Context) error {
	socket, err := d.openObjects(ctx, d.ownDatabase("_objects"), "objects")
	group, elsewhere := d.cfg.Load().Group.Name, map[string]string{}
	if err == nil && group != "" {
		elsewhere["clusters"], err = d.openObjects(ctx, d.groupDatabase("_objects"), "group")
	}
	if err != nil {
		return err
	}
	if !d.stamp.Provisioned {
		d.stamp.Provisioned, d.stamp.Group = true, group
		if err := writeJSON(d.state().StampFile(), d.stamp); err != nil {
			return err
		}
	}
	if err := d.writeAccess(); err != nil {
		return err
	}
	d.control, err = controlapi.Start(ctx, controlapi.Options{
		Listener: d.listener, StoreSocket: socket, Elsewhere: elsewhere,
		Certificate: &pki.Serving{CA: d.ca, Name: "berth", Wanted: func() ([]string, time.Duration) {
			// The server looks at its certificate only once a minute.
			return append(d.frontNames(), d.localHost()), max(time.Duration(d.cfg.Load().Certificates.Lifetime), time.Hour)
		}},
		RoutePrefix: api.RoutePrefix, Routes: d.onceStarted(d.routes), Metrics: d.onceStarted(d.metrics), Ready: d.ready,
		PagesPrefix: console.OperatorPath, Pages: d.onceStarted(d.operatorConsole),
	})
	if err != nil {
		return err
	}
	d.onStop(d.control.Close)
	d.essential("the control API", d.control.Wait)
	return d.control.Define(ctx, api.Definitions())
}

func (d *daemon) startReconcilers(ctx context.Context) error {
	loopback := d.control.Loopback
	loopback.QPS = -1
	mgr, err := manager.New(loopback, manager.Options{
		Scheme: api.NewScheme(), Metrics: metricsserver.Options{BindAddress: "0"}, Logger: logr.FromSlogHandler(libraryHandler{d.Log.Handler()}),
	})
	if err == nil {
		d.objects, err = client.New(loopback, client.Options{Scheme: mgr.GetScheme(), Mapper: mgr.GetRESTMapper(), HTTPClient: mgr.GetHTTPClient()})
	}
	if err != nil {
		return fmt.Errorf("connect the reconcilers: %w", err)
	}
	d.cache, d.downloads = mgr.GetCache(), downloads.New(d.downloadSource)
	if err := d.startNetworks(ctx, mgr); err != nil {
		return err
	}
	if err := d.startMarket(ctx, mgr); err != nil {
		return err
	}
	if err := d.startNodes(mgr); err != nil {
		return err
	}
	// The first port is the control API's, unless that listens elsewhere.
	ports := config.PortRange{First: d.claim.Ports.First + 1, Last: d.claim.Ports.Last}
	d.clusters, err = cluster.New(mgr, cluster.Host{
		Appliance: d.stamp.Appliance, Objects: d.objects, Records: d.records, Vault: d.vault, Postgres: d.postgres, Fabric: d.fabric, Nodes: d.nodes, Peers: d.peers,
		Clock: d.clock, Disk: &d.disk, Group: d.group, Dir: d.state().Clusters(), Sockets: d.sockets(),
		FirstUser: d.claim.FirstUser + firstClusterUser, Range: d.claim.Range, Ports: ports,
		Config: d.cfg.Load, WantedSpares: d.wantedSpares, Names: d.frontNames, Shared: d.links.shared, Ingresses: d.links.ingresses, Log: d.Log,
		Programs: func(ctx context.Context, version string) (string, error) {
			return d.kubernetes(ctx, version, func(string, int64, int64) {})
		},
	})
	if err != nil {
		return err
	}
	d.onStop(func() error {
		d.clusters.Close()
		return nil
	})
	if err := errors.Join(d.startGateways(mgr), d.startBackups(mgr)); err != nil {
		return err
	}
	d.essential("the controllers", mgr.Start)
	return nil
}

func (d *daemon) metrics() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		d.clusters, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "berth_postgres_connections", Help: "Connections that the clusters hold."},
			func() float64 { return float64(d.postgres.Connections()) }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "berth_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": d.Version, "appliance": d.stamp.Appliance},
		}, func() float64 { return 1 }),
	)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}
