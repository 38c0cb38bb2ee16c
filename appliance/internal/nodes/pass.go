//go:build linux

package nodes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/appliance/internal/nodes/hub"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
)

const (
	passTimeout = time.Minute
	// A webhook may hang each write in a cluster. tenantTimeout bounds one, and half of a pass bounds them all.
	tenantTimeout = 15 * time.Second
	// busyInterval is the pause between passes while a time limit runs, and steadyInterval while there are only ready nodes.
	busyInterval   = 2 * time.Second
	steadyInterval = 15 * time.Second
	clusterField   = "spec.clusterRef.name"
)

// A pass is one look at one cluster's nodes.
type pass struct {
	*Manager
	*fleet
	key types.NamespacedName
	log *slog.Logger
	cfg config.Nodes
	now time.Time

	// cluster is nil if it is gone, or if another appliance holds it. elsewhere is true in the second case.
	cluster   *api.Cluster
	elsewhere bool
	terms     quota.Settings
	claims    []*api.NodeClaim
	// orphans counts the claims that are kept for another instance, and are not among claims.
	orphans int
	// saved has each claim's status as it is stored, and known each node's record.
	saved map[string]*api.NodeClaimStatus
	known map[string]records.Node
	// releasing is true if the rented nodes are to go. If that is only because of a stop, stopped is true too, and
	// those that hold volumes stay.
	releasing, stopped bool

	// tenant is nil unless the cluster is awake, and view unless it serves and can be read.
	tenant *plane
	view   *view.View
	// stale are the Nodes that a backup brought back from an earlier machine of the same name. The view does not have them.
	stale []view.Node
	link  api.ClusterLinkStatus
	// pathOpen is true if a node that is silent has only itself to blame.
	pathOpen bool

	plan scaling.Plan
	// waiting says why no claim was made for a node that is missing.
	waiting error
	// busy asks for another pass soon.
	busy bool
}

func (m *Manager) claimsOf(ctx context.Context, cluster types.NamespacedName) (claims []*api.NodeClaim, err error) {
	var list api.NodeClaimList
	if err := m.Objects.List(ctx, &list, client.InNamespace(cluster.Namespace), client.MatchingFields{clusterField: cluster.Name}); err != nil {
		return nil, fmt.Errorf("list the claims: %w", err)
	}
	for i := range list.Items {
		claims = append(claims, &list.Items[i])
	}
	slices.SortStableFunc(claims, func(a, b *api.NodeClaim) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return claims, nil
}

// Reconcile makes one pass. It schedules its own retries.
func (m *Manager) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	passing, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	var again time.Duration
	err := m.look(passing, request.NamespacedName, func(p *pass) error {
		err := p.run(passing)
		if p.busy {
			again = busyInterval
		} else if len(p.claims)+len(p.known)+p.orphans > 0 {
			again = steadyInterval
		}
		return err
	})
	if err != nil && ctx.Err() == nil {
		again = busyInterval
		m.Log.Warn("a pass over the cluster's nodes failed", "cluster", request.String(), "err", err)
	}
	return reconcile.Result{RequeueAfter: again}, nil
}

// look reads a cluster with its claims, and calls do while no other pass over it runs. A cluster that another appliance
// holds counts as gone, since the nodes that were rented here can link only to this one.
func (m *Manager) look(ctx context.Context, key types.NamespacedName, do func(*pass) error) (err error) {
	p := &pass{Manager: m, key: key, log: m.Log.With("cluster", key.String()), cfg: m.Config().Nodes, cluster: new(api.Cluster)}
	switch err := m.Objects.Get(ctx, key, p.cluster); {
	case client.IgnoreNotFound(err) != nil:
		return err
	case err != nil || cmp.Or(p.cluster.Status.Appliance, m.Appliance) != m.Appliance:
		p.cluster, p.elsewhere, p.fleet, p.releasing = nil, err == nil, new(fleet), true
	case p.cluster.Status.Instance == "" || restoring(p.cluster):
		m.poke(key)
		return nil
	default:
		p.fleet = m.fleet(p.cluster.Status.Instance)
		if p.terms, err = quota.ForCluster(ctx, m.cache, p.cluster); err != nil {
			return err
		}
	}
	if forgotten := m.track(key, p.instance); forgotten != "" {
		m.hub.SetNodes(forgotten, hub.Cluster{}, nil)
	}
	p.passing.Lock()
	defer p.passing.Unlock()
	if p.handedOver {
		m.poke(key)
		return nil
	}
	if p.claims, err = m.claimsOf(ctx, key); err != nil {
		return err
	}
	known, err := m.Records.Nodes(ctx, p.instance)
	if err != nil {
		return err
	}
	p.now, p.saved, p.known = m.Clock.Now(), map[string]*api.NodeClaimStatus{}, map[string]records.Node{}
	for _, node := range known {
		p.known[node.Name] = node
	}
	for _, claim := range p.claims {
		p.saved[claim.Name] = claim.Status.DeepCopy()
	}
	if err := p.setOrphansAside(ctx); err != nil {
		return err
	}
	return do(p)
}

