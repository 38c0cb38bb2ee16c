//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/gc"
	"github.com/berth/berth/appliance/internal/records"
)

// This file keeps a copy of each Cluster beside its leases, and gives a recovered Cluster its instance back.

func (r *Reconciler) newOrphanKeeper() *gc.Keeper {
	var dirs []string
	if r.Peers != nil {
		// An appliance keeps the files of a cluster that has moved on, until that is deleted.
		dirs = []string{r.Dir, filepath.Dir(r.upgradeBackups("any"))}
	}
	return gc.New(gc.Options{
		Objects: r.Objects, Records: r.Records, Dirs: dirs, Now: r.Clock.Now, Log: r.Log, Destroy: r.destroyCluster,
		Stop:           func(id string) error { return r.Group.Child(id).Remove() },
		DefaultVersion: func() string { return r.Config().Kubernetes.Version },
	})
}

// recordDefinition copies what a recovery needs of the stored Cluster, whenever that has changed.
func (p *pass) recordDefinition(ctx context.Context) error {
	c := p.saved
	now := &api.Cluster{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: c.Name, Labels: c.Labels}, Spec: c.Spec,
		Status: api.ClusterStatus{
			Instance: c.Status.Instance, FirstInstance: c.Status.FirstInstance,
			Slot: c.Status.Slot, Version: c.Status.Version, RetainedVersion: c.Status.RetainedVersion,
		},
	}
	if p.in.port == 0 || c.DeletionTimestamp != nil || equality.Semantic.DeepEqual(now, p.in.defined) {
		return nil
	}
	if err := p.Records.Define(ctx, p.in.id, now); err != nil {
		return err
	}
	p.in.defined = now
	return nil
}

// takeOrphan gives a new cluster the instance that its annotation names, and reports whether it did. A manifest that
// was copied from a recovered cluster has the annotation too, so an instance that is gone or another's is passed over.
func (r *Reconciler) takeOrphan(ctx context.Context, cluster *api.Cluster) (bool, error) {
	id := cluster.Annotations[api.RecoveredAnnotation]
	if id == "" {
		return false, nil
	}
	orphan, err := r.Records.Definition(ctx, id)
	if errors.Is(err, records.ErrNoOrphan) || err == nil && orphan.Cluster.Spec.Account != cluster.Spec.Account {
		return false, nil
	} else if err != nil {
		return false, err
	}
	var all api.ClusterList
	if err := r.Objects.List(ctx, &all); err != nil {
		return false, fmt.Errorf("list the clusters: %w", err)
	}
	for _, other := range all.Items {
		// Of two that ask at once, the one with the lower UID gets it.
		if other.Status.Instance == id || other.Status.Instance == "" && other.Annotations[api.RecoveredAnnotation] == id && other.UID < cluster.UID {
			return false, nil
		}
	}
	cluster.Status = orphan.Cluster.Status
	cluster.Status.Phase, cluster.Status.NodeExpiry = api.PhaseInitializing, new(int64(0))
	return true, r.Objects.Status().Update(ctx, cluster)
}
