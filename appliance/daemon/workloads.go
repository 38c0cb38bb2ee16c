//go:build linux

package daemon

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"time"

	"github.com/berth/berth/appliance/api"
	ingresses "github.com/berth/berth/appliance/internal/controller/ingress"
	"github.com/berth/berth/appliance/internal/controller/loadbalancer"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/links"
	"github.com/berth/berth/appliance/internal/nodes/local"
	"github.com/berth/berth/internal/channel"
)

// addVisitors serves what the clusters' own users reach: Ingresses on the shared port, and LoadBalancers.
func (d *daemon) addVisitors(c *clusters, instances *registry.Registry) error {
	nodes := d.controllers.nodes.Instances
	instances.Subscribe(&loadbalancer.Controller{
		Nodes: nodes, Gateways: d.controllers.cache, Address: d.access.PublicAddress,
		Ports: &loadbalancer.Ports{Records: d.stores.Records, Reserved: d.reservedPort, Bind: func() string { return d.config.Load().Network.Bind }},
	})
	if d.links.Shared == nil {
		return nil
	}
	shared, err := ingresses.New(ingresses.Options{
		Domain: d.links.Shared, Nodes: nodes, Records: d.stores.Records, Reserved: d.access.Names,
		LookupTXT: net.DefaultResolver.LookupTXT, Room: c.host.Meter.RoomToWake,
	})
	if err != nil {
		return err
	}
	instances.Subscribe(shared)
	c.endpoints.Shared = shared
	return nil
}

// reservedPort reports whether Berth or the host may need a port, even if nothing listens there now.
func (d *daemon) reservedPort(port int) bool {
	const ssh, dns, kubelet = 22, 53, 10250
	clusters := d.host.allocation.Ports
	return slices.Contains([]int{ssh, dns, kubelet, d.access.Control.Port}, port) ||
		port >= clusters.First && port <= clusters.Last || links.MayUse(d.config.Load(), port)
}

// localSweeper removes what the local nodes of deleted clusters have left.
type localSweeper struct {
	*daemon
	asked chan struct{}
}

// InstanceChanged implements registry.Subscriber.
func (s localSweeper) InstanceChanged(_ context.Context, event registry.Event) error {
	if event.Kind == registry.Removed {
		channel.Notify(s.asked)
	}
	return nil
}

// Start implements manager.Runnable.
func (s localSweeper) Start(ctx context.Context) error {
	for next := time.Hour; ; {
		if err := s.controllers.local.Sweep(func() (local.Owners, error) { return s.owners(ctx) }); err != nil && ctx.Err() == nil {
			s.Log.Warn("cannot remove what local nodes have left, and will try again", "err", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(next):
			next = time.Hour
		case <-s.asked:
			// The object goes a moment after its instance.
			next = 2 * time.Second
		}
	}
}

// owners include the orphans, whose data is kept.
func (s localSweeper) owners(ctx context.Context) (local.Owners, error) {
	var clusters api.ClusterList
	definitions, err := s.stores.Records.Definitions(ctx)
	if err := errors.Join(err, s.controllers.objects.List(ctx, &clusters)); err != nil {
		return local.Owners{}, err
	}
	owners := local.Owners{Instances: map[string]bool{}, Labels: map[string]bool{}}
	for _, definition := range definitions {
		owners.Labels[cmp.Or(definition.Cluster.HostLabel(), definition.Instance)] = true
	}
	for _, cluster := range clusters.Items {
		owners.Instances[cluster.Status.Instance], owners.Labels[cluster.HostLabel()] = true, true
	}
	return owners, nil
}
