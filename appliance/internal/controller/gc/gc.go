//go:build linux

// Package gc looks after instances whose Cluster object went without a teardown, as when someone removed its finalizer.
//
// Such an orphan's database, keys and credential records are kept for a week, in which it can be recovered.
package gc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
)

const (
	// keepFor is how long an orphan can be recovered.
	keepFor       = 7 * 24 * time.Hour
	sweepInterval = time.Minute
	// debrisAfter outlasts the moments in which a spare or a restore has its leases and no Cluster yet.
	debrisAfter = 5 * time.Minute
)

// Options are what a Keeper works with.
type Options struct {
	// Objects reads without a cache.
	Objects client.Client
	Records *records.Records
	// Dirs each have a directory for some instances, named by the id.
	Dirs []string
	// DefaultVersion returns the Kubernetes version of new clusters.
	DefaultVersion func() string
	// Stop ends an instance's processes, and Destroy removes all that it has. With a label, which is the id of
	// a cluster's first instance, it also removes what that cluster keeps across restores.
	Stop    func(id string) error
	Destroy func(ctx context.Context, id, label string) error
	// Now is the clock by which orphans expire.
	Now func() time.Time
	Log *slog.Logger
}

// Keeper lists, recovers and finally destroys the orphans. It is safe for concurrent use.
type Keeper struct {
	Options
	wake chan struct{}
	// last is the list that the latest look found.
	last atomic.Pointer[[]api.Orphan]

	// mu keeps a recovery and a destruction of one orphan apart.
	mu sync.Mutex
	// debrisSince is when each piece of debris was first seen.
	debrisSince map[string]time.Time
	// labels has the first instance of each cluster that a restore has moved on.
	labels map[string]bool
}

// New returns a keeper that does nothing by itself until Start.
func New(o Options) *Keeper { return &Keeper{Options: o, wake: make(chan struct{}, 1)} }

// Start sweeps until ctx ends.
func (k *Keeper) Start(ctx context.Context) error {
	for tick := time.Tick(sweepInterval); ; {
		if err := k.sweep(ctx); err != nil && ctx.Err() == nil {
			k.Log.Warn("cannot look after what deleted clusters left", "err", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		case <-k.wake:
		}
	}
}

// Wake asks for a sweep now, since a Cluster has gone without a teardown.
func (k *Keeper) Wake() {
	select {
	case k.wake <- struct{}{}:
	default:
	}
}

// sweep destroys what has been kept for long enough.
func (k *Keeper) sweep(ctx context.Context) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	orphans, err := k.look(ctx)
	if err != nil {
		return err
	}
	for _, orphan := range orphans {
		if k.Now().Sub(*orphan.OrphanedAt) >= keepFor {
			k.Log.Warn("removing a lost cluster that nobody recovered", "cluster", orphan.Cluster.Name, "instance", orphan.Instance)
			err = errors.Join(err, k.destroy(ctx, orphan))
		}
	}
	for id, since := range k.debrisSince {
		if k.Now().Sub(since) >= debrisAfter {
			k.Log.Info("removing what an interrupted step left", "instance", id)
			err = errors.Join(err, k.Destroy(ctx, id, k.unusedLabel(id)))
		}
	}
	return err
}

// unusedLabel returns id, unless that was the first instance of a cluster which still has data.
func (k *Keeper) unusedLabel(id string) string {
	if k.labels[id] {
		return ""
	}
	return id
}

func (k *Keeper) destroy(ctx context.Context, orphan records.Definition) error {
	defer k.Wake()
	return k.Destroy(ctx, orphan.Instance, cmp.Or(orphan.Cluster.HostLabel(), orphan.Instance))
}

// look returns the orphans, oldest first, and records the time of those that are new. The caller must hold mu.
func (k *Keeper) look(ctx context.Context) (orphans []records.Definition, err error) {
	found, err := k.inventory(ctx)
	if err != nil {
		return nil, err
	}
	ids, debris := found.sort()
	debrisSince := map[string]time.Time{}
	for _, id := range debris {
		debrisSince[id] = cmp.Or(k.debrisSince[id], k.Now())
	}
	k.debrisSince, k.labels = debrisSince, map[string]bool{}
	for _, c := range found.clusters {
		k.labels[c.Status.FirstInstance] = true
	}
	for id, definition := range found.definitions {
		k.labels[definition.Cluster.Status.FirstInstance] = true
		// Another appliance may have taken it for an orphan in the moment before its recovery.
		if definition.OrphanedAt != nil && !slices.Contains(ids, id) {
			err = errors.Join(err, k.Records.SetOrphanedAt(ctx, id, nil))
		}
	}
	for _, id := range ids {
		orphan := found.definitions[id]
		if orphan.OrphanedAt == nil {
			if orphan, err = k.keep(ctx, id, orphan); err != nil {
				return nil, err
			}
		}
		orphans = append(orphans, orphan)
	}
	slices.SortFunc(orphans, func(a, b records.Definition) int { return a.OrphanedAt.Compare(*b.OrphanedAt) })
	listed := make([]api.Orphan, len(orphans))
	for i, o := range orphans {
		listed[i] = api.Orphan{
			Instance: o.Instance, Namespace: o.Cluster.Namespace, Name: o.Cluster.Name, Owner: o.Cluster.Spec.Account,
			Version: o.Cluster.Status.Version, LostAt: *o.OrphanedAt, KeptUntil: o.OrphanedAt.Add(keepFor),
		}
	}
	k.last.Store(&listed)
	return orphans, err
}

