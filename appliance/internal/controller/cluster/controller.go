//go:build linux

// Package cluster is the controller of Cluster objects.
//
// Reconciles of one cluster never overlap, so each is the one owner of that cluster's instance. The steps of a reconcile are
// in reconcile.go, in the order in which they happen.
package cluster

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtimecontroller "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/backup/restore"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/quota/storage"
	"github.com/berth/berth/components/kine"
)

const (
	// workers is generous, so that slow reconciles delay no others.
	workers = 128
	// reconcileTimeout bounds a wait for a database that is away.
	reconcileTimeout = time.Minute
	retryInterval    = 2 * time.Second
	shutdownTimeout  = 20 * time.Second
)

// Controller reconciles the clusters of one appliance.
type Controller struct {
	options *Options
	queue   controller.Queue
	tally   storage.Tally

	mu       sync.Mutex
	hosted   map[types.NamespacedName]*hosted
	requests map[types.NamespacedName]batch
}

// hosted is what the controller remembers of a cluster between reconciles.
type hosted struct {
	*registry.Entry
	// epoch is its holder's, or zero on an appliance that stands alone.
	epoch     int64
	lease     leaseGuard
	limiter   storage.Limiter
	startup   startup
	sleep     sleeper
	upgrade   upgrader
	deleter   deleter
	manifests applier
	// defined is the copy of the Cluster that was last recorded.
	defined *api.Cluster
}

// New returns a controller that does nothing until Register.
func New(options Options) *Controller {
	return &Controller{options: &options, hosted: map[types.NamespacedName]*hosted{}, requests: map[types.NamespacedName]batch{}}
}

// Register makes the controller run when mgr does.
func (c *Controller) Register(mgr manager.Manager) error {
	err := builder.ControllerManagedBy(mgr).For(&api.Cluster{}).WatchesRawSource(&c.queue).
		WithOptions(runtimecontroller.Options{MaxConcurrentReconciles: workers}).Complete(c)
	if err != nil {
		return fmt.Errorf("set up the cluster controller: %w", err)
	}
	return nil
}

// Enqueue asks for a reconcile.
func (c *Controller) Enqueue(key types.NamespacedName) { c.queue.Enqueue(key) }

// EnqueueAll follows a change of the configuration, the group or the host's addresses.
func (c *Controller) EnqueueAll() {
	for _, h := range c.all() {
		h.Enqueue()
	}
}

func (c *Controller) all() []*hosted {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.hosted))
}

func (c *Controller) find(key types.NamespacedName) *hosted {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.hosted[key]
}

// Reconcile implements reconcile.Reconciler. It schedules its own retries, since they follow the cluster's state.
func (c *Controller) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	key, lease := request.NamespacedName, c.options.Placement.Lease()
	working, cancel := context.WithTimeout(ctx, reconcileTimeout)
	defer cancel()
	defer context.AfterFunc(lease, cancel)()
	asked := c.takeRequests(key)
	defer asked.answer()

	s, err := c.load(working, lease, key)
	if err == nil {
		err = reconcileCluster(working, s, asked)
	} else {
		asked.fail(err)
		// The database is away, so no apiserver is ready either.
		if h := c.find(key); h != nil {
			h.startup.attempts.ResetDeadline()
		}
	}
	switch {
	case err == nil:
		return reconcile.Result{RequeueAfter: s.status.requeueAfter}, nil
	case client.IgnoreNotFound(err) == nil || ctx.Err() != nil:
		return reconcile.Result{}, nil
	case lease.Err() == nil && !errors.Is(err, restore.ErrElsewhere):
		c.options.Log.Warn("cannot reconcile the cluster", "cluster", key.String(), "err", err)
	}
	return reconcile.Result{RequeueAfter: retryInterval}, nil
}

