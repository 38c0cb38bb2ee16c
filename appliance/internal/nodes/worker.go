//go:build linux

package nodes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/autoscaler"
	"github.com/berth/berth/appliance/internal/controller/clusterlink"
	"github.com/berth/berth/appliance/internal/controller/localnode"
	"github.com/berth/berth/appliance/internal/controller/localvolume"
	"github.com/berth/berth/appliance/internal/controller/node"
	"github.com/berth/berth/appliance/internal/controller/nodeclaim"
	"github.com/berth/berth/appliance/internal/controller/parking"
	"github.com/berth/berth/appliance/internal/controller/volume"
	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/appliance/internal/nodes/hub"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
)

const (
	reconcileTimeout = time.Minute
	// busyInterval is the pause between reconciles while a time limit runs, and idleInterval while all nodes are ready.
	busyInterval = 2 * time.Second
	idleInterval = 15 * time.Second
)

// The worker runs the controllers of one cluster's nodes, one after another on one snapshot.
type worker struct {
	observer  *observer
	store     *inventory.Store
	instances *Instances
	summaries *Claims
	clock     Clock

	links      *clusterlink.Controller
	local      *localnode.Controller
	claims     *nodeclaim.Controller
	autoscaler *autoscaler.Controller
	volumes    *volume.Controller
}

// Reconcile schedules its own retries.
func (w *worker) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	again, err := w.reconcile(ctx, request.NamespacedName)
	if err != nil && ctx.Err() == nil {
		again = busyInterval
		w.store.Log.Warn("cannot reconcile the cluster's nodes", "cluster", request.String(), "err", err)
	}
	return reconcile.Result{RequeueAfter: again}, nil
}

func (w *worker) reconcile(ctx context.Context, key types.NamespacedName) (again time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, reconcileTimeout)
	defer cancel()
	err = w.observer.withSnapshot(ctx, key, func(s *inventory.Snapshot, in *instance) error {
		err := w.runControllers(ctx, s, in)
		if s.Busy {
			again = busyInterval
		} else if s.Polled || len(s.Claims)+len(s.Records)+len(s.Orphans) > 0 {
			again = idleInterval
		}
		return err
	})
	return again, err
}

// runControllers goes on after a failure, so that one controller's trouble delays no other.
func (w *worker) runControllers(ctx context.Context, s *inventory.Snapshot, in *instance) error {
	s.Memory.Timers.Begin(s.Now)
	endpoint, err := w.observer.observeTenant(s, in)
	if s.Cluster != nil {
		err = errors.Join(err, w.observeVolumes(ctx, s))
	}
	err = errors.Join(err, w.local.Claim(ctx, s), w.links.Reconcile(ctx, s), w.claims.Reconcile(ctx, s))
	if s.Cluster == nil {
		return err
	}
	err = errors.Join(err, w.links.SyncAllowedNodes(s, endpoint, w.clock.Jump()))
	var plan scaling.Plan
	if s.View != nil {
		errScale := parking.Reconcile(ctx, w.store, s)
		if !s.Parked {
			plan, errScale = w.autoscaler.Reconcile(ctx, s)
		}
		err = errors.Join(err, errScale, node.Reconcile(ctx, s), localvolume.Reconcile(ctx, s))
	}
	localnode.Run(s)
	if a := in.attached.Load(); a != nil && a.metrics != nil && s.View != nil {
		err = errors.Join(err, s.Tenant.Write(ctx, "offer the Metrics API", func(ctx context.Context) error { return a.metrics.Offer(ctx, wantsMetrics(s)) }))
	}
	err = errors.Join(err, w.volumes.Reconcile(ctx, s))
	for _, claim := range s.Claims {
		err = errors.Join(err, w.store.SaveClaim(ctx, s, claim))
	}
	if len(plan.Cordon) > 0 || s.Parked && len(s.Claims) > 0 {
		// A drain goes on in the next reconcile, which sees any pod that was placed before the cordon.
		w.instances.Enqueue(s.Key)
	}
	w.summaries.publish(s.Key, in, summarize(s, plan, err))
	return errors.Join(err, w.wakeCluster(ctx, s))
}

// wantsMetrics is false for a cluster without nodes. Its apiserver would otherwise report a missing API for a moment after each wake.
func wantsMetrics(s *inventory.Snapshot) bool {
	return len(s.View.Nodes) > 0 && ptr.Deref(s.Cluster.Spec.Metrics, true)
}

