//go:build linux

package gateway

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
)

// attach has the clusters of a borrowed requester's DID rent through it.
func (p *pass) attach(ctx context.Context) error {
	if p.g.Spec.Profile != api.ProfileRequester || p.g.DeletionTimestamp != nil {
		return nil
	}
	held, err := clustersOf(ctx, p.Cache, p.g)
	for _, c := range held {
		if c.Spec.Gateway.Name == "" && c.DeletionTimestamp == nil {
			attached := c.DeepCopy()
			attached.Spec.Gateway = api.GatewayRef(p.key)
			if failed := p.Objects.Patch(ctx, attached, client.MergeFrom(c)); client.IgnoreNotFound(failed) != nil {
				err = fmt.Errorf("attach cluster %s: %w", c.Name, failed)
			}
		}
	}
	return err
}

// count writes the usage of each quota into the status.
func (p *pass) count(ctx context.Context) error {
	held, errClusters := clustersOf(ctx, p.Cache, p.g)
	granted, errAccounts := p.Records.Accounts(ctx, string(p.g.UID))
	contracts, allContracts, errContracts := quota.OpenContracts(ctx, p.Cache, p.g.UID)
	if err := errors.Join(errClusters, errAccounts, errContracts); err != nil {
		return err
	}
	clusters, stored, claims := map[string]int64{}, map[string]int64{}, int64(0)
	for _, c := range held {
		clusters[c.Spec.Account]++
		stored[c.Spec.Account] += c.Status.StoredBytes
		claims = max(claims, int64(c.Status.Nodes.Claims))
	}
	limits := quota.LimitsOf(p.g.Spec.Quota)
	row := func(name string, used, limit int64) api.QuotaUsage {
		return api.QuotaUsage{Name: name, Used: used, Limit: quota.ForStatus(limit)}
	}
	p.g.Status.Usage = []api.QuotaUsage{
		row("accounts", int64(len(granted)), limits.Accounts),
		row("clustersPerAccount", fullest(clusters), limits.ClustersPerAccount),
		row("storedBytesPerAccount", fullest(stored), limits.StoredBytesPerAccount),
		row("claimsPerCluster", claims, limits.ClaimsPerCluster),
		row("contracts", allContracts, limits.Contracts),
		row("contractsPerRequester", fullest(contracts), limits.ContractsPerRequester),
	}
	return nil
}

func fullest[K comparable](counts map[K]int64) int64 {
	return slices.Max(slices.AppendSeq([]int64{0}, maps.Values(counts)))
}
