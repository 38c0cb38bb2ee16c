package api

import (
	"cmp"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Problems returns what an operator should look into, the most pressing first.
func (c *Cluster) Problems() []string {
	if _, problem := c.conditionProblem(); problem != "" && !slices.Contains(c.Status.Alerts, problem) {
		return slices.Concat([]string{problem}, c.Status.Alerts, c.volumeProblems())
	}
	return slices.Concat(c.Status.Alerts, c.volumeProblems())
}

// Problem returns the first of Problems, or "" if all is well.
func (c *Cluster) Problem() string { return cmp.Or(c.Problems()...) }

// ProblemReasons returns one word for each kind of problem that the cluster has.
func (c *Cluster) ProblemReasons() []string {
	reasons := slices.Clone(c.Status.AlertReasons)
	if reason, problem := c.conditionProblem(); problem != "" {
		reasons = append(reasons, reason)
	}
	if len(c.volumeProblems()) > 0 {
		reasons = append(reasons, "VolumeProblem")
	}
	slices.Sort(reasons)
	return slices.Compact(reasons)
}

func (c *Cluster) conditionProblem() (reason, message string) {
	if blocked := c.Condition(ConditionTeardownBlocked); blocked.Status == metav1.ConditionTrue {
		return blocked.Type, blocked.Message
	}
	switch ready := c.Condition(ConditionReady); ready.Reason {
	case ReasonInitTimeout, ReasonIdentityVerificationFailed, ReasonMembersUnhealthy, ReasonOutOfMemory:
		return ready.Reason, ready.Message
	}
	if reachable := c.Condition(ConditionReachable); reachable.Reason == ReasonFrontClosed {
		return reachable.Reason, reachable.Message
	}
	if bootstrapped := c.Condition(ConditionTenantBootstrapped); bootstrapped.Status == metav1.ConditionFalse {
		return "BootstrapFailed", bootstrapped.Message
	}
	if manifests := c.Condition(ConditionManifestsApplied); manifests.Reason == ReasonManifestRefused {
		return manifests.Reason, manifests.Message
	}
	if upgrade := c.Status.Upgrade; upgrade.Phase.Stuck() && c.Upgrading() && Matches(c.Spec.Version, upgrade.To) {
		return "UpgradeStuck", fmt.Sprintf("it stays at %s: %s", c.Status.Version, upgrade.Message)
	}
	if vault := c.Condition(ConditionVaultReady); vault.Reason == ReasonVaultFailed {
		return "VaultFailed", vault.Message
	}
	if links := c.Condition(ConditionNodeLinksUp); links.Status == metav1.ConditionFalse {
		return "NodeLinksDown", links.Message
	}
	if nodes := c.Condition(ConditionNodesProvisioned); slices.Contains([]string{ReasonBackoff, ReasonMaxNodes, ReasonLocalNodeFailed}, nodes.Reason) {
		return nodes.Reason, nodes.Message
	}
	if len(c.Status.Nodes.Warnings) > 0 {
		return "NodeWarning", c.Status.Nodes.Warnings[0]
	}
	return "BackupFailing", c.Status.Backups.problem()
}
