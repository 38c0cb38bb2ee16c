//go:build linux

package gateway

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/berth/berth/appliance/api"
)

// watch says which changes call for a pass, and which wake the tenants' streams.
func (r *Reconciler) watch(mgr manager.Manager) error {
	concerned := handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, o client.Object) (requests []reconcile.Request) {
		var all api.GatewayList
		_ = r.Cache.List(ctx, &all, client.UnsafeDisableDeepCopy) // the next pass that is due makes up for it
		for i := range all.Items {
			if g := &all.Items[i]; concerns(g, o) {
				requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(g)})
			}
		}
		return requests
	})
	streams := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, o client.Object) []reconcile.Request {
		r.Changes.Note(o.GetNamespace())
		return nil
	})
	specs := builder.WithPredicates(predicate.GenerationChangedPredicate{})
	return builder.ControllerManagedBy(mgr).For(&api.Gateway{}, specs).
		Watches(&api.MarketRequester{}, concerned).Watches(&api.Cluster{}, concerned, specs).
		Watches(&api.Cluster{}, streams).Watches(&api.NodeClaim{}, streams).
		WatchesRawSource(source.Channel(r.pokes, &handler.EnqueueRequestForObject{})).
		WithOptions(controller.Options{MaxConcurrentReconciles: 8}).Complete(r)
}

func concerns(g *api.Gateway, o client.Object) bool {
	if c, ok := o.(*api.Cluster); ok {
		return holds(g, c)
	}
	ref := g.Spec.RequesterRef
	return o.GetLabels()[api.GatewayLabel] == string(g.UID) || ref != nil && o.GetNamespace() == g.Namespace && o.GetName() == ref.Name
}

// holds reports whether a cluster is a gateway's. In the profile requester, so is any of its DID that has no other.
func holds(g *api.Gateway, c *api.Cluster) bool {
	if c.Spec.Gateway.Name != "" {
		return types.NamespacedName(c.Spec.Gateway) == client.ObjectKeyFromObject(g)
	}
	return g.Spec.Profile == api.ProfileRequester && g.Status.DID != "" && c.Spec.Account == g.Status.DID
}

// clustersOf returns a gateway's. From the cache they are shared, and no one may change them.
func clustersOf(ctx context.Context, from client.Reader, g *api.Gateway) (held []*api.Cluster, err error) {
	var all api.ClusterList
	if err := from.List(ctx, &all, client.UnsafeDisableDeepCopy); err != nil {
		return nil, fmt.Errorf("list the clusters: %w", err)
	}
	for i := range all.Items {
		if holds(g, &all.Items[i]) {
			held = append(held, &all.Items[i])
		}
	}
	return held, nil
}

// poke asks for a pass. If many wait already, the next one that is due does it.
func (r *Reconciler) poke(g *api.Gateway) {
	select {
	case r.pokes <- event.GenericEvent{Object: g}:
	default:
	}
}
