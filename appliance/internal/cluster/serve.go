//go:build linux

package cluster

import (
	"context"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

const (
	upkeepInterval = 10 * time.Second
	trimInterval   = 25 * time.Second
	busyWrites     = 100
	// bootstrapTimeout is long enough for a webhook that does not answer to be given up on.
	bootstrapTimeout = 25 * time.Second
	// reloadInterval is how often the controller-manager and the scheduler read their certificates again.
	reloadInterval = 5 * time.Minute
)

// rotateLogs runs in every phase, since a parked cluster has members too.
func (p *pass) rotateLogs() {
	if p.in.start != nil {
		return
	}
	for _, member := range p.in.plane.running() {
		p.after(upkeepInterval)
		if err := process.RotateLog(p.in.plane.Log(kube.Member(member.Name))); err != nil {
			p.in.log.Warn("a log was not rotated", "err", err)
		}
	}
}

func (p *pass) renewIfDue(ctx context.Context) error {
	plane, lifetime := &p.in.plane, time.Duration(p.Config().Certificates.Lifetime)
	if !plane.Due(lifetime) {
		return nil
	}
	tooSoon := plane.Left() < 2*reloadInterval
	if err := plane.renew(lifetime); err != nil || !tooSoon || plane.relieved {
		return err
	}
	return p.restartControllers(ctx)
}

// restartControllers leaves the front open, and does not wait for their checks.
func (p *pass) restartControllers(ctx context.Context) error {
	plane := &p.in.plane
	programs, err := p.Programs(ctx, p.cluster.Status.Version)
	if err != nil {
		return err
	}
	plane.stopMembers(controllers()...)
	for _, member := range controllers() {
		started, err := plane.Start(member, launchOf(p.Config(), p.cluster, p.in.health.lowMemory, programs))
		if err != nil {
			return err
		}
		p.keep(p.in, plane, member, started)
	}
	return nil
}

func (p *pass) openToTenant() {
	access := p.in.plane.access
	p.in.front.Open(front.Backend{Address: access.Address, Trusted: access.Trusted, Plain: access.Plain})
	p.in.refuseIfLapsed()
}

// serve admits tenant traffic, and then does what a running cluster needs from time to time.
func (p *pass) serve(ctx context.Context, d lifecycle.Decision) error {
	in, plane := p.in, &p.in.plane
	p.limitStore()
	p.openToTenant()
	if err := p.attachNodes(); err != nil {
		in.log.Error("the cluster's nodes cannot be served", "err", err)
	}
	p.serveIngresses()
	p.serveVault(ctx)
	in.served, in.attempts.since, in.attempts.cause = true, time.Time{}, nil
	if time.Since(in.attempts.endedAt) > steadyAfter {
		in.attempts.count = 0
	}
	p.setCondition(api.ConditionTenantPathShut, false, "Running", "")
	if p.reportUnwritable() {
		return nil
	}
	p.report(d, "")
	if !plane.bootstrapped && time.Until(plane.retryAt) <= 0 {
		if err := p.save(ctx); err != nil {
			return err
		}
		p.bootstrapAgain(ctx)
	}
	if plane.bootstrapped {
		p.setCondition(api.ConditionTenantBootstrapped, true, "Applied", "")
	}
	if err := p.upgrade(ctx); err != nil || in.roll != nil || p.cluster.Status.Upgrade.Phase == api.UpgradeWaiting {
		return err
	}
	if err := plane.limit(limitsOf(p.Config(), nil)); err != nil {
		in.log.Warn("the new limits are not in force", "err", err)
	}
	p.trim(ctx)
	return p.sleepIfIdle(ctx)
}

// trim has the apiserver give back the memory that it took for speed.
func (p *pass) trim(ctx context.Context) {
	plane := &p.in.plane
	if time.Until(plane.trimAt) > 0 {
		return
	}
	began, before := time.Now(), plane.trimRevision
	// A busy one collects by itself, and would only be held up.
	if plane.trimRevision = plane.store.Revision(); before > 0 && plane.trimRevision-before > busyWrites {
		plane.trimAt = began.Add(trimInterval)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if err := plane.access.CollectGarbage(ctx); err != nil {
		p.in.log.Debug("the apiserver keeps its garbage", "err", err)
	}
	// A large heap takes long, and gets no more than a hundredth of the time.
	plane.trimAt = time.Now().Add(max(trimInterval, 100*time.Since(began)))
}

func (p *pass) bootstrapAgain(ctx context.Context) {
	plane := &p.in.plane
	ctx, cancel := context.WithTimeout(ctx, bootstrapTimeout)
	defer cancel()
	err := plane.access.Bootstrap(ctx, p.tenant(p.in, p.cluster, p.denied))
	if plane.bootstrapped = err == nil; err != nil {
		plane.retryAt = time.Now().Add(3 * upkeepInterval)
		p.setCondition(api.ConditionTenantBootstrapped, false, "Failed", err.Error())
	}
}
