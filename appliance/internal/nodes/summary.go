//go:build linux

package nodes

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/localvolume"
	"github.com/berth/berth/appliance/internal/controller/volume"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
)

const maxWarnings = 16

// summarize returns what the cluster's status should say after a reconcile, which ended with failure.
func summarize(s *inventory.Snapshot, plan scaling.Plan, failure error) *claimstate.Summary {
	claims, releasing := slices.DeleteFunc(slices.Clone(s.Claims), s.Removed), s.Release != inventory.ReleaseNone
	summary := &claimstate.Summary{Expiry: claimstate.Expiry(claims), Nodes: api.ClusterNodes{
		Demand: int32(min(plan.Demand, math.MaxInt32)), Target: int32(plan.Target), Claims: int32(len(claims)), Warnings: warnings(s, claims),
	}}
	summary.Volumes = volume.Describe(s)
	for _, pod := range ptr.Deref(s.View, view.View{}).Pods {
		if pod.Node == "" {
			summary.Nodes.Pending++
		}
	}
	if failure != nil && releasing {
		summary.ReleaseError = failure.Error()
	}
	var down []string
	for _, claim := range claims {
		if claim.Status.Ready {
			summary.Nodes.Ready++
		}
		if claim.Live() && claim.Spec.OwnMachine && claim.Spec.Local == 0 {
			summary.Nodes.Joined++
		}
		summary.Nodes.RentedVolumes.Add(claim)
		if claim.Live() && claim.Phase() == api.ClaimRunning && !claim.Status.LinkUp && claim.Status.ReplacedAt == nil && s.Tenant != nil && claim.Spec.Local == 0 {
			down = append(down, claim.Name)
		}
	}
	links, backoff := condition(api.ConditionNodeLinksUp, true, "Up", ""), condition(api.ConditionNodeProvisionBackoff, false, "None", "")
	if down != nil {
		links = condition(api.ConditionNodeLinksUp, false, "Down", "logs, exec and webhooks cannot reach these nodes, whose links are down: "+strings.Join(down, ", "))
	}
	if memory := &s.Memory.Scaling; plan.Missing > 0 && s.Now.Before(memory.RetryAt()) {
		backoff = condition(api.ConditionNodeProvisionBackoff, true, "ClaimFailed",
			fmt.Sprintf("no node is asked for until %s, since the last claim failed: %s", memory.RetryAt().UTC().Format(time.RFC3339), memory.LastFailure))
	}
	if s.View != nil {
		reason, message := whyPodsWait(s, plan, backoff.Message)
		summary.Conditions = append(summary.Conditions, condition(api.ConditionNodesProvisioned, reason == api.ReasonEnoughNodes, reason, message))
	} else if releasing {
		summary.Conditions = append(summary.Conditions, condition(api.ConditionNodesProvisioned, true, api.ReasonEnoughNodes, ""))
	}
	summary.Conditions = append(summary.Conditions, links, backoff)
	return summary
}

func warnings(s *inventory.Snapshot, claims []*api.NodeClaim) (all []string) {
	for _, claim := range claims {
		if claim.Status.Warning != "" {
			all = append(all, claim.Status.Warning)
		}
	}
	if s.View != nil {
		for _, v := range s.View.LocalVolumes {
			if _, message := localvolume.Risk(s, v); message != "" {
				all = append(all, message)
			}
		}
		for name, report := range s.Reports {
			if len(s.View.Volumes) > 0 && report.LinkUp && report.Mounter != wire.VolumesReady {
				cause := cmp.Or(report.Mounter, "it runs an older Berth: join an own machine again with this one, or wait for a rented node's replacement")
				all = append(all, fmt.Sprintf("node %s takes no pod with a volume of the class berth, since %s", name, cause))
			}
		}
	}
	slices.Sort(all)
	all = slices.Compact(all)
	return all[:min(len(all), maxWarnings)]
}

// whyPodsWait returns the reason and the message of the NodesProvisioned condition. backoff is empty unless one is running.
func whyPodsWait(s *inventory.Snapshot, plan scaling.Plan, backoff string) (reason, message string) {
	joining := slices.IndexFunc(s.Claims, func(claim *api.NodeClaim) bool {
		return claim.Live() && claim.Status.ReadyAt == nil && claim.Status.ReplacedAt == nil && !claim.Spec.OwnMachine
	})
	starting := slices.IndexFunc(s.Claims, func(claim *api.NodeClaim) bool { return claim.Live() && claim.Spec.Local > 0 && !claim.Status.Ready })
	switch {
	case s.LocalFailure != nil:
		return api.ReasonLocalNodeFailed, s.LocalFailure.Error()
	case starting >= 0:
		return api.ReasonLocalNodeStarting, fmt.Sprintf("node %s is starting: %s", s.Claims[starting].Name, s.Claims[starting].Status.Message)
	case s.NoRequester != nil:
		return api.ReasonNoRequester, s.NoRequester.Error()
	case backoff != "":
		return api.ReasonBackoff, backoff
	case joining >= 0:
		claim := s.Claims[joining]
		return api.ReasonRenting, strings.TrimSuffix(fmt.Sprintf("node %s is %s: %s", claim.Name, claim.Phase(), claim.Status.Message), ": ")
	case plan.Capped && !s.Cluster.MadeByOperator():
		return api.ReasonMaxNodes, fmt.Sprintf("pods stay Pending at the cap of %d nodes: run fewer or smaller pods, or ask the operator for more nodes", plan.Target)
	case plan.Capped:
		return api.ReasonMaxNodes, fmt.Sprintf("pods stay Pending at the cap of %d nodes: raise spec.nodes.max, or nodes.max", plan.Target)
	case plan.Unmatched:
		return api.ReasonNoMatchingNode, "pods stay Pending that no new node would take, because of their selector, a device or their volume: `kubectl describe pod` says which"
	}
	return api.ReasonEnoughNodes, ""
}

func condition(kind string, isTrue bool, reason, message string) metav1.Condition {
	status := metav1.ConditionFalse
	if isTrue {
		status = metav1.ConditionTrue
	}
	return metav1.Condition{Type: kind, Status: status, Reason: reason, Message: message}
}
