//go:build linux

package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
)

// begin reads a cluster and finds its instance. A cluster that is gone is a not-found error.
func (r *Reconciler) begin(ctx, lease context.Context, key types.NamespacedName) (*pass, error) {
	if lease.Err() != nil {
		return nil, errNoLease
	}
	p := &pass{Reconciler: r, cluster: new(api.Cluster)}
	defer func() {
		// The status may name it all the same, so its data is left to the next pass or else to the sweep.
		if p.spare != nil {
			_ = p.spare.release() // they remove its cgroup again
		}
	}()
	err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		*p.cluster = api.Cluster{}
		if err := r.Objects.Get(ctx, key, p.cluster); err != nil {
			return err
		}
		return p.enrol(ctx)
	})
	if err == nil {
		p.holder, err = r.holderOf(ctx, p.cluster)
	}
	if client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	p.in = r.instanceAt(key)
	// The teardown has finished, or someone removed the finalizer. Then its data is an orphan.
	gone := p.in != nil && (err != nil || p.in.id != p.cluster.Status.Instance)
	if gone || p.in != nil && p.in.epoch != p.holder.Epoch {
		if err := r.drop(ctx, p.in, gone); err != nil {
			return nil, err
		}
		p.in = nil
	}
	if err == nil && p.in == nil {
		err = p.newInstance()
	}
	if err != nil {
		return nil, err
	}
	if p.saved = p.cluster.DeepCopy(); !p.elsewhere() {
		p.cluster.Status.Appliance = r.Appliance
		p.in.holdUnder(lease)
	}
	return p, nil
}

// drop ends all that this daemon has of an instance that is gone, or has changed hands.
func (r *Reconciler) drop(ctx context.Context, in *instance, gone bool) error {
	err := in.release()
	if gone {
		r.stored.forget(in.id)
	}
	if gone && !in.teardown.finished {
		r.Orphans.Wake()
	}
	if err == nil && gone && r.Peers != nil {
		err = r.Peers.Forget(ctx, in.id)
	}
	if err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.instances, in.key)
	}
	return err
}

func (p *pass) newInstance() error {
	id, key := p.cluster.Status.Instance, client.ObjectKeyFromObject(p.cluster)
	p.in = &instance{
		id: id, label: p.cluster.HostLabel(), key: key, epoch: p.holder.Epoch, generation: p.cluster.Generation,
		nodes: p.Nodes.Instances, log: p.Log.With("cluster", key.String()),
	}
	p.in.plane.Group = p.Group.Child(id)
	// The kills that an earlier daemon saw are of unknown age.
	p.in.health.oomKills = p.in.plane.Group.OOMKills()
	if p.spare != nil && p.spare.id == id {
		p.inherit(p.in, p.spare)
		p.spare = nil
	}
	if p.elsewhere() {
		// Its members may have outlived an earlier daemon here.
		if err := p.in.stop(); err != nil {
			return err
		}
	} else if !p.Runs(p.cluster) {
		p.in.log.Info("taking the cluster over", "from", p.cluster.Status.Appliance)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.instances[key] = p.in
	return nil
}

// enrol gives a new cluster its finalizer and then its instance id, before any side effect.
func (p *pass) enrol(ctx context.Context) (err error) {
	r, cluster := p.Reconciler, p.cluster
	if err := r.takeRestored(ctx, cluster); err != nil {
		return err
	}
	if cluster.DeletionTimestamp == nil && controllerutil.AddFinalizer(cluster, finalizer) {
		if err := r.Objects.Update(ctx, cluster); err != nil {
			return err
		}
	}
	if cluster.Status.Instance != "" {
		return nil
	}
	if taken, err := r.takeOrphan(ctx, cluster); taken || err != nil {
		return err
	}
	// After a conflict the spec may be another, so the claim is made anew.
	if p.spare != nil {
		r.discard(ctx, p.spare)
	}
	id, version := newInstanceID(), cmp.Or(cluster.Spec.Version, r.Config().Kubernetes.Version)
	if p.spare, err = r.claimSpare(ctx, cluster, version); err != nil {
		return err
	} else if p.spare != nil {
		id = p.spare.id
	}
	cluster.Status = api.ClusterStatus{Phase: api.PhaseInitializing, Instance: id, Slot: "a", Version: version, NodeExpiry: new(int64(0))}
	return r.Objects.Status().Update(ctx, cluster)
}

func newInstanceID() string {
	var id [8]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}
