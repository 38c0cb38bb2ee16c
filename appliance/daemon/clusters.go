//go:build linux

package daemon

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"time"

	"github.com/berth/berth/appliance/internal/nodes"
	"github.com/berth/berth/components/process"

	"golang.org/x/sync/semaphore"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/backup/export"
	"github.com/berth/berth/appliance/internal/backup/restore"
	"github.com/berth/berth/appliance/internal/backup/schedule"
	"github.com/berth/berth/appliance/internal/controller/cluster"
	"github.com/berth/berth/appliance/internal/controller/gc"
	"github.com/berth/berth/appliance/internal/controller/tenantvault"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/capacity"
	"github.com/berth/berth/appliance/internal/controlplane/pool"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/controlplane/sandbox"
	"github.com/berth/berth/appliance/internal/credentials"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/metrics"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/reserve"
	"github.com/berth/berth/components/fairshare"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/tcpmss"
	"github.com/berth/berth/netns"
)

// clusters holds the parts that host clusters, in the order of their construction.
type clusters struct {
	placement   *ha.Placement
	endpoints   *apiproxy.Endpoints
	host        *controlplane.Host
	logs        logFiles
	spares      *pool.Pool
	credentials *credentials.Service
	backups     backups
	whole       *export.Appliance
	schedules   *schedule.Scheduler
	orphans     *gc.Collector
	controller  *cluster.Controller
}

type backups struct {
	*export.Exporter
	*restore.Restorer
}

type logFiles struct {
	machine *sandbox.Machine
	vaults  *tenantvault.OpenBao
}

func (l logFiles) LogFile(c *api.Cluster, member kube.Member) string {
	return l.machine.Files(c.Status.Instance, c.Status.Slot, 0).Log(member)
}

func (l logFiles) VaultLog(instance string) string { return l.vaults.LogFile(instance) }

func (d *daemon) addClusters(_ context.Context, mgr manager.Manager) error {
	c, all, h, stored := &d.controllers.clusters, &d.controllers, &d.host, d.stores
	dir, instances := d.state().Clusters(), new(registry.Registry)
	c.placement = &ha.Placement{Membership: ha.Standalone(h.stamp.Appliance), Appliance: h.stamp.Appliance, Objects: all.objects}
	if all.group != nil {
		c.placement.Membership = all.group
	}
	d.newControlPlaneHost(c)

	// Vaults and Ingresses reach a cluster through the client that nodes keep, so nodes subscribe first.
	instances.Subscribe(all.nodes.Instances)
	c.logs.vaults = &tenantvault.OpenBao{
		Dir: dir, Sockets: h.sockets(), Postgres: stored.Postgres, Keys: stored.Vault, Config: d.config.Load, Client: all.nodes.Instances.Client,
		Cache: d.Programs().Cache,
	}
	vaults := &tenantvault.Controller{Runtime: c.logs.vaults}
	instances.Subscribe(vaults)
	if err := d.addVisitors(c, instances); err != nil {
		return err
	}
	sweeper := localSweeper{d, make(chan struct{}, 1)}
	instances.Subscribe(sweeper)
	c.spares = pool.New(pool.Options{Host: c.host, Records: stored.Records, Wanted: d.wantedSpares, Clusters: instances.Len, Ingresses: d.links.Shared != nil, Log: d.Log})
	c.credentials = &credentials.Service{
		Objects: all.objects, Cache: all.cache, Records: stored.Records, Registry: instances, Endpoints: c.endpoints, Placement: c.placement,
	}
	instances.Subscribe(&credentials.Signed{Service: c.credentials, Client: all.nodes.Instances.Client})
	exporter := &export.Exporter{
		Objects: all.objects, Records: stored.Records, Vault: stored.Vault, Postgres: stored.Postgres, StateDir: d.StateDir,
		Volumes: all.volumes, Nodes: all.nodes.Instances, Appliance: h.stamp.Appliance, Transfers: semaphore.NewWeighted(export.MaxTransfers),
	}
	upgrades := &export.UpgradeBackups{Exporter: exporter, ClustersDir: dir, Log: d.Log}
	restores := &restore.Finisher{
		Objects: all.objects, Records: stored.Records, Host: c.host, Registry: instances, Placement: c.placement,
		Nodes: all.nodes.Claims, Accounts: c.credentials, Upgrades: upgrades, Volumes: all.volumes, ClustersDir: dir, Log: d.Log,
	}
	orphans := gc.Options{Objects: all.objects, Records: stored.Records, Host: c.host, Backups: upgrades, Clock: h.clock, Log: d.Log}
	if all.group != nil {
		// An appliance keeps the files of a cluster that has moved to another, until that is deleted.
		orphans.Dirs = []string{dir, upgrades.Dir(), d.state().DailyBackups()}
	}
	c.orphans = gc.New(orphans)
	c.controller = cluster.New(cluster.Options{
		Objects: all.objects, Cache: all.cache, Records: stored.Records, Clock: h.clock, Disk: &h.disk, Log: d.Log, Versions: d.kubernetesVersions,
		Host: c.host, Spares: c.spares, Registry: instances, Endpoints: c.endpoints, Credentials: c.credentials, Placement: c.placement,
		Restores: restores, Backups: upgrades, Nodes: all.nodes.Claims, Vaults: vaults, Orphans: c.orphans,
	})
	all.nodes.Claims.Subscribe(c.controller.Enqueue)
	c.backups = backups{exporter, &restore.Restorer{
		Finisher: restores, Databases: restore.Postgres{Server: stored.Postgres}, Clusters: c.controller, StateDir: d.StateDir, Transfers: exporter.Transfers,
		Sources: struct {
			*export.Exporter
			*nodes.Images
		}{exporter, all.nodes.Images},
	}}
	if d.links.Shared != nil {
		c.backups.Domain = d.links.Shared.Name
	}
	c.whole = &export.Appliance{Exporter: exporter, Config: d.config.Load, Ports: h.allocation.Ports}
	c.schedules = &schedule.Scheduler{
		Appliance: h.stamp.Appliance, State: d.StateDir, Objects: all.objects, Config: d.config.Load, Open: exporter.Open,
		Whole: &schedule.ApplianceSchedules{BackUp: c.whole.BackUp}, Log: d.Log,
	}

	d.services.closeOnStop(c.spares.Close)
	d.services.closeOnStop(c.controller.Close)
	return errors.Join(c.controller.Register(mgr), mgr.Add(c.spares), mgr.Add(c.orphans), mgr.Add(restores),
		mgr.Add(c.schedules), mgr.Add(schedule.Daily{Scheduler: c.schedules, Cache: all.cache}), mgr.Add(sweeper))
}

