//go:build linux

package gateway

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/bluesky-social/indigo/atproto/identity"

	"github.com/berth/berth/components/atproto"
)

const (
	sweepInterval = time.Hour
	// goneSweeps is how many sweeps running must find a key gone. A deny is for good, and a did:web can lapse for a day.
	goneSweeps = 72
)

// sweep revokes the owners whose DIDs no longer have a key.
func (r *Reconciler) sweep(ctx context.Context) error {
	missed := map[string]int{}
	for tick := time.Tick(sweepInterval); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
		var gone []string
		missed, gone = tally(missed, r.lookUpOwners(ctx))
		for _, did := range gone {
			if err := r.Clusters.Deny(ctx, did); err != nil {
				r.Log.Error("cannot revoke an account whose key is gone", "account", did, "err", err)
			} else {
				r.Log.Warn("revoked an account whose key is gone", "account", did)
			}
		}
	}
}

// lookUpOwners returns, for each owner that is not revoked, why its key cannot be had, or nil.
func (r *Reconciler) lookUpOwners(ctx context.Context) map[string]error {
	r.mu.Lock()
	doors := slices.Collect(maps.Values(r.doors))
	r.mu.Unlock()
	found := map[string]error{}
	for _, d := range doors {
		if d.service.Load() == nil {
			continue
		}
		held, _ := clustersOf(ctx, r.Cache, d.gateway.Load()) // then no one is looked at
		for _, c := range held {
			did := c.Spec.Account
			if _, seen := found[did]; seen || did == "" || d.service.Load().CheckDeny(ctx, did) != nil {
				continue
			}
			owner, err := d.network.Identity(ctx, did)
			if err == nil {
				_, err = owner.PublicKey()
			}
			found[did] = err
		}
	}
	return found
}

// tally counts the sweeps running that found each key gone. A resolver that is away shows nothing, and starts the count anew.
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