// track notes a cluster's instance, and forgets the fleet of an earlier one, whose id it returns.
func (m *Manager) track(key types.NamespacedName, instance string) (forgotten string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	// One that is still attached is dropped by the pass that follows its Detach.
	if before := m.fleets[m.instances[key]]; before != nil && before.instance != instance {
		if before.plane != nil {
			return ""
		}
		forgotten = before.instance
		delete(m.fleets, forgotten)
	}
	if m.instances[key] = instance; instance == "" {
		delete(m.instances, key)
	}
	return forgotten
}

// run goes on after a failure, so that one claim's trouble holds up no other.
func (p *pass) run(ctx context.Context) error {
	p.since.begin(p.now)
	defer p.since.lap()
	unread, err := p.gather(ctx)
	if err != nil {
		return err
	}
	failures := []error{unread, p.keepLink(ctx), p.recover(ctx)}
	for _, claim := range p.claims {
		if err := p.tend(ctx, claim); err != nil {
			failures = append(failures, fmt.Errorf("claim %s: %w", claim.Name, err))
		}
	}
	if p.cluster == nil {
		return errors.Join(failures...)
	}
	failures = append(failures, p.seat())
	if p.view != nil {
		failures = append(failures, p.scale(ctx), p.keepNodes(ctx), p.keepVolumes(ctx))
	}
	for _, claim := range p.claims {
		failures = append(failures, p.save(ctx, claim))
	}
	p.sumUp(errors.Join(failures...))
	return errors.Join(append(failures, p.wake(ctx))...)
}

// gather finds out what state the cluster is in. unread is why a cluster that serves has no view.
func (p *pass) gather(ctx context.Context) (unread, err error) {
	if p.cluster == nil {
		return nil, nil
	}
	shut := p.cluster.Condition(api.ConditionTenantPathShut).Status == metav1.ConditionTrue
	p.releasing = shut && p.cluster.DeletionTimestamp != nil
	if account := p.cluster.Spec.Account; account != "" && !p.releasing {
		// A revoked owner's front admits no kubelet, so each node would be lost and rented again.
		if p.releasing, err = p.Records.Denied(ctx, account); err != nil {
			return nil, err
		}
	}
	p.stopped = shut && !p.cluster.IsRunning() && !p.releasing
	p.releasing = p.releasing || p.stopped
	if p.tenant = p.planeOf(p.fleet); p.tenant != nil && !p.tenant.paused.Load() {
		if p.view, unread = p.tenant.watcher.View(); errors.Is(unread, informer.ErrNotSynced) {
			unread = nil
		}
	}
	if p.view != nil {
		p.setStaleAside()
	}
	return unread, nil
}

// wake starts a sleeping cluster that has been given a claim.
func (p *pass) wake(ctx context.Context) error {
	ready := p.cluster.Condition(api.ConditionReady)
	if ready.Reason != api.ReasonSleeping || ready.ObservedGeneration != p.cluster.Generation || !slices.ContainsFunc(p.claims, (*api.NodeClaim).Live) {
		return nil
	}
	before := p.cluster.DeepCopy()
	p.cluster.Spec.StartRequests++
	return p.Objects.Patch(ctx, p.cluster, client.MergeFrom(before))
}

// write does one thing in the cluster.
func (p *pass) write(ctx context.Context, step string, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, min(tenantTimeout, passTimeout/2-p.Clock.Now().Sub(p.now)))
	defer cancel()
	if err := do(ctx); client.IgnoreNotFound(client.IgnoreAlreadyExists(err)) != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	return nil
}

func (p *pass) maxClaims() int { return int(min(p.terms.Limits.ClaimsPerCluster, math.MaxInt32)) }

func (p *pass) claim(name string) *api.NodeClaim {
	if at := slices.IndexFunc(p.claims, func(claim *api.NodeClaim) bool { return claim.Name == name }); at >= 0 {
		return p.claims[at]
	}
	return nil
}

// belongs reports whether a node has a right to be in the cluster: its claim lives, or it joined and its claim may yet be made again.
func (p *pass) belongs(name string) bool {
	if claim := p.claim(name); claim != nil {
		return claim.Live() && claim.Status.Instance == p.instance
	}
	return p.known[name].LinkKey != nil
}
