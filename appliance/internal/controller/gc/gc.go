//go:build linux

// Package gc collects the instances whose Cluster object went without a teardown, as when someone removed its finalizer.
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
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/internal/channel"
)

const (
	// keepFor is how long an orphan can be recovered.
	keepFor = 7 * 24 * time.Hour
	// A sweep reads every cluster, so the pause after it is one sweepInterval longer for each clustersPerInterval.
	sweepInterval       = time.Minute
	clustersPerInterval = 100
	// debrisAfter outlasts the moments in which a spare or a restore has its record and no Cluster yet.
	debrisAfter = 5 * time.Minute
	// firstDefault is the Kubernetes that the first release gave to new clusters.
	firstDefault = "1.34.3"
)

// Records is what the collector needs of package records.
type Records interface {
	Instances(context.Context) ([]records.Instance, error)
	Spares(context.Context) ([]records.Spare, error)
	Restores(context.Context) ([]records.Restore, error)
	Definitions(context.Context) ([]records.Definition, error)
	Define(ctx context.Context, id string, cluster *api.Cluster) error
	SetOrphanedAt(ctx context.Context, id string, at *time.Time) error
	Credentials(ctx context.Context, id string) ([]api.Credential, error)
}

// Options are what a Collector works with.
type Options struct {
	// Objects reads without a cache.
	Objects client.Client
	Records Records
	Host    *controlplane.Host
	// Backups is export.UpgradeBackups.
	Backups interface{ Remove(label string) error }
	// Dirs each have a directory for some instances, named by the id.
	Dirs []string
	// Clock is the one by which orphans expire.
	Clock *safeclock.Clock
	Log   *slog.Logger
}

// Collector lists, recovers and finally destroys the orphans. It is safe for concurrent use.
type Collector struct {
	Options
	wake chan struct{}
	// last is the list that findOrphans last returned.
	last atomic.Pointer[[]api.Orphan]
	// clusters is how many findOrphans last saw.
	clusters atomic.Int64

	// mu keeps a recovery and a destruction of one orphan apart.
	mu sync.Mutex
	// debrisSince is when each instance that holds nobody's data was first seen.
	debrisSince map[string]time.Time
	// labels has the first instance of each cluster that a restore has moved on.
	labels map[string]bool
}

// New returns a collector that does nothing by itself until Start.
func New(o Options) *Collector { return &Collector{Options: o, wake: make(chan struct{}, 1)} }

