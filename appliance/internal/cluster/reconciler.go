//go:build linux

// Package cluster makes Cluster objects real.
//
// One pass gathers facts, asks package lifecycle for the step, performs it and writes the status. Passes over one
// cluster never overlap, so its instance needs no lock. A start takes long, so it runs aside and is polled.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/gc"
	ingresses "github.com/berth/berth/appliance/internal/controller/ingress"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/nodes"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/reserve"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/netns"
)

const (
	sweepInterval = time.Minute
	finalizer     = api.Group + "/teardown"
	// workers is generous, so that slow passes delay no others.
	workers = 128
	// passTimeout bounds a pass that waits for a database which is away.
	passTimeout = time.Minute
)

// Host is what the appliance lends its clusters.
type Host struct {
	Appliance string
	// Objects reads without a cache.
	Objects  client.Client
	Records  *records.Records
	Vault    vault.Vault
	Postgres *postgres.Server
	Fabric   *netns.Fabric
	Nodes    *nodes.Nodes
	Clock    *safeclock.Clock
	Disk     *reserve.Reserve
	// Peers is nil on an appliance that stands alone.
	Peers *ha.Group
	// Shared and Ingresses are nil unless there is a shared port.
	Shared    *ingress.Domain
	Ingresses *ingresses.Controller
	// Group, Dir and Sockets each get a child for every instance.
	Group   *process.Group
	Dir     string
	Sockets string
	// FirstUser is the user id of instance number zero.
	FirstUser int
	Range     netip.Prefix
	Ports     config.PortRange
	// Config returns the configuration in force.
	Config func() *config.Config
	// WantedSpares returns how many to keep while memory allows.
	WantedSpares func() int
	// Names returns the names by which clients reach the host, the one for kubeconfigs first.
	Names func() []string
	// Programs returns the directory of a Kubernetes version, and fetches it if need be.
	Programs func(ctx context.Context, version string) (string, error)
	Log      *slog.Logger
}

// Reconciler hosts the clusters of one appliance.
type Reconciler struct {
	Host
	// Orphans has the instances whose Cluster went without a teardown.
	Orphans *gc.Keeper

	metrics *metrics
	gate    *gate
	cache   client.Reader
	stored  tally

	transfers transfers
	spares    spares

	mu        sync.Mutex
	queue     workqueue.TypedRateLimitingInterface[reconcile.Request]
	instances map[types.NamespacedName]*instance
	errands   map[types.NamespacedName][]errand
}

// New returns a reconciler that runs when mgr does.
func New(mgr manager.Manager, host Host) (*Reconciler, error) {
	r := &Reconciler{
		Host: host, cache: mgr.GetCache(), metrics: newMetrics(), gate: newGate(),
		instances: map[types.NamespacedName]*instance{}, errands: map[types.NamespacedName][]errand{},
	}
	r.Orphans = r.newOrphanKeeper()
	err := builder.ControllerManagedBy(mgr).For(&api.Cluster{}).
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		WatchesRawSource(source.Func(func(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.queue = queue
			queue.Add(reconcile.Request{}) // the spares
			return nil
		})).
		Complete(r)
	if err == nil {
		err = mgr.Add(r.Orphans)
	}
	if err != nil {
		return nil, fmt.Errorf("set up the cluster reconciler: %w", err)
	}
	return r, nil
}

// Poke asks for a pass. Before the queue exists, the first pass over every cluster is still to come.
func (r *Reconciler) Poke(key types.NamespacedName) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.queue != nil {
		r.queue.Add(reconcile.Request{NamespacedName: key})
	}
}

// Refresh asks for a pass over every cluster, after a change of the configuration or the host's addresses.
func (r *Reconciler) Refresh() {
	r.pokeSpares()
	for _, in := range r.hosted() {
		r.Poke(in.key)
	}
}

func (r *Reconciler) instanceAt(key types.NamespacedName) *instance {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.instances[key]
}

func (r *Reconciler) hosted() []*instance {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.instances))
}

