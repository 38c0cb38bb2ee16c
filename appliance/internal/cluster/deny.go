//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

// Deny revokes an account: the durable record first, then the front of each of its clusters. Their passes do the rest.
func (r *Reconciler) Deny(ctx context.Context, account string) error {
	if err := r.Records.Deny(ctx, account); err != nil {
		return err
	}
	// A pass begins with the cache's news of a cluster, so one that is missing there has yet to read the record.
	var clusters api.ClusterList
	if err := r.cache.List(context.WithoutCancel(ctx), &clusters, client.UnsafeDisableDeepCopy); err != nil {
		return fmt.Errorf("list the clusters: %w", err)
	}
	var fronts errgroup.Group
	for _, cluster := range clusters.Items {
		if cluster.Spec.Account == account {
			r.Poke(client.ObjectKeyFromObject(&cluster))
			fronts.Go(func() error { return r.tellFront(ctx, &cluster, (*front.Front).Deny) })
		}
	}
	return fronts.Wait()
}

// readDeny finds out whether the owner was revoked, and whether the cluster has finished acting on that.
func (p *pass) readDeny(ctx context.Context) (err error) {
	if p.cluster.Spec.Account == "" {
		return nil
	}
	if p.denied, err = p.Records.Denied(ctx, p.cluster.Spec.Account); err != nil || !p.denied {
		return err
	}
	p.in.withFront((*front.Front).Deny)
	p.in.closeIngresses()
	switch {
	case p.in.start != nil: // it has the lease
	case p.in.lease.OwnerErased:
		p.setCondition(api.ConditionRevocationPending, false, "Settled", "")
	default:
		p.setCondition(api.ConditionRevocationPending, true, "OwnerRevoked", "the front admits nobody; the owner's ServiceAccount goes when the store is next open")
		return p.Records.RevokeAll(ctx, p.in.id)
	}
	return nil
}

// eraseOwner removes a revoked owner's credentials. It works on the store, where no webhook can object.
func (r *Reconciler) eraseOwner(ctx context.Context, in *instance, subject string) error {
	if err := errors.Join(r.Records.RevokeAll(ctx, in.id), in.plane.store.Erase(ctx, kube.OwnerAccountKey(subject))); err != nil {
		return fmt.Errorf("remove the revoked owner: %w", err)
	}
	return r.Records.Advance(ctx, &in.lease, func(i *records.Instance) { i.OwnerErased = true })
}
