//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clientretry "k8s.io/client-go/util/retry"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/records"
)

// An assignment gives a new cluster its finalizer and then its instance id, before any side effect.
type assignment struct {
	*Options
	// spare is the one that the cluster has taken from the pool, until it is registered.
	spare *controlplane.Instance
}

func (a *assignment) readAndAssign(ctx context.Context, key types.NamespacedName) (cluster *api.Cluster, err error) {
	err = clientretry.RetryOnConflict(clientretry.DefaultBackoff, func() error {
		cluster = new(api.Cluster)
		if err := a.Objects.Get(ctx, key, cluster); err != nil {
			return err
		}
		if err := a.Restores.Finish(ctx, cluster); err != nil {
			return err
		}
		if err := controller.AddFinalizer(ctx, a.Objects, cluster, lifecycle.Finalizer); err != nil || cluster.Status.Instance != "" {
			return err
		}
		if err := a.chooseInstance(ctx, cluster); err != nil {
			return err
		}
		return a.Objects.Status().Update(ctx, cluster)
	})
	return cluster, err
}

// chooseInstance prefers the orphan that the cluster asks for, and then a spare.
func (a *assignment) chooseInstance(ctx context.Context, cluster *api.Cluster) error {
	if recovered, err := a.recoverOrphan(ctx, cluster); recovered || err != nil {
		return err
	}
	// After a conflict the spec may be another, so the spare is chosen again.
	if a.spare != nil {
		a.Spares.Discard(ctx, a.spare)
		a.spare = nil
	}
	spec := cluster.Spec
	version, err := a.resolveVersion(cmp.Or(spec.Version, a.Host.Config().Kubernetes.Version))
	if err != nil {
		return err
	}
	id := controlplane.NewID()
	if cluster.IsRunning() && cluster.DeletionTimestamp == nil && spec.ServiceAccountIssuer == "" && len(spec.APIAudiences) == 0 &&
		spec.Features.IsZero() && !spec.PublishIssuer && spec.Limits.Memory == nil {
		if a.spare, err = a.Spares.Take(ctx, version); a.spare != nil {
			id = a.spare.ID
		}
	}
	cluster.Status = lifecycle.NewStatus(id, version)
	return err
}

// recoverOrphan gives a cluster the instance that its annotation names, and reports whether it did. A manifest that
// was copied from a recovered cluster has the annotation too, so an instance that is gone or another's is ignored.
func (a *assignment) recoverOrphan(ctx context.Context, cluster *api.Cluster) (bool, error) {
	id := cluster.Annotations[api.RecoveredAnnotation]
	if id == "" {
		return false, nil
	}
	orphan, err := a.Records.Definition(ctx, id)
	if errors.Is(err, records.ErrNoOrphan) || err == nil && orphan.Cluster.Spec.Account != cluster.Spec.Account {
		return false, nil
	} else if err != nil {
		return false, err
	}
	var all api.ClusterList
	if err := a.Objects.List(ctx, &all); err != nil {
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
	return true, nil
}

// takeSpare returns the spare if it has the id that the status names, or else nil.
func (a *assignment) takeSpare(id string) (spare *controlplane.Instance) {
	if a.spare != nil && a.spare.ID == id {
		spare, a.spare = a.spare, nil
	}
	return spare
}

// stopUnusedSpare keeps the data, since a write of the status whose answer was lost may name it. If none does, package gc removes it.
func (a *assignment) stopUnusedSpare() {
	if a.spare != nil {
		_ = a.spare.Stop() // the next start or the removal tries again
	}
}

// recordDefinition keeps a copy of the stored Cluster in the records, from which package gc can make it again if it is lost.
func recordDefinition(ctx context.Context, s *scope) error {
	h, c := s.hosted, s.status.stored
	now := &api.Cluster{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: c.Name, Labels: c.Labels}, Spec: c.Spec,
		Status: api.ClusterStatus{
			Instance: c.Status.Instance, FirstInstance: c.Status.FirstInstance,
			Slot: c.Status.Slot, Version: c.Status.Version, RetainedVersion: c.Status.RetainedVersion,
		},
	}
	if h.Instance.Port == 0 || c.DeletionTimestamp != nil || equality.Semantic.DeepEqual(now, h.defined) {
		return nil
	}
	if err := s.options.Records.Define(ctx, h.Instance.ID, now); err != nil {
		return err
	}
	h.defined = now
	return nil
}
