//go:build linux

package gateway

import (
	"context"
	"errors"
	"time"

	"github.com/bluesky-social/indigo/atproto/identity"

	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/internal/sleep"
)

const (
	sweepInterval = time.Hour
	// goneSweeps is how many sweeps in a row must find a key gone. A revocation is permanent, and a did:web can lapse for a day.
	goneSweeps = 72
)

// RevokeLostKeys runs until ctx ends, and revokes the owners of clusters whose DIDs no longer have a key.
func (s *Servers) RevokeLostKeys(ctx context.Context) error {
	missed := map[string]int{}
	for sleep.For(ctx, sweepInterval) {
		var gone []string
		missed, gone = tally(missed, s.lookUpOwners(ctx))
		for _, did := range gone {
			if err := s.Options.Clusters.Deny(ctx, did); err != nil {
				s.Options.Log.Error("cannot revoke an account whose key is gone", "account", did, "err", err)
			} else {
				s.Options.Log.Warn("revoked an account whose key is gone", "account", did)
			}
		}
	}
	return nil
}

// lookUpOwners returns, for each owner that is not revoked, why its key cannot be had, or nil.
func (s *Servers) lookUpOwners(ctx context.Context) map[string]error {
	found := map[string]error{}
	for _, running := range s.List() {
		if running.service.Load() == nil {
			continue
		}
		clusters, _ := quota.ClustersOf(ctx, s.Options.Cache, running.gateway.Load()) // an error only delays a revocation
		for _, c := range clusters {
			did := c.Spec.Account
			if _, seen := found[did]; seen || did == "" || running.service.Load().CheckDeny(ctx, did) != nil {
				continue
			}
			owner, err := running.network.Identity(ctx, did)
			if err == nil {
				_, err = owner.PublicKey()
			}
			found[did] = err
		}
	}
	return found
}

// tally counts the sweeps in a row that found each key gone. A resolver that does not answer proves nothing, and resets the count.
func tally(before map[string]int, found map[string]error) (missed map[string]int, gone []string) {
	missed = map[string]int{}
	for did, err := range found {
		if errors.Is(err, atproto.ErrNotFound) || errors.Is(err, identity.ErrKeyNotDeclared) {
			if missed[did] = before[did] + 1; missed[did] >= goneSweeps {
				gone = append(gone, did)
			}
		}
	}
	return missed, gone
}
