//go:build linux

// Package nodes gives clusters their worker nodes.
//
// One pass looks at one cluster with all its claims. It asks packages claimstate and scaling what follows, performs
// that on the market and in the cluster, and tells the hub which links to serve. Passes over one cluster never overlap,
// and each reads the claims afresh, so nothing is rented twice.
package nodes

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/nodes/hub"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/components/link"
)

const (
	finalizer = api.Group + "/node"
	// clusterAnnotation leads from a contract to its cluster, which may be in another namespace.
	clusterAnnotation = api.Group + "/cluster"
	// workers is generous, so that a cluster with a slow webhook delays no other.
	workers = 64
	// gather is how long changes in a cluster are collected for one pass.
	gather = 150 * time.Millisecond
)

// Market is what nodes need of package trade.
type Market interface {
	StoreBundle(ctx context.Context, contract types.NamespacedName, files []api.SecretFile) error
	VerifyGuest(ctx context.Context, c *api.ComputeContract, token, audience string) error
	Online(ctx context.Context, c *api.ComputeContract) bool
}

// Host is what the appliance lends the nodes.
type Host struct {
	Appliance string
	// Objects reads without a cache.
	Objects   client.Client
	Records   *records.Records
	Market    Market
	Downloads *downloads.Downloads
	Clock     *safeclock.Clock
	// Link returns the appliance's node, and opens it at the first call.
	Link func(context.Context) (*link.Node, error)
	// Dir has a directory for each cluster's instance.
	Dir    string
	Config func() *config.Config
	// Changed is told when the Summary of a cluster has changed. It must not block.
	Changed func(types.NamespacedName)
	Log     *slog.Logger
}

// Manager looks after the nodes of one appliance's clusters.
type Manager struct {
	Host
	hub   *hub.Hub
	cache client.Reader
	// renting makes a quota's check and the contract that it admits one step.
	renting sync.Mutex

	mu     sync.Mutex
	queue  workqueue.TypedRateLimitingInterface[reconcile.Request]
	fleets map[string]*fleet
	// instances says which fleet each cluster had at its last pass.
	instances map[types.NamespacedName]string
}

// A fleet is what the daemon holds of one instance's nodes. Losing it in a restart only starts its timers anew.
type fleet struct {
	instance string
	images   images.Store

	// passing guards the rest of this block.
	passing sync.Mutex
	memory  scaling.Memory
	// lastFailure is the message of the claim that memory last counted.
	lastFailure string
	// wasOnline is whether the market answered at probedAt.
	wasOnline bool
	probedAt  time.Time
	// loaded is the last list of images that could be read, or nil.
	loaded []api.Image
	// since has the start of each state that a time limit applies to.
	since stopwatch
	// worked has the nodes that this daemon has seen at work.
	worked map[string]bool
	// handedOver is true once a restore has taken the nodes for another instance.
	handedOver bool

	// The manager's mutex guards these.
	plane   *plane
	summary *Summary
}

func newManager(host Host, cache client.Reader) *Manager {
	m := &Manager{Host: host, cache: cache, fleets: map[string]*fleet{}, instances: map[types.NamespacedName]string{}}
	m.hub = hub.New(hub.Options{
		Link: host.Link, Downloads: host.Downloads, Joins: m, Log: host.Log,
		Lifetime: func() time.Duration { return time.Duration(host.Config().Certificates.Lifetime) },
	})
	return m
}

// New returns a manager that runs when mgr does.
func New(mgr manager.Manager, host Host) (*Manager, error) {
	m := newManager(host, mgr.GetCache())
	clusterOf := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, o client.Object) []reconcile.Request {
		key := types.NamespacedName{Namespace: o.GetNamespace()}
		switch o := o.(type) {
		case *api.NodeClaim:
			key.Name = o.Spec.ClusterRef.Name
		case *api.ClusterLink:
			key.Name = o.Spec.ClusterRef.Name
		default:
			key.Namespace, key.Name, _ = strings.Cut(o.GetAnnotations()[clusterAnnotation], "/")
		}
		if key.Name == "" {
			return nil
		}
		return []reconcile.Request{{NamespacedName: key}}
	})
	// A pass's own write of a status needs no further one.
	specs := builder.WithPredicates(predicate.GenerationChangedPredicate{})
	err := builder.ControllerManagedBy(mgr).Named("nodes").For(&api.Cluster{}, builder.WithPredicates(predicate.Or(predicate.GenerationChangedPredicate{}, moved()))).
		Watches(&api.NodeClaim{}, clusterOf, specs).Watches(&api.ClusterLink{}, clusterOf, specs).Watches(&api.ComputeContract{}, clusterOf).
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		WatchesRawSource(source.Func(func(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.queue = queue
			return nil
		})).
		Complete(m)
	if err != nil {
		return nil, fmt.Errorf("set up the nodes' reconciler: %w", err)
	}
	return m, nil
}

// moved lets through the news that a cluster has another appliance or another version.
func moved() predicate.Predicate {
	return predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		before, after := e.ObjectOld.(*api.Cluster).Status, e.ObjectNew.(*api.Cluster).Status
		return before.Appliance != after.Appliance || before.Version != after.Version
	}}
}

// poke asks for a pass. Before the queue exists, the first pass over every cluster is still to come.
func (m *Manager) poke(key types.NamespacedName) {
	m.mu.Lock()
	queue := m.queue
	m.mu.Unlock()
	if queue != nil {
		queue.AddAfter(reconcile.Request{NamespacedName: key}, gather)
	}
}

// Refresh asks for a pass over every cluster that is awake, after a change of the configuration or the host's addresses.
func (m *Manager) Refresh() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key, instance := range m.instances {
		if f := m.fleets[instance]; f != nil && f.plane != nil {
			m.queue.Add(reconcile.Request{NamespacedName: key})
		}
	}
}

func (m *Manager) fleet(instance string) *fleet {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fleets[instance] == nil {
		m.fleets[instance] = &fleet{instance: instance, worked: map[string]bool{}, images: images.Store{Dir: filepath.Join(m.Dir, instance, "images")}}
	}
	return m.fleets[instance]
}

// A stopwatch says for how long states have held. It goes by the monotonic clock.
type stopwatch struct {
	started, seen map[string]time.Time
	// began is when the last pass did.
	began time.Time
}

// begin starts a pass. After a long gap, as when the daemon was frozen or its database away, no state is known to have held.
func (s *stopwatch) begin(now time.Time) {
	if now.Sub(s.began) > passTimeout {
		s.started = nil
	}
	s.began = now
}

// held returns when a state was first seen in an unbroken run of passes.
func (s *stopwatch) held(state string, now time.Time) time.Time {
	if s.seen == nil {
		s.seen = map[string]time.Time{}
	}
	if s.seen[state] = s.started[state]; s.seen[state].IsZero() {
		s.seen[state] = now
	}
	return s.seen[state]
}

// lap ends a pass, and forgets the states that it did not see.
func (s *stopwatch) lap() { s.started, s.seen = s.seen, nil }

// Renting returns the lock of all who count a gateway's contracts and then make one.
func (m *Manager) Renting() sync.Locker { return &m.renting }
