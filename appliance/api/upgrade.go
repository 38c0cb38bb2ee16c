package api

import (
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
)

// maxKubeletSkew is how many minor versions Kubernetes lets a kubelet be behind its apiserver.
const maxKubeletSkew = 3

// Upgrade describes a move from one slot to the other.
type Upgrade struct {
	Phase UpgradePhase `json:"phase"`
	From  string       `json:"from"`
	To    string       `json:"to"`
	// Message is the step in progress, the cause of a failure, or what was observed.
	// +optional
	Message string `json:"message,omitempty"`
	// Generation is the generation of the spec that asked for the upgrade. One that was refused or failed is tried again when the spec changes.
	Generation int64       `json:"generation"`
	StartedAt  metav1.Time `json:"startedAt"`
	// SwappedAt is when the API proxy switched to the new slot.
	// +optional
	SwappedAt *metav1.Time `json:"swappedAt,omitempty"`
	// PodsRunning is true if it went ahead though pods outside kube-system still ran.
	// +optional
	PodsRunning bool `json:"podsRunning,omitempty"`
	// Backup is the file on the appliance that was written before a change of the minor version.
	// +optional
	Backup string `json:"backup,omitempty"`
}

// UpgradePhase says how far an upgrade is.
//
// +kubebuilder:validation:Enum=Waiting;Rolling;Observing;Completed;Refused;Failed
type UpgradePhase string

// The phases of an upgrade. The new slot serves from Observing on.
const (
	UpgradeWaiting   UpgradePhase = "Waiting"
	UpgradeRolling   UpgradePhase = "Rolling"
	UpgradeObserving UpgradePhase = "Observing"
	UpgradeCompleted UpgradePhase = "Completed"
	UpgradeRefused   UpgradePhase = "Refused"
	UpgradeFailed    UpgradePhase = "Failed"
)

// Stuck reports whether an upgrade has ended with the old slot serving.
func (p UpgradePhase) Stuck() bool { return p == UpgradeRefused || p == UpgradeFailed }

// Upgrading reports whether the spec asks for another version than the one that runs.
func (c *Cluster) Upgrading() bool {
	return c.Spec.Version != "" && c.Status.Version != "" && !Matches(c.Spec.Version, c.Status.Version)
}

// minorOf returns zero for a text that is no version.
func minorOf(text string) int {
	parsed, err := version.ParseGeneric(text)
	if err != nil {
		return 0
	}
	return int(parsed.Minor())
}

// SameMinor reports whether two versions differ in their patch number at most.
func SameMinor(a, b string) bool { return minorOf(a) == minorOf(b) }

// CheckUpgrade returns the rule that a move between two versions would break, or nil.
func CheckUpgrade(from, to string) error {
	switch have, want := minorOf(from), minorOf(to); {
	case want < have:
		return fmt.Errorf("%s is an older minor version than %s, whose objects it may not read: a cluster never goes back across minor versions, so restore a backup from before the upgrade", to, from)
	case want > have+1:
		return fmt.Errorf("%s skips a minor version: a cluster goes up one at a time, so upgrade from %s to 1.%d first", to, from, have+1)
	}
	return nil
}

// CheckKubelet returns the rule that a version would break for a node, or nil. A node that reports no version is not checked.
func CheckKubelet(to, node, kubelet string) error {
	switch want, has := minorOf(to), minorOf(kubelet); {
	case has > want:
		return fmt.Errorf("node %s runs kubelet %.32s, and an apiserver may be no older than any kubelet: remove that node first", node, kubelet)
	case has != 0 && want-has > maxKubeletSkew:
		return fmt.Errorf("node %s runs kubelet %.32s, and an apiserver may be at most %d minor versions newer: restart `berth node` on it, or remove it", node, kubelet, maxKubeletSkew)
	}
	return nil
}
