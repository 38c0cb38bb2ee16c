package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

const defaultPodWait = 30 * time.Minute

// Stage is how far a rollout has come. A rollout moves a serving cluster to its other slot.
type Stage int

// The stages, in order.
const (
	NoRollout Stage = iota
	StartingAPIServer
	StartingControllers
	// StoppingOldSlot comes after the swap.
	StoppingOldSlot
)

// Rollout is what is known of a rollout at one moment.
type Rollout struct {
	Stage Stage
	// Slot is the one that does not serve.
	Slot string
	// Done is true when the stage has ended, with Err. Until then Progress says what it is doing.
	Done     bool
	Err      error
	Progress string
	// Complete is true if all processes of Slot run.
	Complete bool
}

// UpgradeStep is the next action towards the version in a cluster's spec.
type UpgradeStep string

// The steps.
const (
	UpgradeNothing UpgradeStep = "nothing"
	// UpgradeBegin records a new upgrade. UpgradeCheck starts its rollout if CheckUpgrade allows that.
	UpgradeBegin            UpgradeStep = "begin"
	UpgradeCheck            UpgradeStep = "check"
	UpgradeReportProgress   UpgradeStep = "report-progress"
	UpgradeStartControllers UpgradeStep = "start-controllers"
	// UpgradeCommit records the new slot in the status, and UpgradeSwap then sends the requests there.
	UpgradeCommit UpgradeStep = "commit"
	UpgradeSwap   UpgradeStep = "swap"
	UpgradeFinish UpgradeStep = "finish"
	// UpgradeMonitor counts restarts in the minute after the swap.
	UpgradeMonitor UpgradeStep = "monitor"
	// UpgradeCancel follows a change of the spec, and UpgradeRollBack a failure of the new slot.
	UpgradeCancel   UpgradeStep = "cancel"
	UpgradeRollBack UpgradeStep = "roll-back"
)

// DecideUpgrade is the transition table of a serving cluster's upgrade. The first row that matches wins.
func DecideUpgrade(cluster *api.Cluster, rollout Rollout) UpgradeStep {
	if rollout.Stage != NoRollout {
		return decideRollout(cluster, rollout)
	}
	switch u := cluster.Status.Upgrade; {
	case !cluster.Upgrading() && UpgradeUnderWay(u):
		return UpgradeCancel
	case !cluster.Upgrading():
		return UpgradeMonitor
	case api.Matches(cluster.Spec.Version, u.To) && u.Phase.Stuck() && u.Generation == cluster.Generation:
		return UpgradeNothing
	case !api.Matches(cluster.Spec.Version, u.To) || !UpgradeUnderWay(u):
		return UpgradeBegin
	}
	return UpgradeCheck
}

func decideRollout(cluster *api.Cluster, r Rollout) UpgradeStep {
	switch {
	case r.Stage == StoppingOldSlot && r.Done:
		return UpgradeFinish
	case r.Stage == StoppingOldSlot:
		return UpgradeNothing
	case cluster.Status.Slot == r.Slot:
		return UpgradeSwap
	case !api.Matches(cluster.Spec.Version, cluster.Status.Upgrade.To):
		return UpgradeCancel
	case !r.Done:
		return UpgradeReportProgress
	case r.Err != nil:
		return UpgradeRollBack
	case r.Stage == StartingAPIServer:
		return UpgradeStartControllers
	case !r.Complete:
		return UpgradeRollBack
	}
	return UpgradeCommit
}

// UpgradeUnderWay reports whether an upgrade has begun, and has neither swapped nor failed.
func UpgradeUnderWay(u api.Upgrade) bool {
	return u.Phase == api.UpgradeWaiting || u.Phase == api.UpgradeRolling
}

// UpgradeFacts are what is read from a cluster before its rollout.
type UpgradeFacts struct {
	// Overdrawn is true if the store has no room even for a new version's default objects.
	Overdrawn bool
	// StrayEndpoint is an address other than the API proxy's at which pods look for the apiserver.
	StrayEndpoint string
	// KubeletErr is about a node that the new version does not support.
	KubeletErr error
	// RunningPod names one that runs outside kube-system.
	RunningPod string
}

// CheckUpgrade returns why an upgrade is refused. Otherwise its rollout starts at notBefore.
func CheckUpgrade(cluster *api.Cluster, f UpgradeFacts) (notBefore time.Time, refused error) {
	u := cluster.Status.Upgrade
	switch refused = api.CheckUpgrade(u.From, u.To); {
	case refused != nil:
	case !api.SameMinor(u.From, u.To) && f.Overdrawn:
		refused = errors.New("the cluster holds far more than limits.storage or its account's quota allows, and a new minor version adds objects: delete some first")
	case f.StrayEndpoint != "":
		refused = fmt.Errorf("pods must reach the apiserver only through Berth's API proxy, since no other address moves to the new version: remove %s", f.StrayEndpoint)
	case f.KubeletErr != nil:
		refused = f.KubeletErr
	case f.RunningPod != "":
		notBefore = u.StartedAt.Add(cmp.Or(cluster.Spec.PodWait, &metav1.Duration{Duration: defaultPodWait}).Duration)
	}
	return notBefore, refused
}
