//go:build linux

package restore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup/export"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/volumes"
)

const sweepInterval = time.Minute

// ErrElsewhere reports that another appliance has yet to finish a cluster's restore.
var ErrElsewhere = errors.New("another appliance of the group is restoring the cluster: try again in a moment")

// Finisher finishes the restores that were committed, and undoes the others. It is safe for concurrent use.
type Finisher struct {
	// Objects reads without a cache.
	Objects   client.Client
	Records   Records
	Host      *controlplane.Host
	Registry  *registry.Registry
	Placement *ha.Placement
	Nodes     Nodes
	Accounts  interface {
		Deny(ctx context.Context, account string) error
	}
	Upgrades *export.UpgradeBackups
	Volumes  *volumes.Service
	// ClustersDir has a directory for each instance.
	ClustersDir string
	Log         *slog.Logger

	// filling has the ids of the instances that a Restorer is still at work on.
	filling sync.Map
}

// Finish moves a cluster to the instance that a restore has committed, if there is one. Only the cluster's reconcile may
// call it. It can be repeated after any step.
func (f *Finisher) Finish(ctx context.Context, cluster *api.Cluster) error {
	id, key := cluster.Annotations[api.RestoredAnnotation], client.ObjectKeyFromObject(cluster)
	if id == "" {
		return nil
	}
	all, err := f.Records.Restores(ctx)
	if err != nil {
		return err
	}
	at := slices.IndexFunc(all, func(r records.Restore) bool { return r.Instance == id && keyOf(r) == key })
	if at >= 0 && cluster.Status.Instance != id {
		if by := all[at].Appliance; by != f.Placement.Appliance && f.Placement.Alive(by) {
			return ErrElsewhere
		}
		if err := f.switchInstance(ctx, cluster, all[at]); errors.Is(err, records.ErrNoRestore) {
			f.Log.Error("abandoning a restore, since its new instance has been removed", "cluster", key.String())
		} else if err != nil {
			return fmt.Errorf("finish the restore: %w", err)
		}
	}
	delete(cluster.Annotations, api.RestoredAnnotation)
	if err := f.Objects.Update(ctx, cluster); err != nil || at < 0 {
		return err
	}
	f.cleanUp(ctx, all[at])
	return nil
}

func (f *Finisher) switchInstance(ctx context.Context, cluster *api.Cluster, r records.Restore) error {
	if err := f.stopReplaced(r); err != nil {
		return err
	}
	if err := f.keepHere(ctx, r); err != nil {
		return err
	}
	if err := f.Records.Transfer(ctx, r); err != nil {
		return err
	}
	if account := cluster.Spec.Account; r.Denies && account != "" {
		if err := f.Accounts.Deny(ctx, account); err != nil {
			return err
		}
	}
	if err := f.moveNodesAndImages(ctx, r); err != nil {
		return err
	}
	if err := f.moveVolumes(r); err != nil {
		return err
	}
	upgrade, err := f.Upgrades.Keep(cluster, r.Version)
	if err != nil {
		return err
	}
	was, label := cluster.Status, cluster.HostLabel()
	cluster.Status = lifecycle.NewStatus(r.Instance, r.Version)
	cluster.Status.FirstInstance, cluster.Status.Backups, cluster.Status.Upgrade, cluster.Status.AccountQuota = label, was.Backups, upgrade, was.AccountQuota
	if err := f.Objects.Status().Update(ctx, cluster); err != nil {
		return err
	}
	f.Log.Info("the cluster is restored", "cluster", keyOf(r).String(), "instance", r.Instance, "replaces", r.Replaces)
	return nil
}

func (f *Finisher) stopReplaced(r records.Restore) (err error) {
	if r.Replaces == "" {
		return nil
	}
	if entry := f.Registry.Get(r.Replaces); entry != nil {
		err = entry.Release()
	}
	// The processes may be a previous daemon's.
	return errors.Join(err, f.Host.Kill(r.Replaces))
}

// keepHere has this appliance run a cluster of which it has volumes, or loaded images and nodes' links.
func (f *Finisher) keepHere(ctx context.Context, r records.Restore) error {
	if r.Replaces == "" {
		_, noImages := os.Stat(filepath.Join(f.ClustersDir, r.Instance, "images"))
		if restored, err := f.Volumes.Of(r.Instance).Store.List(); err != nil || len(restored) == 0 && noImages != nil {
			return err
		}
	}
	return f.Placement.Take(ctx, r.Instance)
}

// moveVolumes keeps those that the backup lacks, with their sessions. The others go with the instance that is replaced.
func (f *Finisher) moveVolumes(r records.Restore) error {
	if r.Replaces == "" {
		return nil
	}
	replaced := f.Volumes.Of(r.Replaces)
	replaced.Stop()
	return replaced.Store.MoveTo(f.Volumes.Of(r.Instance).Store)
}

// moveNodesAndImages keeps what no backup has.
func (f *Finisher) moveNodesAndImages(ctx context.Context, r records.Restore) error {
	if r.Replaces == "" {
		return nil
	}
	if err := f.Nodes.HandOver(ctx, keyOf(r), r.Replaces, r.Instance); err != nil {
		return err
	}
	from, to := filepath.Join(f.ClustersDir, r.Replaces, "images"), filepath.Join(f.ClustersDir, r.Instance, "images")
	if _, err := os.Stat(from); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := cmp.Or(os.MkdirAll(filepath.Dir(to), 0o750), os.Rename(from, to)); err != nil {
		return fmt.Errorf("move the loaded images to the restored cluster: %w", err)
	}
	return nil
}

// cleanUp destroys the instance that a restore has left unused, and forgets the restore. After a failure, Start tries again.
func (f *Finisher) cleanUp(ctx context.Context, r records.Restore) {
	cluster := new(api.Cluster)
	err := client.IgnoreNotFound(f.Objects.Get(ctx, keyOf(r), cluster))
	unused, final := unusedInstance(r, cluster)
	if err == nil && unused != "" {
		err = f.Host.Destroy(ctx, unused)
	}
	if err == nil && final {
		err = f.Records.EndRestore(ctx, r.Instance)
	}
	if err != nil && ctx.Err() == nil {
		f.Log.Warn("cannot clean up after a restore, and will try again", "instance", r.Instance, "err", err)
	}
}

// Start removes what this appliance's restores have left after a crash or a failure, until ctx ends.
func (f *Finisher) Start(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		all, err := f.Records.Restores(ctx)
		if err != nil && ctx.Err() == nil {
			f.Log.Warn("cannot list the unfinished restores", "err", err)
		}
		for _, r := range all {
			if _, atWork := f.filling.Load(r.Instance); !atWork && r.Appliance == f.Placement.Appliance {
				f.cleanUp(ctx, r)
			}
		}
	}, sweepInterval)
	return nil
}
