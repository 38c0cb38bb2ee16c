package lifecycle

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

func TestDecideUpgrade(t *testing.T) {
	rolling := api.Upgrade{Phase: api.UpgradeRolling, To: "1.34.3"}
	for name, row := range map[string]struct {
		wanted  string
		upgrade api.Upgrade
		rollout Rollout
		want    UpgradeStep
	}{
		"nothing is asked":       {"", api.Upgrade{}, Rollout{}, UpgradeMonitor},
		"asked":                  {"1.34.3", api.Upgrade{}, Rollout{}, UpgradeBegin},
		"asked for another":      {"1.34.0", rolling, Rollout{}, UpgradeBegin},
		"interrupted":            {"1.34.3", rolling, Rollout{}, UpgradeCheck},
		"no longer asked":        {"", rolling, Rollout{}, UpgradeCancel},
		"failed":                 {"1.34.3", api.Upgrade{Phase: api.UpgradeFailed, To: "1.34.3", Generation: 2}, Rollout{}, UpgradeNothing},
		"failed, and asked anew": {"1.34.3", api.Upgrade{Phase: api.UpgradeFailed, To: "1.34.3", Generation: 1}, Rollout{}, UpgradeBegin},
		"starting":               {"1.34.3", rolling, Rollout{Stage: StartingAPIServer, Slot: "b"}, UpgradeReportProgress},
		"cancelled":              {"", rolling, Rollout{Stage: StartingAPIServer, Slot: "b"}, UpgradeCancel},
		"the apiserver failed":   {"1.34.3", rolling, Rollout{Stage: StartingAPIServer, Slot: "b", Done: true, Err: io.EOF}, UpgradeRollBack},
		"the apiserver is ready": {"1.34.3", rolling, Rollout{Stage: StartingAPIServer, Slot: "b", Done: true}, UpgradeStartControllers},
		"a process was lost":     {"1.34.3", rolling, Rollout{Stage: StartingControllers, Slot: "b", Done: true}, UpgradeRollBack},
		"all are ready":          {"1.34.3", rolling, Rollout{Stage: StartingControllers, Slot: "b", Done: true, Complete: true}, UpgradeCommit},
		"committed":              {"", rolling, Rollout{Stage: StartingControllers, Slot: "a", Done: true, Complete: true}, UpgradeSwap},
		"the old slot stops":     {"", rolling, Rollout{Stage: StoppingOldSlot, Slot: "b"}, UpgradeNothing},
		"it has stopped":         {"", rolling, Rollout{Stage: StoppingOldSlot, Slot: "b", Done: true}, UpgradeFinish},
	} {
		c := &api.Cluster{Spec: api.ClusterSpec{Version: row.wanted}, Status: api.ClusterStatus{Slot: "a", Version: "1.33.4", Upgrade: row.upgrade}}
		c.Generation = 2
		if got := DecideUpgrade(c, row.rollout); got != row.want {
			t.Errorf("%s: got %s, want %s", name, got, row.want)
		}
	}
}

func TestCheckUpgrade(t *testing.T) {
	began := time.Unix(1000, 0)
	for _, row := range []struct {
		to      string
		facts   UpgradeFacts
		refusal string
		wait    time.Duration
	}{
		{"1.34.3", UpgradeFacts{}, "<nil>", 0},
		{"1.35.0", UpgradeFacts{}, "1.35", 0},
		{"1.34.3", UpgradeFacts{Overdrawn: true}, "limits.storage", 0},
		{"1.33.5", UpgradeFacts{Overdrawn: true}, "<nil>", 0},
		{"1.34.3", UpgradeFacts{StrayEndpoint: "10.0.0.9"}, "remove 10.0.0.9", 0},
		{"1.34.3", UpgradeFacts{KubeletErr: io.EOF}, "EOF", 0},
		{"1.34.3", UpgradeFacts{RunningPod: "default/db"}, "<nil>", defaultPodWait},
	} {
		c := &api.Cluster{Status: api.ClusterStatus{Upgrade: api.Upgrade{From: "1.33.4", To: row.to, StartedAt: metav1.NewTime(began)}}}
		if notBefore, err := CheckUpgrade(c, row.facts); !strings.Contains(fmt.Sprint(err), row.refusal) || max(notBefore.Sub(began), 0) != row.wait {
			t.Errorf("%+v gives %s and %v", row, notBefore, err)
		}
	}
}

func TestDecidePlacement(t *testing.T) {
	for name, row := range map[string]struct {
		facts PlacementFacts
		want  Placement
	}{
		"new":               {PlacementFacts{Holder: "a", Instance: "x", Epoch: 1}, Placement{Register: true}},
		"unchanged":         {PlacementFacts{Holder: "a", Recorded: "a", Instance: "x", Epoch: 1, LocalInstance: "x", LocalEpoch: 1}, Placement{}},
		"gone":              {PlacementFacts{LocalInstance: "x", LocalEpoch: 1}, Placement{Release: true, Forget: true}},
		"never seen":        {PlacementFacts{}, Placement{}},
		"restored":          {PlacementFacts{Holder: "a", Instance: "y", LocalInstance: "x"}, Placement{Release: true, Forget: true, Register: true}},
		"another's":         {PlacementFacts{Holder: "b", Recorded: "b", Instance: "x", Epoch: 1}, Placement{Register: true, Relay: true}},
		"taken over":        {PlacementFacts{Holder: "a", Recorded: "b", Instance: "x", Epoch: 2, LocalInstance: "x", LocalEpoch: 1}, Placement{Release: true, Register: true, TakeOver: true}},
		"lost":              {PlacementFacts{Holder: "b", Recorded: "a", Instance: "x", Epoch: 2, LocalInstance: "x", LocalEpoch: 1}, Placement{Release: true, Register: true, Relay: true, NotifyHolder: true}},
		"lost and regained": {PlacementFacts{Holder: "a", Recorded: "a", Instance: "x", Epoch: 3, LocalInstance: "x", LocalEpoch: 1}, Placement{Release: true, Register: true}},
	} {
		row.facts.Self = "a"
		if got := DecidePlacement(row.facts); got != row.want {
			t.Errorf("%s: got %+v, want %+v", name, got, row.want)
		}
	}
}

func TestStaysAwake(t *testing.T) {
	now := time.Unix(1000, 0)
	for _, row := range []struct {
		pending string
		next    time.Time
		want    bool
	}{{"", time.Time{}, false}, {"a Job runs", time.Time{}, true}, {"", now.Add(29 * time.Second), true}, {"", now.Add(30 * time.Second), false}} {
		if got := StaysAwake(now, row.pending, row.next); got != row.want {
			t.Errorf("%+v gives %v", row, got)
		}
	}
}
