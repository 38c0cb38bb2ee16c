//go:build linux

package daemon

import (
	"cmp"
	"context"
	"errors"
	"runtime"

	"github.com/prometheus/client_golang/prometheus"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup/schedule"
	"github.com/berth/berth/appliance/internal/cluster"
	"github.com/berth/berth/appliance/internal/httpapi"
	"github.com/berth/berth/appliance/internal/status"
)

// clusters is what the rest of the daemon uses of the clusters, by subject.
type clusters struct {
	credentials httpapi.Credentials
	backups     httpapi.Backups
	lifecycle   httpapi.Lifecycle
	logs        httpapi.Logs
	placement   httpapi.Placement
	orphans     interface {
		httpapi.Orphans
		status.Alerter
	}
	spares      status.Spares
	metrics     prometheus.Collector
	forGateways *cluster.Reconciler
	// refresh asks for a reconcile of each cluster.
	refresh func()
	// waitUntilReconciled returns when each cluster has been reconciled once.
	waitUntilReconciled func(context.Context) error
}

func (d *daemon) addClusters(_ context.Context, mgr manager.Manager) error {
	c, h := &d.controllers, &d.host
	// The first port is the control API's, unless that listens elsewhere.
	ports := config.PortRange{First: h.allocation.Ports.First + 1, Last: h.allocation.Ports.Last}
	r, err := cluster.New(mgr, cluster.Host{
		Appliance: h.stamp.Appliance, Objects: c.objects, Records: d.stores.Records, Vault: d.stores.Vault, Postgres: d.stores.Postgres,
		Fabric: h.fabric, Nodes: c.nodes, Peers: c.group,
		Clock: h.clock, Disk: &h.disk, Group: h.cgroup, Dir: d.state().Clusters(), Sockets: h.sockets(),
		FirstUser: h.allocation.FirstUser + firstClusterUser, Range: h.allocation.Range, Ports: ports,
		Config: d.config.Load, WantedSpares: d.wantedSpares, Names: d.access.Names, Shared: d.links.Shared, Ingresses: c.ingresses, Log: d.Log,
		Programs: func(ctx context.Context, version string) (string, error) {
			return d.installKubernetes(ctx, version, func(string, int64, int64) {})
		},
	})
	if err != nil {
		return err
	}
	d.services.closeOnStop(r.Close)
	c.nodes.Claims.Subscribe(r.Poke)
	c.clusters = clusters{
		credentials: r, backups: r, lifecycle: r, logs: r, placement: r, orphans: r.Orphans, spares: r, metrics: r, forGateways: r,
		refresh: r.Refresh, waitUntilReconciled: r.Settle,
	}
	return errors.Join(mgr.Add(manager.RunnableFunc(r.SweepRestores)), mgr.Add(&schedule.Scheduler{
		Appliance: h.stamp.Appliance, State: d.StateDir, Objects: c.objects, Config: d.config.Load, BackUp: r.BackUp, Log: d.Log,
	}))
}

// wantedSpares is zero in a group, where a cluster gets its instance id before an appliance is chosen for it. It is also
// zero on a single processor, where a spare's start would slow the clusters that run.
func (d *daemon) wantedSpares() int {
	if d.controllers.group != nil || runtime.NumCPU() == 1 {
		return 0
	}
	return *cmp.Or(d.Spares, &d.config.Load().Spares)
}

// roomForClusters returns how many more clusters this machine could run.
func roomForClusters(stateDir string, limits config.Limits) int64 {
	return cluster.Room(stateDir, limits)
}

// identityPath returns where the vault has the keys of an instance.
func identityPath(instance string) string { return cluster.BundlePath(instance) }
