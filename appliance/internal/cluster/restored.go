//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
)

// This file finishes the restores that were committed, and undoes the others.

var errRestoring = errors.New("another appliance of the group is restoring the cluster: try again in a moment")

// takeRestored moves a cluster to the instance that a restore has committed. It begins a pass, and can be repeated after any step.
func (r *Reconciler) takeRestored(ctx context.Context, cluster *api.Cluster) error {
	id := cluster.Annotations[api.RestoredAnnotation]
	if id == "" {
		return nil
	}
	all, err := r.Records.Restores(ctx)
	if err != nil {
		return err
	}
	at := slices.IndexFunc(all, func(s records.Restore) bool {
		return s.Instance == id && keyOfRestore(s) == client.ObjectKeyFromObject(cluster)
	})
	if at >= 0 && cluster.Status.Instance != id {
		if by := all[at].Appliance; by != r.Appliance && r.Peers != nil && r.Peers.Alive(by) {
			return errRestoring
		}
		if err := r.switchInstance(ctx, cluster, all[at]); errors.Is(err, records.ErrNoRestore) {
			r.Log.Error("a restore is given up, since its data was reclaimed", "cluster", client.ObjectKeyFromObject(cluster).String())
		} else if err != nil {
			return fmt.Errorf("finish the restore: %w", err)
		}
	}
	delete(cluster.Annotations, api.RestoredAnnotation)
	if err := r.Objects.Update(ctx, cluster); err != nil || at < 0 {
		return err
	}
	if err := r.closeRestore(ctx, all[at]); err != nil {
		r.Log.Warn("what a restore left will be removed later", "instance", id, "err", err)
	}
	return nil
}

func (r *Reconciler) switchInstance(ctx context.Context, cluster *api.Cluster, s records.Restore) error {
	if s.Replaces != "" {
		var errRelease error
		r.withInstance(cluster, func(in *instance) { errRelease = in.release() })
		// The members may be a previous daemon's.
		if err := errors.Join(errRelease, r.Group.Child(s.Replaces).Remove()); err != nil {
			return err
		}
		if r.Peers != nil {
			// It stays with its loaded images and its nodes' links.
			if err := r.Peers.Take(ctx, s.Instance); err != nil {
				return err
			}
		}
	}
	if err := r.Records.HandOver(ctx, s); err != nil {
		return err
	}
	if account := cluster.Spec.Account; s.Denies && account != "" {
		if err := r.Deny(ctx, account); err != nil {
			return err
		}
	}
	if s.Replaces != "" {
		if err := r.Nodes.Claims.HandOver(ctx, keyOfRestore(s), s.Replaces, s.Instance); err != nil {
			return err
		}
	}
	if err := r.keepImages(s); err != nil {
		return fmt.Errorf("keep the loaded images: %w", err)
	}
	upgrade, err := r.keepUpgradeBackups(cluster, s.Version)
	if err != nil {
		return err
	}
	cluster.Status = api.ClusterStatus{
		Phase: api.PhaseInitializing, Instance: s.Instance, Slot: "a", Version: s.Version, NodeExpiry: new(int64(0)),
		FirstInstance: cluster.HostLabel(), Backups: cluster.Status.Backups, Upgrade: upgrade, AccountQuota: cluster.Status.AccountQuota,
	}
	if err := r.Objects.Status().Update(ctx, cluster); err != nil {
		return err
	}
	r.Log.Info("the cluster is restored", "cluster", keyOfRestore(s).String(), "instance", s.Instance, "replaces", s.Replaces)
	return nil
}

// keepImages moves the images that were loaded for the instance which is replaced, since no backup has them.
func (r *Reconciler) keepImages(s records.Restore) error {
	from, to := filepath.Join(r.Dir, s.Replaces, "images"), filepath.Join(r.Dir, s.Instance, "images")
	if _, err := os.Stat(from); s.Replaces == "" || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(to), 0o750); err != nil {
		return err
	}
	return os.Rename(from, to)
}

// closeRestore destroys whichever of a restore's two instances the cluster does not have, and forgets the restore.
// It leaves one alone that is committed and has yet to be taken.
func (r *Reconciler) closeRestore(ctx context.Context, s records.Restore) error {
	cluster := new(api.Cluster)
	if err := r.Objects.Get(ctx, keyOfRestore(s), cluster); client.IgnoreNotFound(err) != nil {
		return err
	}
	if cluster.Annotations[api.RestoredAnnotation] == s.Instance {
		return nil
	}
	unused := s.Instance
	if cluster.Status.Instance == s.Instance {
		unused = s.Replaces
	}
	if unused != "" {
		if err := r.destroy(ctx, unused); err != nil {
			return err
		}
	}
	return r.Records.EndRestore(ctx, s.Instance)
}

// SweepRestores removes what this appliance's restores have left, after a crash or a failure, until ctx ends.
func (r *Reconciler) SweepRestores(ctx context.Context) error {
	for tick := time.Tick(sweepInterval); ; {
		all, err := r.Records.Restores(ctx)
		for _, s := range all {
			if _, atWork := r.transfers.restoring.Load(s.Instance); !atWork && s.Appliance == r.Appliance {
				err = errors.Join(err, r.closeRestore(ctx, s))
			}
		}
		if err != nil && ctx.Err() == nil {
			r.Log.Warn("cannot remove what a restore left", "err", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
	}
}