// newControlPlaneHost makes what instances run on, and what they listen on.
func (d *daemon) newControlPlaneHost(c *clusters) {
	h := &d.host
	subnets, _ := netns.GuestSubnets(h.allocation.Range) // the guests have the rest
	// The first port is the control API's, unless that listens elsewhere.
	ports := config.PortRange{First: h.allocation.Ports.First + 1, Last: h.allocation.Ports.Last}
	meter := capacity.NewMeter(capacity.Options{
		MaxClusters: min(subnets, ports.Last-ports.First+1), Config: d.config.Load, GroupRoom: c.placement.Room,
		FreeMemory: capacity.FreeMemory, FreeDisk: func() (int64, error) { return reserve.FreeDisk(d.StateDir) },
	})
	counters := metrics.New(d.controllers.objects, meter.Spares, func(instance string) (controlPlane, localNodes process.Usage) {
		return h.cgroup.Child(instance).Usage(), d.controllers.local.Usage(instance)
	})
	// The host's own node may share a cluster's port, and nothing else must have it.
	portFree := (&apiproxy.Endpoints{Config: d.config.Load, Listen: tcpmss.Listen}).PortFree
	d.controllers.local.Queue = capacity.NewQueue(meter)
	c.endpoints = &apiproxy.Endpoints{
		Config: d.config.Load, Names: d.access.Names, PeerNames: c.placement.Names, Listen: tcpmss.ListenBeside,
		Count: func(outcome apiproxy.Outcome) { counters.Requests.WithLabelValues(string(outcome)).Inc() },
	}
	c.logs.machine = &sandbox.Machine{
		Group: h.cgroup, Dir: d.state().Clusters(), Sockets: h.sockets(), FirstUser: h.allocation.FirstUser + firstClusterUser,
		Fabric: h.fabric, Postgres: d.stores.Postgres, Volumes: d.controllers.volumes,
	}
	c.host = &controlplane.Host{
		Runtime: c.logs.machine, Records: d.stores.Records, Vault: d.stores.Vault, Config: d.config.Load, Metrics: counters,
		Range: h.allocation.Range, Addresses: records.Pool{Subnets: subnets, Ports: ports, Usable: portFree},
		Meter: meter, Queue: d.controllers.local.Queue, DiskFull: func() bool { return d.config.Load().Postgres.URL == "" && h.disk.Full() },
		Shares: fairshare.NewHost(fairshare.Options{
			Processors: runtime.NumCPU(), Limit: func() float64 { return d.config.Load().Limits.CPUs },
			Waited: func(pause time.Duration) { counters.Waits.Add(pause.Seconds()) },
		}),
		Programs: func(ctx context.Context, version string) (string, error) {
			return d.Programs().Kubernetes(d.config.Load()).Install(ctx, version, func(string, int64, int64) {})
		},
	}
}

// wantedSpares is zero in a group, where a cluster gets its instance id before an appliance is chosen for it. It is also
// zero on a single processor, where a spare's start would slow the clusters that run.
func (d *daemon) wantedSpares() int {
	if d.controllers.group != nil || runtime.NumCPU() == 1 {
		return 0
	}
	return *cmp.Or(d.Spares, &d.config.Load().Spares)
}
