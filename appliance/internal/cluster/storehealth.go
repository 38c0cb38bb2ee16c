//go:build linux

package cluster

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/postgres"
)

// This file puts faults of a cluster's database into its status.

// unwritable returns why the cluster's database takes no writes, or nil.
func (p *pass) unwritable() error {
	if store := p.store(); store != nil {
		return store.Health().Unwritable
	}
	if postgres.IsReadOnly(p.in.attempts.cause) {
		return postgres.ErrReadOnly
	}
	return nil
}

func unwritableMessage(cause error) string {
	return fmt.Sprintf("writes fail, and resume when PostgreSQL takes them again: %v", cause)
}

// reportUnwritable takes the place of Ready in a cluster that serves only reads, and reports whether it did.
func (p *pass) reportUnwritable() bool {
	cause := p.unwritable()
	if cause != nil {
		p.report(lifecycle.Decision{Phase: api.PhaseUnavailable, Reason: api.ReasonDatabaseUnwritable, Step: lifecycle.Serve}, unwritableMessage(cause))
		p.after(probeInterval)
	}
	return cause != nil
}

// excuseUnwritable keeps a cluster trying to start, with short pauses, for as long as its database takes no writes.
func (p *pass) excuseUnwritable() {
	if tries := &p.in.attempts; p.unwritable() != nil {
		tries.excuse()
		tries.count = min(tries.count, 2)
	}
}

// describeLoss keeps a loss in a condition, since the store forgets it when the cluster sleeps or the daemon restarts.
func (p *pass) describeLoss() {
	conditions := &p.cluster.Status.Conditions
	if store := p.store(); store != nil {
		if at := store.Health().LostAt; time.Since(at) < api.LostWritesAlertTime {
			message := api.LostWritesMessage("its database", at)
			if p.cluster.Condition(api.ConditionWritesLost).Message != message {
				meta.RemoveStatusCondition(conditions, api.ConditionWritesLost)
			}
			p.setCondition(api.ConditionWritesLost, true, "RowsMissing", message)
		}
	}
	if !p.isTrue(api.ConditionWritesLost) {
		return
	}
	if left := api.LostWritesAlertTime - time.Since(p.cluster.Condition(api.ConditionWritesLost).LastTransitionTime.Time); left > 0 {
		p.after(left)
	} else {
		meta.RemoveStatusCondition(conditions, api.ConditionWritesLost)
	}
}

func (p *pass) storeAlerts() (alerts []string) {
	if cause := p.unwritable(); cause != nil && p.cluster.IsRunning() {
		alerts = append(alerts, unwritableMessage(cause))
	}
	if p.isTrue(api.ConditionWritesLost) {
		alerts = append(alerts, p.cluster.Condition(api.ConditionWritesLost).Message)
	}
	return alerts
}
