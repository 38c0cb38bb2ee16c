//go:build linux

package cluster

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/netns"
)

// status is the outcome of one reconcile: the cluster's new status, and when the next reconcile is due.
type status struct {
	// stored is the cluster as the control API has it.
	cluster, stored *api.Cluster
	// final is true once the object is about to go, and so needs no further write.
	final        bool
	requeueAfter time.Duration
}

// requeue asks for the next reconcile after a delay at the latest.
func (s *status) requeue(delay time.Duration) {
	delay = max(delay, time.Millisecond)
	s.requeueAfter = min(delay, cmp.Or(s.requeueAfter, delay))
}

func (s *status) isTrue(condition string) bool {
	return meta.IsStatusConditionTrue(s.cluster.Status.Conditions, condition)
}

func (s *status) set(condition string, isTrue bool, reason, message string) {
	lifecycle.SetCondition(s.cluster, condition, isTrue, reason, message)
}

// report puts a decision into the status.
func (s *status) report(d lifecycle.Decision, message string) {
	s.cluster.Status.Phase = d.Phase
	s.set(api.ConditionReady, d.Phase == api.PhaseReady, d.Reason, message)
	s.set(api.ConditionReachable, d.Step == lifecycle.Serve || d.Step == lifecycle.EraseOwner || d.Step == lifecycle.AllowDeletions, d.Reason, "")
	if d.Phase != api.PhaseSleeping {
		s.cluster.Status.WakeAt = nil
	}
}

func (s *status) changed() bool {
	return !s.final && !equality.Semantic.DeepEqual(s.cluster.Status, s.stored.Status)
}

func (s *status) store(ctx context.Context, objects client.Client, log *slog.Logger) error {
	c := s.cluster
	for i := range c.Status.Conditions {
		if c.Status.Conditions[i].Type != api.ConditionReady {
			c.Status.Conditions[i].ObservedGeneration = c.Generation
		}
	}
	if !s.changed() {
		return nil
	}
	if err := controller.PatchStatus(ctx, objects, c, s.stored); err != nil {
		return err
	}
	known := s.stored.Problems()
	if fresh := slices.DeleteFunc(c.Problems(), func(problem string) bool { return slices.Contains(known, problem) }); len(fresh) > 0 {
		log.Error("the cluster needs attention", "phase", c.Status.Phase, "problem", fresh[0])
	} else if reason := c.Condition(api.ConditionReady).Reason; reason != s.stored.Condition(api.ConditionReady).Reason {
		log.Info("the cluster changed", "phase", c.Status.Phase, "reason", reason)
	}
	s.stored = c.DeepCopy()
	return nil
}

// A status gives sizes in steps, so that a busy cluster does not rewrite it at every reconcile.
const (
	storedStep = 64 << 10
	diskStep   = 1 << 20
)

// describe fills the fields that are the same whatever was decided. A cluster that is not awake keeps its last sizes.
func describe(s *scope) {
	in, state, to := s.instance, s.instance.State(), &s.cluster.Status
	if in.Port != 0 {
		to.URL = s.options.Endpoints.URL(s.cluster.HostLabel(), in.Port)
		to.Front = api.FrontStatus{Address: s.options.Endpoints.Address(in.Port), Port: int32(in.Port), Ready: s.proxy.Traffic().Open}
		if subnet, err := netns.Subnet(s.options.Host.Range, in.Number); err == nil {
			to.Subnet = subnet.String()
		}
	}
	if state.Starting == nil {
		to.Members, to.CompactionLag = state.Running, 0
	}
	if state.Store != nil {
		roundUp := func(size, step int64) int64 { return (size + step - 1) / step * step }
		usage := state.Store.Usage()
		to.StoredBytes, to.DiskBytes, to.CompactionLag = roundUp(usage.Objects, storedStep), roundUp(usage.Disk, diskStep), usage.Lag
	}
	describeLostWrites(s.status, state.Store)
	s.options.Vaults.UpdateStatus(s.cluster, s.ownerRevoked)
	if state.Settings != nil {
		to.Settings = *state.Settings
	}
	to.Alerts, to.AlertReasons = nil, nil
	for _, a := range alerts(s) {
		to.Alerts, to.AlertReasons = append(to.Alerts, a.message), append(to.AlertReasons, a.reason)
	}
}

// describeLostWrites keeps a loss in a condition, since the store forgets it when the cluster sleeps or the daemon restarts.
func describeLostWrites(s *status, store controlplane.Store) {
	conditions := &s.cluster.Status.Conditions
	if store != nil {
		if at := store.Health().LostAt; time.Since(at) < api.LostWritesAlertTime {
			message := api.LostWritesMessage("its database", at)
			if s.cluster.Condition(api.ConditionWritesLost).Message != message {
				meta.RemoveStatusCondition(conditions, api.ConditionWritesLost)
			}
			s.set(api.ConditionWritesLost, true, "RowsMissing", message)
		}
	}
	if !s.isTrue(api.ConditionWritesLost) {
		return
	}
	if left := api.LostWritesAlertTime - time.Since(s.cluster.Condition(api.ConditionWritesLost).LastTransitionTime.Time); left > 0 {
		s.requeue(left)
	} else {
		meta.RemoveStatusCondition(conditions, api.ConditionWritesLost)
	}
}

type alert struct{ reason, message string }

// alerts returns what the operator should look into, beyond what the conditions say.
func alerts(s *scope) (found []alert) {
	c := s.cluster
	for _, message := range s.instance.Health.Crashes.Alerts(time.Now(), c.Name, humanize.IBytes(uint64(s.instance.Configured().Limits.Memory))) {
		found = append(found, alert{"ProcessesFailing", message})
		// A cluster without processes has no other reason for the reconcile that takes an old alert away.
		s.status.requeue(time.Minute)
	}
	if s.quota.GatewayMissing {
		found = append(found, alert{"GatewayMissing", fmt.Sprintf("its gateway %s/%s does not exist, so it keeps its last quota and rents no node: "+
			"create that gateway again, or remove spec.gateway", c.Spec.Gateway.Namespace, c.Spec.Gateway.Name)})
	}
	if cause := unwritable(s); cause != nil && c.IsRunning() {
		found = append(found, alert{api.ReasonDatabaseUnwritable, unwritableMessage(cause)})
	}
	if s.status.isTrue(api.ConditionWritesLost) {
		found = append(found, alert{api.ConditionWritesLost, c.Condition(api.ConditionWritesLost).Message})
	}
	if message := versionAlert(s); message != "" {
		found = append(found, alert{"VersionUnsupported", message})
	}
	return append(found, s.alerts...)
}

// unwritable returns why the cluster's database takes no writes, or nil.
func unwritable(s *scope) error {
	if store := s.instance.State().Store; store != nil {
		return store.Health().Unwritable
	}
	if postgres.IsReadOnly(s.hosted.startup.attempts.Cause) {
		return postgres.ErrReadOnly
	}
	return nil
}

func unwritableMessage(cause error) string {
	return fmt.Sprintf("writes fail, and resume when PostgreSQL takes them again: %v", cause)
}

func copyNodeSummary(s *scope) {
	summary := s.options.Nodes.Summary(s.instance.ID)
	if summary == nil {
		return
	}
	s.cluster.Status.Nodes, s.cluster.Status.NodeExpiry = *summary.Nodes.DeepCopy(), summary.Expiry
	s.cluster.Status.Volumes = slices.Clone(summary.Volumes)
	for _, c := range summary.Conditions {
		s.status.set(c.Type, c.Status == metav1.ConditionTrue, c.Reason, c.Message)
	}
}
