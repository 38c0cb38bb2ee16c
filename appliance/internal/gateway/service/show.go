//go:build linux

package service

import (
	"cmp"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/kube"
)

// This file turns objects into what their owner is shown. Its functions are pure.

// phaseOf has only the phases that every client knows, and does not wait for the status to follow the spec.
func phaseOf(c *api.Cluster) api.Phase {
	stale := c.Condition(api.ConditionReady).ObservedGeneration != c.Generation
	switch phase := c.Phase(); {
	case c.DeletionTimestamp != nil:
		return api.PhaseDraining
	case !c.IsRunning():
		return api.PhaseUnavailable
	case phase == api.PhaseSleeping:
		return api.PhaseReady
	case phase == api.PhaseUnavailable && stale:
		return api.PhaseInitializing
	default:
		return phase
	}
}

func phaseOutput(c *api.Cluster, err error) (tenant.Phase, error) {
	if err != nil {
		return tenant.Phase{}, err
	}
	return tenant.Phase{Phase: string(phaseOf(c))}, nil
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func stampOf(t *metav1.Time) string {
	if t == nil {
		return ""
	}
	return stamp(t.Time)
}

func showCluster(c *api.Cluster) tenant.Cluster {
	ready, phase := c.Condition(api.ConditionReady), phaseOf(c)
	shown := tenant.Cluster{
		Name: c.Name, Phase: string(phase), Running: c.IsRunning(), Instance: c.Status.Instance, Server: c.Status.URL,
		TeardownBlocked: c.Condition(api.ConditionTeardownBlocked).Status == metav1.ConditionTrue,
		Sleeping:        phase == api.PhaseReady && c.Status.Phase == api.PhaseSleeping,
		UID:             string(c.UID), Version: c.Status.Version, CreatedAt: stamp(c.CreationTimestamp.Time), StoredBytes: c.Status.StoredBytes,
		PublishInfra: c.Spec.PublishInfra, MinNodes: c.Spec.Nodes.Min, ReadyNodes: c.Status.Nodes.Ready,
		RentedVolumes: c.Status.Nodes.RentedVolumes.Names, RentedVolumeCount: c.Status.Nodes.RentedVolumes.Count,
		NodesWarning: cmp.Or(c.Status.Nodes.Warnings...), Volumes: c.Status.Volumes,
	}
	if ready.ObservedGeneration == c.Generation {
		shown.Reason, shown.Message = ready.Reason, ready.Message
	}
	if c.Spec.DeleteAfter != nil {
		shown.ExpiresAt = stamp(c.CreationTimestamp.Add(c.Spec.DeleteAfter.Duration))
	}
	if nodes := c.Condition(api.ConditionNodesProvisioned); nodes.Status == metav1.ConditionFalse {
		shown.NodesMessage = nodes.Message
	}
	return shown
}

func showMember(c *api.Cluster, member kube.Member) tenant.MemberEvent {
	shown := tenant.MemberEvent{Cluster: c.Name, Member: string(member), Phase: "Stopped"}
	runs := slices.ContainsFunc(c.Status.Members, func(m api.MemberStatus) bool { return m.Name == string(member) })
	switch phase := phaseOf(c); {
	case phase == api.PhaseReady:
		shown.Phase = "Ready"
	case phase == api.PhaseDraining:
		shown.Phase = "Deleting"
	case runs && !c.IsRunning():
		shown.Phase = "Stopping"
	case runs:
		shown.Phase = "Running"
	case phase == api.PhaseInitializing:
		shown.Phase = "Starting"
	}
	return shown
}

func showClaim(claim *api.NodeClaim) tenant.ClaimEvent {
	status, contract := claim.Status, claim.Status.Contract
	at := func(t *metav1.MicroTime) string { return stampOf((*metav1.Time)(t)) }
	shown := tenant.ClaimEvent{
		Cluster: claim.Spec.ClusterRef.Name, Name: claim.Name, NodeName: claim.Name, Phase: string(claim.Phase()), Message: status.Message,
		Outcome: contract.Outcome, Bidder: contract.Winner, FQDN: status.FQDN, Ready: status.Ready, OwnMachine: claim.Spec.OwnMachine,
		CreatedAt: stamp(claim.CreationTimestamp.Time), RequestedAt: at(contract.RequestedAt), AcceptedAt: at(contract.AcceptedAt),
		ReceiptAt: at(contract.ReceiptAt), BootedAt: at(contract.ReportedAt), JoinedAt: stampOf(status.JoinedAt), ReadyAt: stampOf(status.ReadyAt),
	}
	switch {
	case contract.FinishedAt != nil && status.Phase == api.ClaimFailed:
		shown.ContractPhase = string(api.ContractFailed)
	case contract.FinishedAt != nil:
		shown.ContractPhase = string(api.ContractReleased)
	case contract.StartedAt != nil && !claim.Live():
		shown.ContractPhase = string(api.ContractReleasing)
	case contract.HeldAt != nil:
		shown.ContractPhase = string(api.ContractHeld)
	case contract.StartedAt != nil:
		shown.ContractPhase = string(api.ContractRequesting)
	}
	return shown
}
