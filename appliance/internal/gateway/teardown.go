//go:build linux

package gateway

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
)

// releasePatience is how long a bidder that is away may hold a deletion up. Its guest then ends with its contract's time.
const releasePatience = 5 * time.Minute

// tearDown removes the clusters, then the contracts that are left, then the requesters, and last the secrets.
// It returns what it is waiting for, or "" when it is done.
func (p *pass) tearDown(ctx context.Context) (left string, err error) {
	g := p.g
	clusters, err := clustersOf(ctx, p.Objects, g)
	// In a group, the others have a gateway of the same name for theirs.
	if clusters = slices.DeleteFunc(clusters, func(c *api.Cluster) bool { return !p.Clusters.Runs(c) }); err != nil || len(clusters) > 0 {
		return remove(ctx, p.Objects, "clusters", clusters, err)
	}
	var list api.ComputeContractList
	if err := p.Objects.List(ctx, &list, client.MatchingLabels{api.GatewayLabel: string(g.UID)}); err != nil {
		return "", fmt.Errorf("list the gateway's contracts: %w", err)
	}
	var contracts []*api.ComputeContract
	for i, c := range list.Items {
		if c.DeletionTimestamp == nil || time.Since(c.DeletionTimestamp.Time) < releasePatience {
			contracts = append(contracts, &list.Items[i])
		}
	}
	if len(contracts) > 0 {
		return remove(ctx, p.Objects, "contracts", contracts, nil)
	}
	requesters, err := p.requesters(ctx, p.Objects)
	if err != nil || len(requesters) > 0 {
		return remove(ctx, p.Objects, "requesters", slices.Collect(maps.Values(requesters)), err)
	}
	p.shut(p.key)
	granted, err := p.Records.Accounts(ctx, string(g.UID))
	for _, did := range granted {
		err = errors.Join(err, p.Vault.Delete(ctx, accounts.GrantPath(g, did)))
	}
	if err := errors.Join(err, p.Vault.Delete(ctx, keyPath(g))); err != nil {
		return "", err
	}
	return "", p.Records.DropGateway(ctx, string(g.UID))
}

// remove deletes objects, and names the first few.
func remove[T client.Object](ctx context.Context, from client.Client, kind string, objects []T, err error) (string, error) {
	var names []string
	for _, o := range objects {
		if names = append(names, o.GetName()); o.GetDeletionTimestamp() == nil {
			err = errors.Join(err, client.IgnoreNotFound(from.Delete(ctx, o)))
		}
	}
	slices.Sort(names)
	return fmt.Sprintf("waiting for its %s to go, with %d left: %s", kind, len(names), strings.Join(names[:min(len(names), 5)], ", ")), err
}