// load reads a cluster, and finds its instance and its appliance. A cluster that is gone is a not-found error.
func (c *Controller) load(ctx, lease context.Context, key types.NamespacedName) (*scope, error) {
	if lease.Err() != nil {
		return nil, errNoLease
	}
	a := assignment{Options: c.options}
	defer a.stopUnusedSpare()
	cluster, errRead := a.readAndAssign(ctx, key)
	var holder ha.Holder
	if errRead == nil {
		holder, errRead = c.options.Placement.Holder(ctx, cluster.Status.Instance)
	}
	if client.IgnoreNotFound(errRead) != nil {
		return nil, errRead
	}

	h, facts := c.find(key), lifecycle.PlacementFacts{Self: c.options.Placement.Appliance}
	if errRead == nil {
		facts.Instance, facts.Recorded, facts.Holder, facts.Epoch = cluster.Status.Instance, cluster.Status.Appliance, holder.Appliance, holder.Epoch
	}
	if h != nil {
		facts.LocalInstance, facts.LocalEpoch = h.Instance.ID, h.epoch
	}
	placement := lifecycle.DecidePlacement(facts)
	if placement.Release {
		if err := c.release(ctx, h, placement.Forget); err != nil {
			return nil, err
		}
	}
	if errRead != nil {
		return nil, errRead
	}
	if placement.Register {
		var err error
		if h, err = c.register(cluster, a.takeSpare(cluster.Status.Instance), holder.Epoch, placement); err != nil {
			return nil, err
		}
	}
	s := newScope(c.options, h, cluster)
	s.holder, s.placement = holder, placement
	if !placement.Relay {
		cluster.Status.Appliance = facts.Self
		h.lease.set(lease)
	}
	return s, nil
}

// register gives a cluster its endpoint and a handle on its instance, which is a spare's if it has taken one.
func (c *Controller) register(cluster *api.Cluster, spare *controlplane.Instance, epoch int64, placement lifecycle.Placement) (*hosted, error) {
	o, id, key := c.options, cluster.Status.Instance, client.ObjectKeyFromObject(cluster)
	h := &hosted{
		Entry: &registry.Entry{Key: key, Account: cluster.Spec.Account, Instance: spare, Log: o.Log.With("cluster", key.String()), Enqueue: func() { c.Enqueue(key) }},
		epoch: epoch, limiter: storage.Limiter{Tally: &c.tally, DiskFull: o.Host.DiskFull}, startup: startup{generation: cluster.Generation},
	}
	owner := controlplane.Owner{Log: h.Log, Changed: h.Enqueue}
	if epoch != 0 {
		owner.Turn = &kine.Turn{Epoch: epoch, Held: h.lease.valid}
	}
	if spare != nil {
		h.Log.Info("the cluster takes a spare", "instance", id)
		spare.SetOwner(owner)
	} else {
		h.Instance = o.Host.Instance(id, owner)
	}
	h.Wake = func() { h.sleep.wake(h.Enqueue) }
	h.Endpoint = o.Endpoints.New(apiproxy.Options{
		Label: cluster.HostLabel(), Account: cluster.Spec.Account, Wake: h.Wake, Vault: o.Vaults.Of(id), Log: h.Log,
		Share: h.Instance.Share, Record: func(ctx context.Context, cert *x509.Certificate) error {
			return o.Credentials.Record(ctx, h.Entry, cert)
		},
	})
	h.lease.proxy, h.Held = h.Endpoint.Proxy, h.lease.valid
	if placement.TakeOver {
		h.Log.Info("taking the cluster over", "from", cluster.Status.Appliance)
	}
	// Processes may have outlived an earlier daemon here, while the cluster moved to another appliance.
	if placement.Relay {
		if err := h.Instance.Stop(); err != nil {
			return nil, err
		}
	}
	o.Registry.Add(h.Entry)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.hosted[key] = h
	return h, nil
}

// release ends all that this daemon has of an instance. With gone, no cluster has that any more: it was destroyed or replaced,
// or someone removed the finalizer and left an orphan.
func (c *Controller) release(ctx context.Context, h *hosted, gone bool) error {
	h.lease.stopWatching()
	err := h.Release()
	if gone {
		c.tally.Forget(h.Instance.ID)
		if !h.deleter.finished {
			c.options.Orphans.Enqueue()
		}
		if err == nil {
			err = c.options.Placement.Forget(ctx, h.Instance.ID)
		}
	}
	if err != nil {
		return err
	}
	c.options.Registry.Remove(h.Entry)
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.hosted, h.Key)
	return nil
}

// Close stops every cluster and keeps its data. The manager must have stopped.
func (c *Controller) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	var stops sync.WaitGroup
	for _, h := range c.all() {
		stops.Go(func() {
			if err := shutDown(ctx, c.options, h); err != nil {
				h.Log.Warn("the cluster did not stop cleanly", "err", err)
			}
		})
	}
	stops.Wait()
}
