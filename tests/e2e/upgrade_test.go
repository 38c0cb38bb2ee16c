//go:build linux

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// A witness writes one ConfigMap after another and watches them come. It retries nothing, and takes no error.
type witness struct {
	t    testing.TB
	maps typed.ConfigMapInterface
	// stop ends the writes, and leave the watch too.
	stop, leave func()

	mu            sync.Mutex
	written, seen []string
	slowest       time.Duration
}

func startWitness(cluster *rig.Cluster) *witness {
	t, cfg := cluster.T, rig.Strict(cluster.T, cluster.Config())
	w := &witness{t: t, maps: kubernetes.NewForConfigOrDie(cfg).CoreV1().ConfigMaps("default")}
	before, err := w.maps.List(t.Context(), metav1.ListOptions{Limit: 1})
	rig.Check(t, err)
	writing, stopWriting := context.WithCancel(context.Background())
	watching, stopWatching := context.WithCancel(context.Background())
	var writer, watcher sync.WaitGroup
	writer.Go(func() { w.write(writing) })
	watcher.Go(func() { w.watch(watching, before.ResourceVersion) })
	w.stop = func() { stopWriting(); writer.Wait() }
	w.leave = func() { w.stop(); stopWatching(); watcher.Wait() }
	t.Cleanup(w.leave)
	return w
}

func (w *witness) write(until context.Context) {
	for ; until.Err() == nil; time.Sleep(20 * time.Millisecond) {
		began := time.Now()
		made, err := w.maps.Create(context.WithoutCancel(until), &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "write-"}}, metav1.CreateOptions{})
		if err != nil {
			w.t.Errorf("a write fails: %v", err)
			return
		}
		w.mu.Lock()
		w.written, w.slowest = append(w.written, made.Name), max(w.slowest, time.Since(began))
		w.mu.Unlock()
	}
}

// watch goes on from its last event whenever a stream ends in good order, as every client does.
func (w *witness) watch(ctx context.Context, from string) {
	for ctx.Err() == nil {
		events, err := w.maps.Watch(ctx, metav1.ListOptions{ResourceVersion: from})
		if err != nil {
			return // the client has said so
		}
		for event := range events.ResultChan() {
			made, ok := event.Object.(*core.ConfigMap)
			if !ok || event.Type != watch.Added {
				if ctx.Err() == nil {
					w.t.Errorf("the watch gives %+v", event)
				}
				return
			}
			w.mu.Lock()
			if from = made.ResourceVersion; made.GenerateName != "" {
				w.seen = append(w.seen, made.Name)
			}
			w.mu.Unlock()
		}
	}
}

// finish ends the writing, and waits until the watch has given each write once and in order.
func (w *witness) finish() (slowest time.Duration) {
	w.t.Helper()
	w.stop()
	defer w.leave()
	rig.Eventually(w.t, func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		if !w.t.Failed() && (len(w.written) == 0 || !slices.Equal(w.written, w.seen)) {
			return fmt.Errorf("%d writes are acknowledged, and the watch gave %d", len(w.written), len(w.seen))
		}
		return nil
	})
	return w.slowest
}

// awaitSlot waits until a cluster has the three members of one slot and no other process, and answers as a version.
func awaitSlot(d *rig.Daemon, cluster *rig.Cluster, slot, version string) {
	d.T.Helper()
	rig.Eventually(d.T, func() error {
		now := d.Object(cluster.Name)
		running, err := d.Group().Child(now.Status.Instance).Processes()
		if err != nil || now.Phase() != api.PhaseReady || now.Status.Slot != slot || len(running) != 3 ||
			!slices.Equal(slices.Sorted(slices.Values(running)), slices.Sorted(slices.Values(rig.PIDs(now)))) {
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
	before, witness := d.Object("demo"), startWitness(demo)

	t.Log("what breaks a rule is refused with the rule")
	d.BerthFails("cluster upgrade demo --version 1.35.0", "skips a minor version", "1.34 first")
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
	d.Berth("cluster", "upgrade", "demo", "--version", "1.34.3", "--wait")
	awaitSlot(d, demo, "b", "1.34.3")
	witness.finish()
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
	if now := d.Object("demo"); now.Status.Version != "1.33.4" || now.Status.Upgrade.Backup != file || len(readAll(t, file)) == 0 || now.Problem() != "" {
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
	witness := startWitness(demo)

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
	witness.finish()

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
		witness, began := startWitness(demo), time.Now()
		d.Berth("cluster", "upgrade", "demo", "--version", version, "--wait")
		awaitSlot(d, demo, slot, version)
		rolling = max(rolling, witness.finish())
		witness = startWitness(demo)
		time.Sleep(time.Since(began))
		resting = max(resting, witness.finish())
		slot, version = map[string]string{"a": "b", "b": "a"}[slot], d.Object("demo").Status.RetainedVersion
	}
	b.ReportMetric(rolling.Seconds()*1000, "ms/slowest-rolling")
	b.ReportMetric(resting.Seconds()*1000, "ms/slowest-resting")
	b.ReportMetric(rolling.Seconds()/resting.Seconds(), "ratio")
}
