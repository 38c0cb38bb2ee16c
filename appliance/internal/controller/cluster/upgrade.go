//go:build linux

package cluster

import (
	"cmp"
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/lifecycle"
)

const (
	monitorFor = time.Minute
	cancelled  = "it was cancelled"
)

// An upgrader moves a serving cluster to the version in its spec. Its fields are what it has seen since the swap.
type upgrader struct {
	processes             []api.MemberStatus
	readyNodes            int32
	restarts, nodeChanges int
}

func (u *upgrader) reconcile(ctx context.Context, s *scope) error {
	rollout := s.instance.Rollout()
	if err := u.step(ctx, s); err != nil || rollout == nil || s.instance.Rollout() != nil {
		return err
	}
	// The spec may ask for another upgrade, now that this rollout has ended.
	return u.step(ctx, s)
}

func (u *upgrader) step(ctx context.Context, s *scope) error {
	c, rollout := s.cluster, s.instance.Rollout()
	state := rollout.State()
	switch lifecycle.DecideUpgrade(c, state) {
	case lifecycle.UpgradeBegin:
		to, err := s.options.resolveVersion(c.Spec.Version)
		if err != nil {
			return err
		}
		c.Status.Upgrade = api.Upgrade{Phase: api.UpgradeWaiting, From: c.Status.Version, To: to, StartedAt: metav1.Now()}
		return checkAndRollOut(ctx, s)
	case lifecycle.UpgradeCheck:
		return checkAndRollOut(ctx, s)
	case lifecycle.UpgradeReportProgress:
		reportUpgrade(s, api.UpgradeRolling, state.Progress)
	case lifecycle.UpgradeStartControllers:
		c.Status.Upgrade.Backup = rollout.Backup
		rollout.StartControllers()
	case lifecycle.UpgradeCommit:
		if err := recordNewSlot(ctx, s, state.Slot); err != nil {
			return err
		}
		u.swap(ctx, s)
	case lifecycle.UpgradeSwap:
		// An earlier commit was stored, though its answer was lost.
		u.swap(ctx, s)
	case lifecycle.UpgradeFinish:
		s.instance.CancelRollout()
	case lifecycle.UpgradeMonitor:
		u.monitor(s)
	case lifecycle.UpgradeCancel:
		return failUpgrade(ctx, s, cancelled)
	case lifecycle.UpgradeRollBack:
		message := "a process of the new slot ended; its log is in " + rollout.LogDir()
		if state.Err != nil {
			message = state.Err.Error()
		}
		if s.instance.State().Store.Full() {
			message += "; the cluster's store is full too, so delete some objects before you try again"
		}
		return failUpgrade(ctx, s, message)
	}
	return nil
}

func checkAndRollOut(ctx context.Context, s *scope) error {
	c, upgrade := s.cluster, &s.cluster.Status.Upgrade
	upgrade.Generation = c.Generation
	facts, errRead := readUpgradeFacts(ctx, s.instance.State(), upgrade.To)
	notBefore, refused := lifecycle.CheckUpgrade(c, facts)
	if refused != nil {
		reportUpgrade(s, api.UpgradeRefused, refused.Error())
		return nil
	} else if errRead != nil {
		return errRead
	}
	upgrade.PodsRunning = facts.RunningPod != ""
	if left := time.Until(notBefore); left > 0 {
		reportUpgrade(s, api.UpgradeWaiting, fmt.Sprintf("waiting until %s for pods to end, such as %s; --pod-wait 0s goes ahead now",
			notBefore.UTC().Format(time.RFC3339), facts.RunningPod))
		s.status.requeue(min(retryInterval, left))
		return nil
	}

	// A rollout that the stored status does not know would be cancelled by the next reconcile, and begun again at once.
	if upgrade.Phase != api.UpgradeRolling {
		reportUpgrade(s, api.UpgradeRolling, "starting")
	}
	if err := s.save(ctx); err != nil {
		return err
	}
	var backUp func(context.Context) (string, error)
	if !api.SameMinor(upgrade.From, upgrade.To) {
		before := c.DeepCopy()
		backUp = func(ctx context.Context) (string, error) { return s.options.Backups.Take(ctx, before) }
	}
	spec := s.spec()
	spec.Version = upgrade.To
	if err := s.instance.BeginRollout(spec, backUp); err != nil {
		reportUpgrade(s, api.UpgradeRolling, err.Error())
		return err
	}
	// The new apiserver must find room for its default objects, also in a full store.
	limitStore(s)
	return nil
}