// Reconcile makes one pass. It schedules its own retries, since they follow the cluster's state.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	passing, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	if request.Name == "" {
		again, err := r.tendSpares(passing)
		if err != nil && ctx.Err() == nil {
			again = upkeepInterval
			r.Log.Warn("a pass over the spares failed", "err", err)
		}
		return reconcile.Result{RequeueAfter: again}, nil
	}
	lease := r.lease()
	defer context.AfterFunc(lease, cancel)()
	errands := r.takeErrands(request.NamespacedName)
	p, err := r.begin(passing, lease, request.NamespacedName)
	if err == nil {
		for i := range errands {
			errands[i].err = errands[i].do(passing, p)
		}
		err = p.run(passing)
		for i, e := range errands {
			if e.changesStatus && e.err == nil && err != nil && p.unsaved() {
				errands[i].err = fmt.Errorf("the change was not stored, so it will not last; try again: %w", err)
			}
		}
	} else {
		for i := range errands {
			errands[i].err = err
		}
		// The database is away, so no apiserver is ready either.
		if in := r.instanceAt(request.NamespacedName); in != nil {
			in.attempts.excuse()
		}
	}
	for _, e := range errands {
		e.done <- e.err
	}
	switch {
	case err == nil:
		return reconcile.Result{RequeueAfter: p.again}, nil
	case client.IgnoreNotFound(err) == nil || ctx.Err() != nil:
		return reconcile.Result{}, nil
	case lease.Err() == nil && !errors.Is(err, errRestoring):
		r.Log.Warn("a pass over the cluster failed", "cluster", request.String(), "err", err)
	}
	return reconcile.Result{RequeueAfter: probeInterval}, nil
}

// An errand is work that a route needs done within a pass. Its caller hears back when that pass has written the status.
type errand struct {
	do func(context.Context, *pass) error
	// changesStatus is true if the work is lost unless the pass stores the status.
	changesStatus bool
	err           error
	done          chan error
}

// ask changes a cluster's status. It refuses a cluster that another appliance holds.
func (r *Reconciler) ask(ctx context.Context, key types.NamespacedName, do func(context.Context, *pass) error) error {
	return r.runErrand(ctx, key, errand{changesStatus: true, do: func(ctx context.Context, p *pass) error {
		if p.elsewhere() {
			return runsElsewhere(p.cluster, p.holder)
		}
		return do(ctx, p)
	}})
}

// askAnywhere is for work that leaves the status alone, and so needs no particular appliance.
func (r *Reconciler) askAnywhere(ctx context.Context, key types.NamespacedName, do func(context.Context, *pass) error) error {
	return r.runErrand(ctx, key, errand{do: do})
}

func (r *Reconciler) runErrand(ctx context.Context, key types.NamespacedName, e errand) error {
	e.done = make(chan error, 1)
	r.mu.Lock()
	r.errands[key] = append(r.errands[key], e)
	r.mu.Unlock()
	r.Poke(key)
	select {
	case err := <-e.done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *Reconciler) takeErrands(key types.NamespacedName) []errand {
	r.mu.Lock()
	defer r.mu.Unlock()
	errands := r.errands[key]
	delete(r.errands, key)
	return errands
}

// Settle returns when each cluster has had a pass, so that its front listens and its status is this daemon's.
func (r *Reconciler) Settle(ctx context.Context) error {
	var clusters api.ClusterList
	if err := r.Objects.List(ctx, &clusters); err != nil {
		return fmt.Errorf("list the clusters: %w", err)
	}
	var passes sync.WaitGroup
	for _, cluster := range clusters.Items {
		// A cluster's trouble shows in its own status.
		passes.Go(func() {
			_ = r.ask(ctx, client.ObjectKeyFromObject(&cluster), func(context.Context, *pass) error { return nil })
		})
	}
	passes.Wait()
	return ctx.Err()
}

// Close stops every cluster and keeps its data. The manager must have stopped.
func (r *Reconciler) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	var stops sync.WaitGroup
	stops.Go(r.stopSpares)
	for _, in := range r.hosted() {
		stops.Go(func() {
			if err := r.shutDown(ctx, in); err != nil {
				in.log.Warn("the cluster did not stop cleanly", "err", err)
			}
		})
	}
	stops.Wait()
}
