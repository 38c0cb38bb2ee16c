//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// awaitSlot waits until a cluster has the three members of one slot and no other process, and answers as a version.
func awaitSlot(d *rig.Daemon, cluster *rig.Cluster, slot, version string) {
	d.T.Helper()
	rig.Eventually(d.T, func() error {
		now := d.Object(cluster.Name)
		running, err := d.Group().Child(now.Status.Instance).Processes()
		if err != nil || now.Phase() != api.PhaseReady || now.Status.Slot != slot || len(now.Status.Members) != 3 ||
			!slices.Equal(slices.Sorted(slices.Values(running)), processesOf(now)) {
			return fmt.Errorf("the processes are %v (%w), and the status is %+v", running, err, now.Status)
		}
		return nil
	})
	rig.Contains(d.T, cluster.Kubectl("get", "--raw", "/version"), `"v`+version)
}

// brokenKubernetes returns a directory with the programs of a version, of which one only fails.
func brokenKubernetes(t *testing.T, version, broken string) string {
	dir, err := os.MkdirTemp("", "broken") // members must be able to reach it
	rig.Check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	rig.Check(t, os.Chmod(dir, 0o755))
	for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		program := rig.ProgramOf(version, name)
		if name == broken {
			program = "/usr/bin/false"
		}
		rig.Check(t, os.Symlink(program, filepath.Join(dir, name)))
	}
	return dir
}

func TestUpgradeAcrossMinors(t *testing.T) {
	d := serve(t, fmt.Sprintf("kubernetes: {paths: {1.34.1: %q, 1.34.0: %q}}",
		brokenKubernetes(t, "1.34.3", "kube-apiserver"), brokenKubernetes(t, "1.34.0", "kube-scheduler")))
	demo := d.Create("demo", "--version", "1.33.4")
	before, witness := d.Object("demo"), demo.StartWitness()

	t.Log("a version that has ended is an alert, and upstream's programs are three processes")
	const ended = "Kubernetes 1.33 ended on 2026-06-28"
	rig.Contains(t, d.Berth("status"), "demo: "+ended, "berth cluster upgrade demo --version 1.34")
	rig.Contains(t, d.Berth("cluster", "get", "demo"), ended)
	rig.Contains(t, d.Admin().Kubectl("get", "--raw", "/metrics"), `berth_cluster_alert{name="demo",namespace="default"} 1`)
	if len(processesOf(before)) != 3 {
		t.Errorf("the members are %v", before.Status.Members)
	}

	t.Log("what breaks a rule is refused with the rule")
	d.BerthFails("cluster upgrade demo --version 1.35", "skips a minor version", "1.34 first")
	d.BerthFails("cluster rollback demo", "nothing to roll back to")
	// Berth deletes a Node that has no claim, which the finalizer holds up.
	demo.Apply("{apiVersion: v1, kind: Node, metadata: {name: old, finalizers: [example.org/hold]}, status: {nodeInfo: {kubeletVersion: v1.30.0}}}")
	d.BerthFails("cluster upgrade demo --version 1.34.3 --wait", "node old", "at most 3 minor")
	demo.Kubectl("patch", "node", "old", "-p", `{"metadata": {"finalizers": null}}`, "--type", "merge")
	demo.Kubectl("delete", "node", "old", "--ignore-not-found")

	t.Log("a broken program leaves the old slot serving")
	d.BerthFails("cluster upgrade demo --version 1.34.1 --wait", "stays at 1.33.4", "kube-apiserver ended")
	if after := d.Object("demo"); !slices.Equal(rig.PIDs(after), rig.PIDs(before)) || !strings.Contains(after.Problem(), "kube-apiserver ended") {
		t.Errorf("the cluster was %+v, and is %+v", before.Status, after.Status)
	}
	d.BerthFails("cluster upgrade demo --version 1.34.0 --wait", "stays at 1.33.4", "kube-scheduler ended")
	awaitSlot(d, demo, "a", "1.33.4")

	t.Log("an upgrade takes a backup, and no client notices it")
	d.Berth("cluster", "upgrade", "demo", "--version", "1.34", "--wait")
	awaitSlot(d, demo, "b", "1.34.3")
	witness.Finish()
	after := d.Object("demo")
	if ready := after.Condition(api.ConditionReady); after.Status.URL != before.Status.URL || ready.LastTransitionTime != before.Condition(api.ConditionReady).LastTransitionTime {
		t.Errorf("the cluster was %+v, and is %+v", before.Status, after.Status)
	}
	if kept, _ := filepath.Glob(filepath.Join(filepath.Dir(after.Status.Upgrade.Backup), "*")); !slices.Equal(kept, []string{after.Status.Upgrade.Backup}) {
		t.Errorf("the backups are %q, and the status names %q", kept, after.Status.Upgrade.Backup)
	}
	d.BerthFails("cluster rollback demo", "never goes back across minor versions")
}

