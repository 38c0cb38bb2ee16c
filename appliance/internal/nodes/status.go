//go:build linux

package nodes

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
)

const maxWarnings = 16

// step says where a node that is Joining or Running stands.
func (p *pass) step(claim *api.NodeClaim, report wire.Report, node view.Node) string {
	switch status := claim.Status; {
	case p.known[claim.Name].LinkKey == nil:
		return "waiting for the guest to join"
	case status.ReplacedAt != nil && !node.Ready:
		return "not ready, so it is replaced, and kept for its volumes until " + contractEnd(claim)
	case !status.LinkUp && status.JoinedAt == nil:
		return "waiting for its link"
	case !status.LinkUp:
		return "its link is down, so logs, exec and webhooks cannot reach it"
	case status.Draining == api.DrainScaleIn:
		return "draining, since it is not needed"
	case status.Draining == api.DrainExpiry:
		return "draining, since its contract ends at " + status.ExpiresAt.UTC().Format(time.RFC3339)
	case status.Draining == api.DrainUpgrade:
		return "draining, since its successor runs Kubernetes " + p.cluster.Status.Version
	case report.Step != "":
		return report.Step
	case !node.Ready && status.ReadyAt == nil:
		return "waiting for the kubelet to take pods"
	case !node.Ready:
		return "not ready: " + strings.ToValidUTF8(node.Complaint, "")
	}
	return "ready"
}

// warning returns the most pressing one about a node.
func (p *pass) warning(claim *api.NodeClaim, report wire.Report) string {
	var warnings []string
	for _, v := range p.view.Volumes {
		if _, message := p.danger(v); v.Node == claim.Name && message != "" {
			warnings = append(warnings, message)
		}
	}
	slices.Sort(warnings)
	for _, sum := range slices.Sorted(maps.Keys(report.Images)) {
		if failure := report.Images[sum]; failure != "" {
			warnings = append(warnings, fmt.Sprintf("node %s cannot import an archive: %s", claim.Name, failure))
		}
	}
	if report.Warning != "" {
		warnings = append(warnings, fmt.Sprintf("node %s: %s", claim.Name, report.Warning))
	}
	return cmp.Or(warnings...)
}

func condition(kind string, holds bool, reason, message string) metav1.Condition {
	status := metav1.ConditionFalse
	if holds {
		status = metav1.ConditionTrue
	}
	return metav1.Condition{Type: kind, Status: status, Reason: reason, Message: message}
}

// sumUp leaves the cluster reconciler what the cluster's status should say.
func (p *pass) sumUp(failure error) {
	claims := slices.DeleteFunc(slices.Clone(p.claims), func(claim *api.NodeClaim) bool { return p.saved[claim.Name] == nil })
	s := &Summary{Expiry: claimstate.Expiry(claims), Nodes: api.ClusterNodes{
		Demand: int32(min(p.plan.Demand, math.MaxInt32)), Target: int32(p.plan.Target), Claims: int32(len(claims)),
	}}
	if failure != nil && p.releasing {
		s.Stuck = failure.Error()
	}
	var down []string
	for _, claim := range claims {
		if claim.Status.Ready {
			s.Nodes.Ready++
		}
		s.Nodes.RentedVolumes.Add(claim)
		if claim.Status.Warning != "" {
			s.Nodes.Warnings = append(s.Nodes.Warnings, claim.Status.Warning)
		}
		if claim.Live() && claim.Phase() == api.ClaimRunning && !claim.Status.LinkUp && claim.Status.ReplacedAt == nil && p.tenant != nil {
			down = append(down, claim.Name)
		}
	}
	if p.view != nil {
		for _, v := range p.view.Volumes {
			if _, message := p.danger(v); message != "" {
				s.Nodes.Warnings = append(s.Nodes.Warnings, message)
			}
		}
		s.Conditions = append(s.Conditions, p.provisioned())
	} else if p.releasing {
		s.Conditions = append(s.Conditions, condition(api.ConditionNodesProvisioned, true, api.ReasonEnoughNodes, ""))
	}
	slices.Sort(s.Nodes.Warnings)
	s.Nodes.Warnings = slices.Compact(s.Nodes.Warnings)
	s.Nodes.Warnings = s.Nodes.Warnings[:min(len(s.Nodes.Warnings), maxWarnings)]

	links, backoff := condition(api.ConditionNodeLinksUp, true, "Up", ""), condition(api.ConditionNodeProvisionBackoff, false, "None", "")
	if down != nil {
		links = condition(api.ConditionNodeLinksUp, false, "Down", "logs, exec and webhooks cannot reach these nodes, whose links are down: "+strings.Join(down, ", "))
	}
	if p.backingOff() {
		backoff = condition(api.ConditionNodeProvisionBackoff, true, "ClaimFailed", p.backoffMessage())
	}
	s.Conditions = append(s.Conditions, links, backoff)

	p.mu.Lock()
	changed := !reflect.DeepEqual(s, p.summary)
	p.summary = s
	p.mu.Unlock()
	if changed {
		p.Changed(p.key)
	}
}

func (p *pass) backingOff() bool { return p.plan.Missing > 0 && p.now.Before(p.memory.RetryAt()) }

func (p *pass) backoffMessage() string {
	return fmt.Sprintf("no node is asked for until %s, since the last claim failed: %s", p.memory.RetryAt().UTC().Format(time.RFC3339), p.lastFailure)
}

// provisioned says why pods wait for a node, if any do.
func (p *pass) provisioned() metav1.Condition {
	waits := func(reason, message string) metav1.Condition {
		return condition(api.ConditionNodesProvisioned, false, reason, message)
	}
	joining := slices.IndexFunc(p.claims, func(claim *api.NodeClaim) bool {
		return claim.Live() && claim.Status.ReadyAt == nil && claim.Status.ReplacedAt == nil && !claim.Spec.OwnMachine
	})
	switch {
	case errors.Is(p.waiting, errNoRequester):
		return waits(api.ReasonNoRequester, p.waiting.Error())
	case p.backingOff():
		return waits(api.ReasonBackoff, p.backoffMessage())
	case joining >= 0:
		claim := p.claims[joining]
		return waits(api.ReasonRenting, strings.TrimSuffix(fmt.Sprintf("node %s is %s: %s", claim.Name, claim.Phase(), claim.Status.Message), ": "))
	case p.plan.Capped:
		return waits(api.ReasonMaxNodes, fmt.Sprintf("pods stay Pending at the cap of %d nodes: raise spec.nodes.max, or nodes.max", p.plan.Target))
	case p.plan.Unmatched:
		return waits(api.ReasonNoMatchingNode, "pods stay Pending that no new node would take, because of their selector, a device or their volume: `kubectl describe pod` says which")
	}
	return condition(api.ConditionNodesProvisioned, true, api.ReasonEnoughNodes, "")
}
