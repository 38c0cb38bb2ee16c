//go:build linux

package cluster

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/netns"
)

// maxMessage bounds a condition's message, which may quote a tenant's webhook.
const maxMessage = 2000

func (p *pass) isTrue(condition string) bool {
	return meta.IsStatusConditionTrue(p.cluster.Status.Conditions, condition)
}

func (p *pass) setCondition(condition string, holds bool, reason, message string) {
	status := metav1.ConditionFalse
	if holds {
		status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&p.cluster.Status.Conditions, metav1.Condition{
		Type: condition, Status: status, Reason: reason, ObservedGeneration: p.cluster.Generation,
		Message: brief(message),
	})
}

func brief(message string) string {
	return strings.ToValidUTF8(message[:min(len(message), maxMessage)], "")
}

// report puts a decision into the status.
func (p *pass) report(d lifecycle.Decision, message string) {
	p.cluster.Status.Phase = d.Phase
	p.setCondition(api.ConditionReady, d.Phase == api.PhaseReady, d.Reason, message)
	p.setCondition(api.ConditionReachable, d.Step == lifecycle.Serve || d.Step == lifecycle.Settle || d.Step == lifecycle.AllowDeletions, d.Reason, "")
	if cause := p.in.attempts.cause; d.Phase == api.PhaseSleeping && p.in.front == nil && cause != nil {
		p.setCondition(api.ConditionReachable, false, api.ReasonFrontClosed, "no request can wake it: "+cause.Error())
	}
	if d.Phase != api.PhaseSleeping {
		p.cluster.Status.WakeAt = nil
	}
}

func (p *pass) url() string {
	if p.Shared != nil {
		return p.Shared.Origin(p.in.label)
	}
	return "https://" + net.JoinHostPort(p.Names()[0], strconv.Itoa(p.in.port))
}

// save adds what the instance knows to the status, and writes that if it has changed.
func (p *pass) save(ctx context.Context) error {
	in, status := p.in, &p.cluster.Status
	if in.port != 0 {
		status.URL = p.url()
		status.Front = api.FrontStatus{Address: p.frontAddress(in.port), Port: int32(in.port), Ready: in.traffic().Open}
		if subnet, err := netns.Subnet(p.Range, in.number); err == nil {
			status.Subnet = subnet.String()
		}
	}
	if in.start == nil {
		status.Members = in.plane.running()
	}
	p.describeStore()
	p.describeLoss()
	p.describeVault()
	status.Alerts = p.alerts()
	for i := range status.Conditions {
		if status.Conditions[i].Type != api.ConditionReady {
			status.Conditions[i].ObservedGeneration = p.cluster.Generation
		}
	}
	if !p.unsaved() {
		return nil
	}
	// The answer goes into a copy, so that this pass keeps the spec that it decided on.
	if err := p.Objects.Status().Patch(ctx, p.cluster.DeepCopy(), client.MergeFrom(p.saved)); err != nil {
		return fmt.Errorf("write the status: %w", err)
	}
	p.logChange(ctx)
	p.saved = p.cluster.DeepCopy()
	return nil
}

// unsaved reports whether the status differs from the stored one.
func (p *pass) unsaved() bool { return !equality.Semantic.DeepEqual(p.cluster.Status, p.saved.Status) }

func (p *pass) logChange(ctx context.Context) {
	ready := p.cluster.Condition(api.ConditionReady)
	if problem := p.cluster.Problem(); problem != "" && problem != p.saved.Problem() {
		p.in.log.Log(ctx, slog.LevelError, "the cluster needs attention", "phase", p.cluster.Status.Phase, "problem", problem)
	} else if ready.Reason != p.saved.Condition(api.ConditionReady).Reason {
		p.in.log.Info("the cluster changed", "phase", p.cluster.Status.Phase, "reason", ready.Reason)
	}
}