// inventory reads the clusters last, so that one which is being made has its object before its leases are seen without one.
func (k *Keeper) inventory(ctx context.Context) (v inventory, err error) {
	for _, dir := range k.Dirs {
		entries, _ := os.ReadDir(dir) // there may be none
		for _, entry := range entries {
			v.dirs = append(v.dirs, entry.Name())
		}
	}
	var errLeases, errSpares, errRestores error
	v.leases, errLeases = k.Records.Instances(ctx)
	definitions, errDefinitions := k.Records.Definitions(ctx)
	v.spares, errSpares = k.Records.Spares(ctx)
	v.restores, errRestores = k.Records.Restores(ctx)
	if err := cmp.Or(errLeases, errDefinitions, errSpares, errRestores); err != nil {
		return v, err
	}
	v.definitions = map[string]records.Definition{}
	for _, definition := range definitions {
		v.definitions[definition.Instance] = definition
	}
	var clusters api.ClusterList
	if err := k.Objects.List(ctx, &clusters); err != nil {
		return v, fmt.Errorf("list the clusters: %w", err)
	}
	v.clusters = clusters.Items
	return v, nil
}

// keep begins an orphan's week. One without a definition gets the owner of its kubeconfigs, and a name from its id.
func (k *Keeper) keep(ctx context.Context, id string, orphan records.Definition) (records.Definition, error) {
	if orphan.Instance == "" {
		credentials, err := k.Records.Credentials(ctx, id)
		if err != nil {
			return orphan, err
		}
		var owner string
		if len(credentials) > 0 && credentials[0].Subject != api.OperatorSubject {
			owner = credentials[0].Subject
		}
		orphan = records.Definition{Instance: id, Cluster: *api.NewCluster("lost-"+id, owner)}
		orphan.Cluster.Status = api.ClusterStatus{Instance: id, Slot: "a", Version: k.DefaultVersion()}
		if err := k.Records.Define(ctx, id, &orphan.Cluster); err != nil {
			return orphan, err
		}
	}
	orphan.OrphanedAt = new(k.Now())
	k.Log.Warn("a Cluster object is gone, and its data is kept", "cluster", orphan.Cluster.Name, "instance", id, "until", orphan.OrphanedAt.Add(keepFor))
	// Its members may have outlived an earlier daemon.
	return orphan, errors.Join(k.Stop(id), k.Records.SetOrphanedAt(ctx, id, orphan.OrphanedAt))
}

// List returns the orphans, oldest first.
func (k *Keeper) List(ctx context.Context) (api.OrphanList, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, err := k.look(ctx); err != nil {
		return api.OrphanList{}, err
	}
	return api.OrphanList{Items: *k.last.Load()}, nil
}

// Alerts names the orphans that were last seen. It asks no database.
func (k *Keeper) Alerts() (alerts []string) {
	for _, o := range *cmp.Or(k.last.Load(), new([]api.Orphan)) {
		alerts = append(alerts, fmt.Sprintf("%s: its Cluster object is gone, and its data is kept until %s: `berth cluster recover %s` brings it back, "+
			"and `berth cluster purge %[3]s` removes it now", o.Name, o.KeptUntil.UTC().Format(time.RFC3339), o.Instance))
	}
	return alerts
}

// find returns one orphan, or records.ErrNoOrphan. The caller must hold mu.
func (k *Keeper) find(ctx context.Context, id string) (records.Definition, error) {
	orphans, err := k.look(ctx)
	if at := slices.IndexFunc(orphans, func(o records.Definition) bool { return o.Instance == id }); at >= 0 {
		return orphans[at], err
	}
	return records.Definition{}, cmp.Or(err, records.ErrNoOrphan)
}

// Purge destroys an orphan now.
func (k *Keeper) Purge(ctx context.Context, id string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	orphan, err := k.find(ctx, id)
	if err == nil {
		err = k.destroy(ctx, orphan)
	}
	if err == nil {
		_, err = k.look(ctx)
	}
	return err
}

// Recover makes an orphan's Cluster again, under its old name if name is empty. That cluster's first pass takes the instance.
func (k *Keeper) Recover(ctx context.Context, id, name string) (*api.Cluster, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	orphan, err := k.find(ctx, id)
	if err != nil {
		return nil, err
	}
	was := orphan.Cluster
	cluster := &api.Cluster{Spec: was.Spec, ObjectMeta: metav1.ObjectMeta{
		Namespace: was.Namespace, Name: cmp.Or(name, was.Name), Labels: maps.Clone(was.Labels), Annotations: map[string]string{api.RecoveredAnnotation: id},
	}}
	// The time to live would count from now, and delete what someone has just asked to have back.
	cluster.Spec.Running, cluster.Spec.DeleteAfter = new(true), nil
	if err := k.Objects.Create(ctx, cluster); err != nil {
		return nil, err
	}
	_, err = k.look(ctx)
	return cluster, err
}
