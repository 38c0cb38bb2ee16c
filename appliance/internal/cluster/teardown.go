//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/lifecycle"
)

const beingDeleted = "the cluster is being deleted"

// teardownState is the history of a teardown.
type teardownState struct {
	drainingSince, failingSince, retryAt time.Time
	failures                             int
	// begun is true once the status says that the path is shut, and finished once the data is gone.
	begun, finished bool
}

func (p *pass) tearDown(ctx context.Context, d lifecycle.Decision) error {
	in, state := p.in, &p.in.teardown
	if wait := time.Until(state.retryAt); wait > 0 {
		p.after(wait)
		return nil
	}
	if state.drainingSince.IsZero() {
		state.drainingSince = time.Now()
	}
	gates := lifecycle.Gates{
		Now: p.Clock.Now(), NodeExpiry: p.cluster.Status.NodeExpiry, Reachable: p.isTrue(api.ConditionReachable),
		Draining: time.Since(state.drainingSince),
	}
	gates.PathShut = in.traffic().InFlight == 0
	switch pass, blocked := gates.Pass(); {
	case state.begun:
	case blocked != "":
		message := "requests are still in flight, so nothing is destroyed yet"
		if blocked == api.ReasonSessionCapRefuses {
			message = "a node's session ends too soon, or at an unknown time, so nothing is destroyed yet"
		}
		p.report(d, message)
		p.setCondition(api.ConditionReachable, gates.Reachable, d.Reason, "")
		p.setCondition(api.ConditionTeardownBlocked, true, blocked, message)
		p.after(probeInterval)
		return nil
	case !pass:
		p.report(d, "waiting for requests in flight to end")
		p.after(drainInterval)
		return nil
	}
	if !state.begun {
		p.report(d, "removing the nodes, the members and the data")
		p.setCondition(api.ConditionTenantPathShut, true, d.Reason, "")
		p.setCondition(api.ConditionTeardownBlocked, false, d.Reason, "")
		if err := p.save(ctx); err != nil {
			return err
		}
		state.begun = true
	}
	wait, err := p.releasingNodes(ctx, d)
	if wait {
		return nil
	}
	if err == nil {
		err = in.release()
	}
	if err == nil {
		err = p.destroyCluster(ctx, in.id, in.label)
	}
	if err != nil {
		p.stumble(d, err)
		return nil
	}
	in.log.Info("the cluster is deleted")
	state.finished = true
	// The object is about to go, so its status is left as it is.
	in.port, p.cluster.Status.Members, p.cluster.Status.CompactionLag = 0, nil, 0
	p.saved = p.cluster.DeepCopy()
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		var latest api.Cluster
		if err := p.Objects.Get(ctx, in.key, &latest); err != nil || !controllerutil.RemoveFinalizer(&latest, finalizer) {
			return err
		}
		return p.Objects.Update(ctx, &latest)
	})
}

// stumble schedules the next try of a teardown step that failed.
func (p *pass) stumble(d lifecycle.Decision, err error) {
	state := &p.in.teardown
	if state.failures++; state.failures == 1 {
		state.failingSince = time.Now()
	}
	delay := lifecycle.TeardownDelay(state.failures)
	state.retryAt = time.Now().Add(delay)
	p.after(delay)
	p.in.log.Warn("a step of the teardown failed", "err", err, "retryIn", delay)
	p.report(d, err.Error())
	if time.Since(state.failingSince) >= lifecycle.FailingAfter {
		p.setCondition(api.ConditionTeardownBlocked, true, api.ReasonTeardownStepFailing, err.Error())
	}
}

// destroyCluster is destroy for a cluster's last instance, which takes what outlasts a restore too.
func (r *Reconciler) destroyCluster(ctx context.Context, id, label string) error {
	if label != "" {
		if err := os.RemoveAll(r.upgradeBackups(label)); err != nil {
			return fmt.Errorf("remove the backups from before its upgrades: %w", err)
		}
	}
	return r.destroy(ctx, id)
}

// destroy removes all that is bound to an instance id. It can be repeated. The leases go last, so that the sweep finds what is left.
func (r *Reconciler) destroy(ctx context.Context, id string) error {
	// What a crash leaves from here on is not whole, and must not be offered for recovery.
	if err := r.Records.Abandon(ctx, id); err != nil {
		return err
	}
	if err := r.Group.Child(id).Remove(); err != nil {
		return err
	}
	if err := errors.Join(r.Postgres.Drop(ctx, databaseName(id)), r.destroyVault(ctx, id)); err != nil {
		return err
	}
	r.Nodes.Instances.Remove(id)
	for _, dir := range []string{r.Dir, r.Sockets} {
		if err := os.RemoveAll(filepath.Join(dir, id)); err != nil {
			return fmt.Errorf("remove the cluster's files: %w", err)
		}
	}
	if err := errors.Join(r.Vault.Delete(ctx, BundlePath(id)), r.Vault.Delete(ctx, certificatesPath(id))); err != nil {
		return err
	}
	r.stored.forget(id)
	return r.Records.Release(ctx, id)
}