func TestUpgradeOfAFullClusterAndItsWayBack(t *testing.T) {
	d := serve(t, "limits: {storage: 8Mi}")
	demo := d.Create("demo", "--version", "1.33.4")
	maps := demo.Client().CoreV1().ConfigMaps("default")
	for size := 512 << 10; size > 0; {
		filler := &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "filler-"}, Data: map[string]string{"a": strings.Repeat("a", size)}}
		if _, err := maps.Create(t.Context(), filler, metav1.CreateOptions{}); err != nil {
			rig.Contains(t, err.Error(), "limits.storage")
			size /= 8
		}
	}

	t.Log("a stop interrupts an upgrade, and the status says so")
	d.Berth("cluster", "upgrade", "demo", "--version", "1.34.3")
	rig.Eventually(t, func() error {
		if u := d.Object("demo").Status.Upgrade; u.Phase != api.UpgradeRolling {
			return fmt.Errorf("the upgrade is %+v", u)
		}
		return nil
	})
	d.Berth("cluster", "stop", "demo", "--wait")
	if u := d.Object("demo").Status.Upgrade; u.Phase != api.UpgradeWaiting || !strings.Contains(u.Message, "interrupted") {
		t.Errorf("the stopped cluster's upgrade is %+v", u)
	}

	t.Log("the full cluster takes the upgrade, and stays full")
	d.Berth("cluster", "start", "demo", "--wait")
	d.Berth("cluster", "upgrade", "demo", "--version", "1.34.3", "--wait")
	demo.Fails(demo.KubectlCommand("create", "configmap", "more"), "limits.storage")

	t.Log("the backup from before it outlasts its own restore, and goes with the cluster")
	file := d.Object("demo").Status.Upgrade.Backup
	d.Berth("cluster", "restore", "demo", "--from", file, "--wait")
	hasOnly(d, 1)
	if now := d.Object("demo"); now.Status.Version != "1.33.4" || now.Status.Upgrade.Backup != file || len(readAll(t, file)) == 0 || !strings.Contains(now.Problem(), "1.33 ended") {
		t.Errorf("the restored cluster is %+v", now.Status)
	}
	d.Berth("cluster", "delete", "demo", "--wait")
	if left, _ := filepath.Glob(filepath.Join(d.State, "before-upgrade", "*")); len(left) > 0 {
		t.Errorf("the deleted cluster left %v", left)
	}
}

func TestRollbackAndCrashes(t *testing.T) {
	d := serve(t, "")
	demo := d.Create("demo", "--version", "1.34.0")
	witness := demo.StartWitness()

	t.Log("an upgrade waits for running pods, as long as it is told to")
	demo.Kubectl("run", "busy", "--image", "none")
	demo.Kubectl("patch", "pod", "busy", "--subresource", "status", "-p", `{"status": {"phase": "Running"}}`)
	d.BerthFails("cluster upgrade demo --version 1.34.3 --wait --timeout 3s", "gave up")
	rig.Eventually(t, func() error {
		if u := d.Object("demo").Status.Upgrade; u.Phase != api.UpgradeWaiting || !strings.Contains(u.Message, "default/busy") {
			return fmt.Errorf("the upgrade is %+v", u)
		}
		return nil
	})
	d.Berth("cluster", "upgrade", "demo", "--version", "1.34.3", "--pod-wait", "0s", "--wait")
	rig.Contains(t, d.Berth("cluster", "get", "demo"), "with pods still running")
	awaitSlot(d, demo, "b", "1.34.3")
	d.Berth("cluster", "rollback", "demo", "--wait")
	awaitSlot(d, demo, "a", "1.34.0")
	witness.Finish()

	t.Log("a crash before the swap is recorded, or just after, ends on one whole slot")
	writer, instance := demo.StartWriter(), d.Object("demo").Status.Instance
	d.Berth("cluster", "upgrade", "demo", "--version", "1.34.3")
	for _, reached := range []func() bool{
		func() bool { running, _ := d.Group().Child(instance).Processes(); return len(running) > 3 },
		func() bool { return d.Object("demo").Status.Slot == "b" },
	} {
		for deadline := time.Now().Add(rig.Patience); !reached(); time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("the upgrade stays at %+v", d.Object("demo").Status.Upgrade)
			}
		}
		d.Kill()
		d = d.Serve("")
	}
	awaitSlot(d, demo, "b", "1.34.3")
	writer.AwaitMore()
	writer.CheckKept()
}

// BenchmarkUpgradePause compares the slowest write during a roll with the slowest in as long a time without one.
func BenchmarkUpgradePause(b *testing.B) {
	d := rig.NewHost(b).Serve("")
	demo := d.Create("demo", "--version", "1.34.0")
	var rolling, resting time.Duration
	for slot, version := "b", "1.34.3"; b.Loop(); {
		witness, began := demo.StartWitness(), time.Now()
		d.Berth("cluster", "upgrade", "demo", "--version", version, "--wait")
		awaitSlot(d, demo, slot, version)
		rolling = max(rolling, witness.Finish())
		witness = demo.StartWitness()
		time.Sleep(time.Since(began))
		resting = max(resting, witness.Finish())
		slot, version = map[string]string{"a": "b", "b": "a"}[slot], d.Object("demo").Status.RetainedVersion
	}
	b.ReportMetric(rolling.Seconds()*1000, "ms/slowest-rolling")
	b.ReportMetric(resting.Seconds()*1000, "ms/slowest-resting")
	b.ReportMetric(rolling.Seconds()/resting.Seconds(), "ratio")
}