// readUpgradeFacts returns those that it has read even beside an error, since they may be enough to refuse.
func readUpgradeFacts(ctx context.Context, state controlplane.State, version string) (f lifecycle.UpgradeFacts, err error) {
	f.Overdrawn = state.Store.Overdrawn()
	if f.StrayEndpoint, err = state.API.StrayEndpoint(ctx); err == nil {
		err = state.API.EachKubelet(ctx, func(node, kubelet string) {
			f.KubeletErr = cmp.Or(f.KubeletErr, api.CheckKubelet(version, node, kubelet))
		})
	}
	if err == nil {
		f.RunningPod, err = state.API.RunningPod(ctx)
	}
	return f, err
}

// recordNewSlot comes before the swap, so that a new daemon adopts the slot which may have served.
func recordNewSlot(ctx context.Context, s *scope, slot string) error {
	to, before := &s.cluster.Status, s.cluster.Status.DeepCopy()
	upgrade := &to.Upgrade
	to.Slot, to.Version, to.RetainedVersion, upgrade.SwappedAt = slot, upgrade.To, upgrade.From, new(metav1.Now())
	message := fmt.Sprintf("slot %s took over after %s, and the controllers changed over in %s",
		slot, time.Since(upgrade.StartedAt.Time).Round(time.Second), time.Since(s.instance.Rollout().ControllersStoppedAt).Round(100*time.Millisecond))
	if upgrade.PodsRunning {
		message += ", with pods still running"
	}
	reportUpgrade(s, api.UpgradeObserving, message)
	err := s.save(ctx)
	if err != nil {
		*to = *before
	}
	return err
}

func (u *upgrader) swap(ctx context.Context, s *scope) {
	*u, s.hosted.startup.bootstrapAt = upgrader{}, time.Time{}
	s.instance.Rollout().Swap()
	admitTenant(ctx, s)
	s.instance.Rollout().StopOldSlot(s.proxy.Busy)
}

func (u *upgrader) monitor(s *scope) {
	upgrade := s.cluster.Status.Upgrade
	if upgrade.Phase != api.UpgradeObserving || upgrade.SwappedAt == nil {
		return
	}
	processes, ready := s.instance.State().Running, s.cluster.Status.Nodes.Ready
	if u.processes != nil {
		for i := range min(len(processes), len(u.processes)) {
			if processes[i] != u.processes[i] {
				u.restarts++
			}
		}
		u.nodeChanges += int(max(ready-u.readyNodes, u.readyNodes-ready))
	}
	u.processes, u.readyNodes = processes, ready
	if left := time.Until(upgrade.SwappedAt.Add(monitorFor)); left > 0 {
		s.status.requeue(left)
		return
	}
	reportUpgrade(s, api.UpgradeCompleted, fmt.Sprintf("%s; in the minute after, processes restarted %d times and the number of ready nodes changed %d times",
		upgrade.Message, u.restarts, u.nodeChanges))
}

func failUpgrade(ctx context.Context, s *scope, message string) error {
	reportUpgrade(s, api.UpgradeFailed, message)
	if rollout := s.instance.Rollout(); rollout != nil {
		return rollout.RollBack(ctx, s.spec())
	}
	return nil
}

// interruptUpgrade keeps the status true for a cluster that does not serve, where no upgrade goes on.
func interruptUpgrade(s *scope, d lifecycle.Decision) {
	switch upgrade := s.cluster.Status.Upgrade; {
	case upgrade.Phase == api.UpgradeObserving && d.Phase != api.PhaseInitializing:
		reportUpgrade(s, api.UpgradeCompleted, upgrade.Message+"; it stopped serving within the minute after")
	case !lifecycle.UpgradeUnderWay(upgrade):
	case !s.cluster.Upgrading():
		reportUpgrade(s, api.UpgradeFailed, cancelled)
	default:
		reportUpgrade(s, api.UpgradeWaiting, "it was interrupted, and begins again when the cluster is next Ready")
	}
}

func reportUpgrade(s *scope, phase api.UpgradePhase, message string) {
	upgrade := &s.cluster.Status.Upgrade
	if upgrade.Phase != phase {
		s.hosted.Log.Info("the upgrade changed", "from", upgrade.From, "to", upgrade.To, "phase", phase, "message", message)
	}
	upgrade.Phase, upgrade.Message = phase, lifecycle.Truncate(message)
}
