//go:build linux

package gateway

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
)

// releaseTimeout is how long an unreachable bidder may delay a deletion. Its guest then runs until its contract expires.
const releaseTimeout = 5 * time.Minute

// tearDown deletes what a gateway has, and last its secrets. It returns what it is waiting for, or nil when it is done.
func (r *Reconciler) tearDown(ctx context.Context, g *api.Gateway) error {
	var contracts api.ComputeContractList
	clusters, errClusters := quota.ClustersOf(ctx, r.Objects, g)
	errContracts := r.Objects.List(ctx, &contracts, client.MatchingLabels{api.GatewayLabel: string(g.UID)})
	requesters, errRequesters := requestersOf(ctx, r.Objects, g)
	err := errors.Join(errClusters, errContracts, errRequesters)
	if err != nil {
		return err
	}
	// In a group, each appliance has a gateway of this name, and deletes the clusters that it runs.
	clusters = slices.DeleteFunc(clusters, func(c api.Cluster) bool { return !r.Clusters.Runs(&c) })

	kind, objects := nextToDelete(clusters, contracts.Items, requesters, time.Now())
	if len(objects) == 0 {
		r.Servers.Stop(client.ObjectKeyFromObject(g))
		return r.Servers.Erase(ctx, g)
	}
	var names []string
	for _, o := range objects {
		if names = append(names, o.GetName()); o.GetDeletionTimestamp() == nil {
			err = errors.Join(err, client.IgnoreNotFound(r.Objects.Delete(ctx, o)))
		}
	}
	if err != nil {
		return err
	}
	slices.Sort(names)
	return fmt.Errorf("waiting for its %s to go, with %d left: %s", kind, len(names), strings.Join(names[:min(len(names), 5)], ", "))
}

// nextToDelete decides the order: the clusters, then the contracts that are left, and then the requesters that release them.
func nextToDelete(clusters []api.Cluster, contracts []api.ComputeContract, requesters map[api.RequesterRef]*api.MarketRequester, now time.Time) (kind string, objects []client.Object) {
	for _, c := range clusters {
		objects = append(objects, &c)
	}
	if len(objects) > 0 {
		return "clusters", objects
	}
	for _, c := range contracts {
		if c.DeletionTimestamp == nil || now.Sub(c.DeletionTimestamp.Time) < releaseTimeout {
			objects = append(objects, &c)
		}
	}
	if len(objects) > 0 {
		return "contracts", objects
	}
	for _, requester := range requesters {
		objects = append(objects, requester)
	}
	return "requesters", objects
}
