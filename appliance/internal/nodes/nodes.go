//go:build linux

// Package nodes gives clusters their worker nodes.
//
// Each cluster has one worker, which reads its claims afresh and then runs the controllers in turn: localnode, clusterlink,
// nodeclaim, parking, autoscaler, node, localvolume and volume. Two reconciles of one cluster never overlap, so nothing is rented twice.
package nodes

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/autoscaler"
	"github.com/berth/berth/appliance/internal/controller/clusterlink"
	"github.com/berth/berth/appliance/internal/controller/localnode"
	"github.com/berth/berth/appliance/internal/controller/nodeclaim"
	"github.com/berth/berth/appliance/internal/controller/volume"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/nodes/hub"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/local"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/link"
)

// workers is generous, so that a cluster with a slow webhook delays no other.
const workers = 64

// Market is what nodes need of the appliance's requesters.
type Market interface {
	nodeclaim.Market
	VerifyGuest(ctx context.Context, c *api.ComputeContract, token, audience string) error
}

// Records is what nodes need of the appliance's database.
type Records interface {
	inventory.Records
	NodeWithKey(ctx context.Context, key []byte) (records.Node, error)
	NodeWithToken(ctx context.Context, sum []byte) (records.Node, error)
	BindNode(ctx context.Context, node records.Node, key []byte) (bool, error)
	MoveNodes(ctx context.Context, from, to string) error
}

// Clock is one that ignores a jump of the system clock, and says how large that was.
type Clock interface {
	Now() time.Time
	Jump() time.Duration
}

// linkHub is the daemon's end of the nodes' links.
type linkHub interface {
	clusterlink.Hub
	Report(instance, name string) (report wire.Report, up bool)
	ServeEgress(instance, socket string, user int, metrics hub.Server) (stop func(), err error)
	DialPodUDP(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error)
	NodeAddress(instance, name string) (netip.Addr, bool)
	DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error)
	SyncVolumes(ctx context.Context, instance string, nodes []string)
}

// Options are what the nodes depend on.
type Options struct {
	Appliance string
	// Objects reads without a cache.
	Objects   client.Client
	Records   Records
	Market    Market
	Downloads *downloads.Downloads
	Volumes   *volumes.Service
	Local     *local.Host
	Clock     Clock
	// Link returns the appliance's link, and opens it at the first call.
	Link func(context.Context) (*link.Node, error)
	// Dir has a directory for each cluster's instance.
	Dir    string
	Config func() *config.Config
	Log    *slog.Logger
}

// Nodes is what the rest of the daemon uses of the nodes.
type Nodes struct {
	Instances *Instances
	Claims    *Claims
	Tokens    *Tokens
	Images    *Images
	// Renting is locked by everyone who counts a gateway's contracts and then creates one.
	Renting sync.Locker

	worker *worker
}

// New returns nodes whose controllers run when mgr does.
func New(mgr manager.Manager, o Options) (*Nodes, error) {
	joins := &joins{objects: o.Objects, records: o.Records, market: o.Market, log: o.Log}
	n := assemble(o, mgr.GetCache(), o.Downloads, hub.New(hub.Options{
		Link: o.Link, Downloads: o.Downloads, Joins: joins, Log: o.Log,
		Lifetime: func() time.Duration { return time.Duration(o.Config().Certificates.Lifetime) },
	}))
	joins.instances = n.Instances

	// The worker's own write of a status needs no further reconcile.
	specChanged, owner := predicate.GenerationChangedPredicate{}, handler.EnqueueRequestsFromMapFunc(clusterOf)
	err := builder.ControllerManagedBy(mgr).Named("nodes").
		For(&api.Cluster{}, builder.WithPredicates(predicate.Or(specChanged, predicate.Funcs{UpdateFunc: movedOrUpgraded}))).
		Watches(&api.NodeClaim{}, owner, builder.WithPredicates(specChanged)).
		Watches(&api.ClusterLink{}, owner, builder.WithPredicates(specChanged)).
		Watches(&api.ComputeContract{}, owner).
		WatchesRawSource(&n.Instances.queue).
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		Complete(n.worker)
	if err != nil {
		return nil, fmt.Errorf("set up the nodes' controllers: %w", err)
	}
	return n, nil
}

func assemble(o Options, cache client.Reader, agent nodeclaim.Downloads, hub linkHub) *Nodes {
	store := &inventory.Store{Objects: o.Objects, Cache: cache, Records: o.Records, Log: o.Log}
	instances := &Instances{dir: o.Dir, hub: hub, volumes: o.Volumes, local: o.Local, byID: map[string]*instance{}, byCluster: map[types.NamespacedName]string{}}
	observer := &observer{appliance: o.Appliance, store: store, instances: instances, hub: hub, clock: o.Clock, config: o.Config}
	claims, renting := &Claims{store: store, records: o.Records, instances: instances}, new(sync.Mutex)
	return &Nodes{
		Instances: instances, Claims: claims, Renting: renting,
		Tokens: &Tokens{observer: observer, store: store, hub: hub},
		Images: &Images{appliance: o.Appliance, store: store, instances: instances, hub: hub},
		worker: &worker{
			observer: observer, store: store, instances: instances, clock: o.Clock, summaries: claims,
			links:      &clusterlink.Controller{Objects: o.Objects, Hub: hub},
			local:      &localnode.Controller{Store: store, Records: o.Records},
			claims:     &nodeclaim.Controller{Store: store, Market: o.Market, Downloads: agent, Clusters: instances, Renting: renting},
			autoscaler: &autoscaler.Controller{Store: store},
			volumes:    &volume.Controller{Volumes: o.Volumes},
		},
	}
}

// clusterOf returns the cluster of a claim, a link or a node's contract.
func clusterOf(_ context.Context, o client.Object) []reconcile.Request {
	key := types.NamespacedName{Namespace: o.GetNamespace()}
	switch o := o.(type) {
	case *api.NodeClaim:
		key.Name = o.Spec.ClusterRef.Name
	case *api.ClusterLink:
		key.Name = o.Spec.ClusterRef.Name
	default:
		key.Namespace, key.Name, _ = strings.Cut(o.GetAnnotations()[nodeclaim.ClusterAnnotation], "/")
	}
	if key.Name == "" {
		return nil
	}
	return []reconcile.Request{{NamespacedName: key}}
}

func movedOrUpgraded(e event.UpdateEvent) bool {
	before, after := e.ObjectOld.(*api.Cluster).Status, e.ObjectNew.(*api.Cluster).Status
	return before.Appliance != after.Appliance || before.Version != after.Version || before.Settings != after.Settings
}