// observeVolumes also gives the nodes that are about to be released their last chance to write.
func (w *worker) observeVolumes(ctx context.Context, s *inventory.Snapshot) error {
	// The first reconcile comes before any volume is made.
	if s.Memory.Since.IsZero() {
		s.Memory.Since = s.Now
		if err := w.instances.volumes.Of(s.Instance).Store.Clean(); err != nil {
			w.store.Log.Warn("cannot remove the leftovers of volumes", "cluster", s.Key.String(), "err", err)
		}
	}
	err := w.volumes.Observe(s)
	leaving := slices.DeleteFunc(connectedNodes(s.Volumes), func(node string) bool { return s.Release == inventory.ReleaseNone && s.Allowed(node) })
	w.instances.hub.SyncVolumes(ctx, s.Instance, leaving)
	return err
}

// wakeCluster starts a sleeping cluster that has been given a claim.
func (w *worker) wakeCluster(ctx context.Context, s *inventory.Snapshot) error {
	ready := s.Cluster.Condition(api.ConditionReady)
	if ready.Reason != api.ReasonSleeping || ready.ObservedGeneration != s.Cluster.Generation || !slices.ContainsFunc(s.Claims, (*api.NodeClaim).Live) {
		return nil
	}
	before := s.Cluster.DeepCopy()
	s.Cluster.Spec.StartRequests++
	return w.store.Objects.Patch(ctx, s.Cluster, client.MergeFrom(before))
}

// The observer takes snapshots.
type observer struct {
	appliance string
	store     *inventory.Store
	instances *Instances
	hub       linkHub
	clock     Clock
	config    func() *config.Config
}

// withSnapshot calls do with a snapshot, while nothing else changes that cluster's claims. If the cluster is between two
// instances, it enqueues the cluster instead. One that another appliance runs counts as gone, since the nodes that were
// rented here can link only to this one.
func (o *observer) withSnapshot(ctx context.Context, key types.NamespacedName, do func(*inventory.Snapshot, *instance) error) error {
	s, cluster, in := &inventory.Snapshot{Key: key, Config: o.config().Nodes}, new(api.Cluster), new(instance)
	err := o.store.Objects.Get(ctx, key, cluster)
	elsewhere := err == nil && runsElsewhere(cluster, o.appliance)
	switch {
	case client.IgnoreNotFound(err) != nil:
		return fmt.Errorf("read the cluster: %w", err)
	case err != nil || elsewhere:
	case cluster.Status.Instance == "" || restoring(cluster):
		o.instances.Enqueue(key)
		return nil
	default:
		s.Cluster, s.Instance, in = cluster, cluster.Status.Instance, o.instances.get(cluster.Status.Instance)
	}
	if forgotten := o.instances.track(key, s.Instance); forgotten != "" {
		o.hub.SetNodes(forgotten, hub.Cluster{}, nil)
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.handedOver {
		o.instances.Enqueue(key)
		return nil
	}
	s.Now, s.Memory = o.clock.Now(), &in.memory
	if err := o.store.Observe(ctx, s, elsewhere); err != nil {
		return err
	}
	return do(s, in)
}

// observeTenant adds what the nodes and the cluster's apiserver say, and returns what the hub connects the nodes to.
// Its error says why a cluster that serves has no view.
func (o *observer) observeTenant(s *inventory.Snapshot, in *instance) (hub.Cluster, error) {
	s.Reports = map[string]inventory.Report{}
	for name := range s.Records {
		report, up := o.hub.Report(s.Instance, name)
		s.Reports[name] = inventory.Report{Report: report, LinkUp: up}
	}
	endpoint, a := hub.Cluster{Images: &in.images}, in.attached.Load()
	if a == nil {
		return endpoint, nil
	}
	endpoint.Identity, endpoint.Proxy, endpoint.Changed = a.identity, a.proxy, a.enqueue
	endpoint.Volumes = o.instances.volumes.Of(s.Instance)
	s.Tenant = &inventory.Tenant{Client: a.client, Identity: a.identity, Local: a.local, Store: a.store, Deadline: time.Now().Add(reconcileTimeout / 2)}
	if s.Parked = a.parked.Load(); a.paused.Load() {
		return endpoint, nil
	}
	v, err := a.watcher.View()
	if err == nil {
		s.SetView(v)
	} else if errors.Is(err, informer.ErrNotSynced) {
		err = nil
	}
	return endpoint, err
}

func runsElsewhere(cluster *api.Cluster, appliance string) bool {
	return cmp.Or(cluster.Status.Appliance, appliance) != appliance
}

// restoring reports whether a restore in place is committed, and has yet to give the cluster its new instance.
func restoring(cluster *api.Cluster) bool {
	id := cluster.Annotations[api.RestoredAnnotation]
	return id != "" && id != cluster.Status.Instance
}
