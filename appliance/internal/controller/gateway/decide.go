//go:build linux

package gateway

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
)

func isStopped(g *api.Gateway) bool { return g.Spec.Stopped && g.DeletionTimestamp == nil }

// createsNothing reports whether a gateway may only keep the server and the requesters that it has.
func createsNothing(g *api.Gateway) bool { return g.Spec.Suspend || g.DeletionTimestamp != nil }

type action int

const (
	// leave keeps a server that is open, and opens none.
	leave action = iota
	stop
	open
)

// A serverDecision says what happens to a gateway's server, and has the part of the status that is known before.
type serverDecision struct {
	action     action
	network    api.MarketAccess
	did        string
	components []api.GatewayComponent
	// notReady keeps the gateway from being Ready, even if its server is opened.
	notReady error
}

func decideServer(g *api.Gateway, f facts) serverDecision {
	d := serverDecision{network: g.Spec.Network, did: g.Status.DID, notReady: f.specErr}
	switch {
	case f.specErr != nil:
		return d
	case isStopped(g):
		d.action = stop
		return d
	case g.Spec.Profile != api.ProfileRequester:
	case f.referenced == nil:
		d.notReady = fmt.Errorf("waiting for the requester %s, which does not exist", g.Spec.RequesterRef.Name)
		d.components = append(d.components, component("requester", d.notReady))
		return d
	default:
		// In the profile requester, the gateway has its requester's network and DID.
		d.network, d.did = f.referenced.Spec.Network, cmp.Or(f.referenced.Status.DID, d.did)
		d.components = append(d.components, component("requester", checkReady(f.referenced)))
		if !createsNothing(g) {
			d.notReady = checkReady(f.referenced)
		}
	}
	// A gateway that has served before keeps serving while it is suspended or its requester is not ready.
	if g.Status.Endpoint == "" && (createsNothing(g) || d.notReady != nil) {
		return d
	}
	d.components = append(d.components, component("vault", f.vaultErr))
	if f.vaultErr != nil {
		d.notReady = fmt.Errorf("waiting for the vault: %w", f.vaultErr)
	} else {
		d.action = open
	}
	return d
}

// decidePhase takes the result of sync or, for a gateway that is being deleted, of tearDown.
func decidePhase(g *api.Gateway, err error) (api.GatewayPhase, string) {
	switch {
	case g.DeletionTimestamp != nil:
		return api.GatewayDeleting, err.Error()
	case quota.IsInvalid(err):
		return api.GatewayFailed, err.Error()
	case err != nil:
		return api.GatewayProvisioning, err.Error()
	case g.Spec.Stopped:
		return api.GatewayPending, "stopped"
	case g.Spec.Suspend:
		return api.GatewaySuspended, "it makes no new cluster and rents no new VM"
	}
	return api.GatewayReady, ""
}

func component(name string, err error) api.GatewayComponent {
	if err != nil {
		return api.GatewayComponent{Name: name, Message: fmt.Sprintf("%.1000s", err)}
	}
	return api.GatewayComponent{Name: name, Ready: true}
}

// usage returns how much of each quota is used. For a quota per account, cluster or requester, that is the largest use.
func usage(g *api.Gateway, f facts) []api.QuotaUsage {
	clusters, stored, volumes, claims := map[string]int64{}, map[string]int64{}, map[string]int64{}, int64(0)
	for _, c := range f.clusters {
		clusters[c.Spec.Account]++
		stored[c.Spec.Account] += c.Status.StoredBytes
		volumes[c.Spec.Account] += c.VolumeBytes()
		claims = max(claims, int64(c.Status.Nodes.Claims))
	}
	limits := quota.LimitsOf(g.Spec.Quota)
	row := func(name string, used, limit int64) api.QuotaUsage {
		return api.QuotaUsage{Name: name, Used: used, Limit: quota.ForStatus(limit)}
	}
	return []api.QuotaUsage{
		row("accounts", int64(len(f.accounts)), limits.Accounts),
		row("clustersPerAccount", largest(clusters), limits.ClustersPerAccount),
		row("storedBytesPerAccount", largest(stored), limits.StoredBytesPerAccount),
		row("volumeBytesPerAccount", largest(volumes), limits.VolumeBytesPerAccount),
		row("claimsPerCluster", claims, limits.ClaimsPerCluster),
		row("contracts", f.allContracts, limits.Contracts),
		row("contractsPerRequester", largest(f.openContracts), limits.ContractsPerRequester),
	}
}

func largest[K comparable](counts map[K]int64) int64 {
	return slices.Max(slices.AppendSeq([]int64{0}, maps.Values(counts)))
}
