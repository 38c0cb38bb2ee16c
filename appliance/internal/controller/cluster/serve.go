//go:build linux

package cluster

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/quota/storage"
	"github.com/berth/berth/components/kube"
)

const (
	// bootstrapTimeout is long enough for a webhook that does not answer to be given up on.
	bootstrapTimeout = 25 * time.Second
	bootstrapRetry   = 30 * time.Second
)

// serve admits the tenant's requests, and then does what a running cluster needs from time to time.
func serve(ctx context.Context, s *scope, d lifecycle.Decision) error {
	h, in := s.hosted, s.instance
	limitStore(s)
	admitTenant(ctx, s)
	h.startup.served = true
	h.startup.attempts.Succeeded(time.Now())
	s.status.set(api.ConditionTenantPathShut, false, "Running", "")
	if d.Reason == api.ReasonDatabaseUnwritable {
		s.status.report(d, unwritableMessage(s.unwritable))
		s.status.requeue(retryInterval)
		return nil
	}
	s.status.report(d, "")
	if err := errors.Join(bootstrap(ctx, s), h.manifests.reconcile(ctx, s)); err != nil {
		return err
	}
	if err := h.upgrade.reconcile(ctx, s); err != nil || in.Rollout() != nil || s.cluster.Status.Upgrade.Phase == api.UpgradeWaiting {
		return err
	}
	if err := in.ApplyLimits(); err != nil {
		h.Log.Warn("the new limits are not in force", "err", err)
	}
	in.Health.CollectGarbage(ctx)
	return h.sleep.sleepIfIdle(ctx, s)
}

// admitTenant sends requests to the slot that serves, and tells the subscribers of it.
func admitTenant(ctx context.Context, s *scope) {
	to := s.instance.State().API.Transports()
	s.open(apiproxy.Backend{Address: to.Address, Trusted: to.Trusted, Plain: to.Plain})
	s.hosted.Publish(ctx, registry.Event{Kind: registry.Serving, Cluster: s.cluster, Revoked: s.ownerRevoked})
}

// bootstrap applies the hardening again after each start. It stores Ready first, since a tenant's webhook can hold it up.
func bootstrap(ctx context.Context, s *scope) error {
	retryAt := &s.hosted.startup.bootstrapAt
	if !s.instance.State().Bootstrapped && time.Until(*retryAt) <= 0 {
		if err := s.save(ctx); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, bootstrapTimeout)
		defer cancel()
		if err := s.instance.Bootstrap(ctx, s.spec()); err != nil {
			*retryAt = time.Now().Add(bootstrapRetry)
			s.status.set(api.ConditionTenantBootstrapped, false, "Failed", err.Error())
		}
	}
	if s.instance.State().Bootstrapped {
		s.status.set(api.ConditionTenantBootstrapped, true, "Applied", "")
	}
	return nil
}

// allowDeletions serves a cluster that ran out of memory, and gives it an ordinary start once enough has been deleted.
func allowDeletions(s *scope, d lifecycle.Decision) {
	low, to := s.instance.Health.LowMemory(), s.instance.State().API.Transports()
	limitStore(s)
	s.open(apiproxy.Backend{
		Address: to.Address,
		Trusted: kube.SmallPages{RoundTripper: to.Trusted, Limit: low.PageSize()},
		Plain:   kube.SmallPages{RoundTripper: to.Plain, Limit: low.PageSize()},
	})
	s.hosted.startup.attempts.Clear()
	s.status.report(d, low.Message())
	s.status.requeue(retryInterval)
	if s.instance.Health.FinishDeletions() {
		s.hosted.startup.setLowMemory(s, false)
	}
}

// readQuota also counts the cluster towards its account. One that is not awake counts with its last size.
func readQuota(ctx context.Context, s *scope) (err error) {
	c := s.cluster
	if s.quota, err = quota.ForCluster(ctx, s.options.Cache, c); err != nil {
		return err
	}
	limit := s.quota.Limits.StoredBytesPerAccount
	c.Status.AccountQuota = 0
	if c.Spec.Gateway.Name != "" {
		c.Status.AccountQuota = quota.ForStatus(limit)
	}
	if limit != math.MaxInt64 {
		last, store := c.Status.StoredBytes, s.instance.State().Store
		size := func() int64 { return last }
		if store != nil {
			size = func() int64 { return store.Usage().Objects }
		}
		s.hosted.limiter.Tally.Set(c.Subject(), s.instance.ID, size)
	}
	return nil
}

func limitStore(s *scope) {
	if store := s.instance.State().Store; store != nil {
		s.hosted.limiter.Apply(store, storage.Limits{
			Configured: s.instance.Configured().Limits, Account: s.cluster.Subject(), Quota: s.quota.Limits.StoredBytesPerAccount,
			RollingOut: s.instance.Rollout() != nil, LowMemory: s.instance.Health.LowMemory(),
		})
	}
}
