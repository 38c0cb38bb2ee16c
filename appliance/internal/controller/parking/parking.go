//go:build linux

// Package parking empties and releases the nodes of a cluster that is about to sleep with its workloads.
//
// The workloads keep their replicas. Their pods end as in any deletion, and those that replace them wait for a node.
package parking

import (
	"context"
	"errors"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
)

// Reconcile takes the next step for a cluster whose snapshot has a view. If that is no longer parked, it calls the drains off.
func Reconcile(ctx context.Context, store *inventory.Store, s *inventory.Snapshot) (failures error) {
	for _, claim := range s.Claims {
		switch {
		case !s.Parked && claim.Status.Draining == api.DrainSleep:
			claim.Status.Draining = ""
		case s.Parked && claim.DeletionTimestamp == nil && (!claim.Spec.OwnMachine || claim.Spec.Local > 0) && !claim.HoldsVolumes():
			claim.Status.Draining, s.Busy = api.DrainSleep, true
			failures = errors.Join(failures, drain(ctx, store, s, claim))
		}
	}
	return failures
}

// drain waits until no node takes pods any more. Package node cordons them.
func drain(ctx context.Context, store *inventory.Store, s *inventory.Snapshot, claim *api.NodeClaim) (failures error) {
	for _, node := range s.View.Nodes {
		if !node.Cordoned {
			return nil
		}
	}
	pods := slices.DeleteFunc(slices.Clone(s.View.Pods), func(pod scaling.Pod) bool { return pod.Node != claim.Name || !pod.Holds(s.Now) })
	if len(pods) == 0 {
		return store.DeleteClaim(ctx, s, claim)
	}
	for _, pod := range pods {
		// A pod without a controller would not come back. It has come since the cluster's work was read, and ends the parking.
		if pod.Workload != "" && pod.LeavesBy.IsZero() {
			failures = errors.Join(failures, s.Tenant.Write(ctx, "delete the pod "+pod.Name, func(ctx context.Context) error {
				return s.Tenant.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewPreconditionDeleteOptions(pod.UID))
			}))
		}
	}
	return failures
}