// Start sweeps until ctx ends.
func (c *Collector) Start(ctx context.Context) error {
	for {
		if err := c.sweep(ctx); err != nil && ctx.Err() == nil {
			c.Log.Warn("cannot clean up after deleted clusters", "err", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(sweepInterval * time.Duration(1+c.clusters.Load()/clustersPerInterval)):
		case <-c.wake:
		}
	}
}

// Enqueue asks for a sweep now, since a Cluster has gone without a teardown.
func (c *Collector) Enqueue() { channel.Notify(c.wake) }

// sweep destroys what has been kept for long enough.
func (c *Collector) sweep(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	orphans, err := c.findOrphans(ctx)
	if err != nil {
		return err
	}
	for _, orphan := range orphans {
		if c.Clock.Now().Sub(*orphan.OrphanedAt) >= keepFor {
			c.Log.Warn("removing a lost cluster that nobody recovered", "cluster", orphan.Cluster.Name, "instance", orphan.Instance)
			err = errors.Join(err, c.destroyOrphan(ctx, orphan))
		}
	}
	for id, since := range c.debrisSince {
		if c.Clock.Now().Sub(since) >= debrisAfter {
			c.Log.Info("removing the leftovers of an unused instance", "instance", id)
			err = errors.Join(err, c.destroy(ctx, id, c.unusedLabel(id)))
		}
	}
	return err
}

// unusedLabel returns id, unless that was the first instance of a cluster which still has data.
func (c *Collector) unusedLabel(id string) string {
	if c.labels[id] {
		return ""
	}
	return id
}

func (c *Collector) destroyOrphan(ctx context.Context, orphan records.Definition) error {
	if err := c.destroy(ctx, orphan.Instance, cmp.Or(orphan.Cluster.HostLabel(), orphan.Instance)); err != nil {
		return err
	}
	c.Enqueue() // so that its alert goes
	return nil
}

// destroy also removes what the cluster with a label has kept across restores, if a label is given.
func (c *Collector) destroy(ctx context.Context, id, label string) error {
	if err := c.Backups.Remove(label); err != nil {
		return err
	}
	return c.Host.Destroy(ctx, id)
}

// findOrphans returns the orphans, oldest first, and records the time of those that are new. The caller must hold mu.
func (c *Collector) findOrphans(ctx context.Context) (orphans []records.Definition, err error) {
	found, err := c.inventory(ctx)
	if err != nil {
		return nil, err
	}
	c.clusters.Store(int64(len(found.clusters)))
	ids, debris := found.classify()
	debrisSince := map[string]time.Time{}
	for _, id := range debris {
		debrisSince[id] = cmp.Or(c.debrisSince[id], c.Clock.Now())
	}
	c.debrisSince, c.labels = debrisSince, map[string]bool{}
	for _, cluster := range found.clusters {
		c.labels[cluster.Status.FirstInstance] = true
	}
	for id, definition := range found.definitions {
		c.labels[definition.Cluster.Status.FirstInstance] = true
		// Another appliance may have taken it for an orphan in the moment before its recovery.
		if definition.OrphanedAt != nil && !slices.Contains(ids, id) {
			err = errors.Join(err, c.Records.SetOrphanedAt(ctx, id, nil))
		}
	}
	for _, id := range ids {
		orphan := found.definitions[id]
		if orphan.OrphanedAt == nil {
			if orphan, err = c.markOrphan(ctx, id, orphan); err != nil {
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
	c.last.Store(&listed)
	return orphans, err
}

// inventory reads the clusters last, so that one which is being made has its object before its record is seen without one.
func (c *Collector) inventory(ctx context.Context) (v inventory, err error) {
	for _, dir := range c.Dirs {
		entries, _ := os.ReadDir(dir) // there may be none
		for _, entry := range entries {
			v.dirs = append(v.dirs, entry.Name())
		}
	}
	var errInstances, errSpares, errRestores error
	v.instances, errInstances = c.Records.Instances(ctx)
	definitions, errDefinitions := c.Records.Definitions(ctx)
	v.spares, errSpares = c.Records.Spares(ctx)
	v.restores, errRestores = c.Records.Restores(ctx)
	if err := cmp.Or(errInstances, errDefinitions, errSpares, errRestores); err != nil {
		return v, err
	}
	v.definitions = map[string]records.Definition{}
	for _, definition := range definitions {
		v.definitions[definition.Instance] = definition
	}
	var clusters api.ClusterList
	if err := c.Objects.List(ctx, &clusters); err != nil {
		return v, fmt.Errorf("list the clusters: %w", err)
	}
	v.clusters = clusters.Items
	return v, nil
}

// markOrphan begins an orphan's week. One without a definition gets the owner of its kubeconfigs, and a name from its id.
func (c *Collector) markOrphan(ctx context.Context, id string, orphan records.Definition) (records.Definition, error) {
	if orphan.Instance == "" {
		credentials, err := c.Records.Credentials(ctx, id)
		if err != nil {
			return orphan, err
		}
		var owner string
		if len(credentials) > 0 && credentials[0].Subject != api.OperatorSubject {
			owner = credentials[0].Subject
		}
		orphan = records.Definition{Instance: id, Cluster: *api.NewCluster("lost-"+id, owner)}
		// Only the first release kept no definitions, and a newer default would skip minor versions.
		version := c.Host.Config().Kubernetes.Version
		if api.CheckUpgrade(version, firstDefault) != nil {
			version = firstDefault
		}
		orphan.Cluster.Status = api.ClusterStatus{Instance: id, Slot: "a", Version: version}
		if err := c.Records.Define(ctx, id, &orphan.Cluster); err != nil {
			return orphan, err
		}
	}
	orphan.OrphanedAt = new(c.Clock.Now())
	c.Log.Warn("a Cluster object is gone, and its data is kept", "cluster", orphan.Cluster.Name, "instance", id, "until", orphan.OrphanedAt.Add(keepFor))
	// Its processes may have outlived an earlier daemon.
	return orphan, errors.Join(c.Host.Kill(id), c.Records.SetOrphanedAt(ctx, id, orphan.OrphanedAt))
}

// List returns the orphans, oldest first.
func (c *Collector) List(ctx context.Context) (api.OrphanList, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, err := c.findOrphans(ctx); err != nil {
		return api.OrphanList{}, err
	}
	return api.OrphanList{Items: *c.last.Load()}, nil
}

// Alerts names the orphans that were last seen. It asks no database.
func (c *Collector) Alerts() (alerts []string) {
	for _, o := range *cmp.Or(c.last.Load(), new([]api.Orphan)) {
		alerts = append(alerts, fmt.Sprintf("%s: its Cluster object is gone, and its data is kept until %s: `berth cluster recover %s` brings it back, "+
			"and `berth cluster purge %[3]s` removes it now", o.Name, o.KeptUntil.UTC().Format(time.RFC3339), o.Instance))
	}
	return alerts
}

// find returns one orphan, or records.ErrNoOrphan. The caller must hold mu.
func (c *Collector) find(ctx context.Context, id string) (records.Definition, error) {
	orphans, err := c.findOrphans(ctx)
	if at := slices.IndexFunc(orphans, func(o records.Definition) bool { return o.Instance == id }); at >= 0 {
		return orphans[at], err
	}
	return records.Definition{}, cmp.Or(err, records.ErrNoOrphan)
}

// Purge destroys an orphan now.
func (c *Collector) Purge(ctx context.Context, id string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	orphan, err := c.find(ctx, id)
	if err == nil {
		err = c.destroyOrphan(ctx, orphan)
	}
	if err == nil {
		_, err = c.findOrphans(ctx)
	}
	return err
}

// Recover makes an orphan's Cluster again, under its old name if name is empty. That cluster's first reconcile takes the instance.
func (c *Collector) Recover(ctx context.Context, id, name string) (*api.Cluster, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	orphan, err := c.find(ctx, id)
	if err != nil {
		return nil, err
	}
	was := orphan.Cluster
	cluster := &api.Cluster{Spec: was.Spec, ObjectMeta: metav1.ObjectMeta{
		Namespace: was.Namespace, Name: cmp.Or(name, was.Name), Labels: maps.Clone(was.Labels), Annotations: map[string]string{api.RecoveredAnnotation: id},
	}}
	// The time to live would count from now, and delete what someone has just asked to have back.
	cluster.Spec.Running, cluster.Spec.DeleteAfter = new(true), nil
	cluster.Spec.Version = kubeversion.ForSpec(was.Spec.Version)
	if err := c.Objects.Create(ctx, cluster); err != nil {
		return nil, err
	}
	_, err = c.findOrphans(ctx)
	return cluster, err
}
