//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestWritesSurviveEveryEnd(t *testing.T) {
	d := serve(t, "")
	demo := d.Create("demo")
	first, writes := d.Object("demo"), startWriter(demo)
	checkSameMembers := func() {
		t.Helper()
		writes.awaitMore()
		if now := pids(d.AwaitReason("demo", api.ReasonServing)); !slices.Equal(now, pids(first)) {
			t.Errorf("the members are %v, want the same %v", now, pids(first))
		}
	}
	writes.awaitMore()

	t.Log("after kill -9, a new daemon adopts the members, even if one failed to start in between")
	d.Kill()
	d.Fails(d.Command(rig.Binary(), "serve", "--config", d.File("vault: {keyFile: /nowhere/typo.key}")), "typo.key")
	d = d.Serve("")
	checkSameMembers()

	t.Log("so does one that SIGHUP executed")
	d.Reexecute()
	checkSameMembers()

	t.Log("a member that hangs is ended, and restarted alone")
	rig.Check(t, syscall.Kill(pids(first)[2], syscall.SIGSTOP))
	rig.Eventually(t, func() error {
		if now := pids(d.AwaitReason("demo", api.ReasonServing)); len(now) != 3 || now[2] == pids(first)[2] || !slices.Equal(now[:2], pids(first)[:2]) {
			return fmt.Errorf("the members are %v, and were %v", now, pids(first))
		}
		return nil
	})
	contains(t, d.Log(), "restarting kube-scheduler")

	t.Log("the cluster is stopped and started")
	d.Berth("cluster", "stop", "demo", "--wait")
	demo.Fails(demo.KubectlCommand("get", "--raw", "/version"), "the cluster is stopped")
	if stopped := d.Object("demo"); stopped.Status.Phase != api.PhaseUnavailable || d.Group().Child(first.Status.Instance).Populated() {
		t.Errorf("a request woke the stopped cluster: %+v", stopped.Status)
	}
	d.Berth("cluster", "start", "demo", "--wait")
	writes.awaitMore()

	t.Log("the daemon is stopped and started")
	d.Stop()
	if d.Group().Populated() {
		t.Error("processes outlived an orderly stop")
	}
	d = d.Serve("")
	writes.awaitMore()

	t.Log("every process is killed, and the cluster's directory is lost")
	d.Kill()
	rig.Check(t, d.Group().Remove())
	rig.Check(t, os.RemoveAll(filepath.Join(d.State, "clusters")))
	d = d.Serve("")
	writes.awaitMore()
	writes.checkKept()
	if last := d.Object("demo"); last.Status.Instance != first.Status.Instance || last.Status.URL != first.Status.URL {
		t.Errorf("the cluster is now %s at %s", last.Status.Instance, last.Status.URL)
	}
}

func TestPostgresRestartsUnderWrites(t *testing.T) {
	d := serve(t, "")
	demo := d.Create("demo")
	first := d.Object("demo")
	watch, err := demo.Client().CoreV1().ConfigMaps("default").Watch(t.Context(), metav1.ListOptions{})
	rig.Check(t, err)
	defer watch.Stop()
	seen := make(chan string, 1<<16)
	go func() {
		defer close(seen)
		for event := range watch.ResultChan() {
			if object, ok := event.Object.(metav1.Object); ok {
				seen <- object.GetName()
			}
		}
	}()
	writes := startWriter(demo)
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		writes.awaitMore()
		lock, err := os.ReadFile(filepath.Join(d.State, "postgres", "server", "data", "postmaster.pid"))
		rig.Check(t, err)
		pid, err := strconv.Atoi(strings.Fields(string(lock))[0])
		rig.Check(t, err)
		rig.Check(t, syscall.Kill(pid, signal))
		rig.Eventually(t, func() error {
			if now, _ := os.ReadFile(filepath.Join(d.State, "postgres", "server", "data", "postmaster.pid")); !strings.Contains(string(now), "ready") || string(now) == string(lock) {
				return fmt.Errorf("PostgreSQL is not back after %v", signal)
			}
			return nil
		})
	}
	writes.awaitMore()
	writes.checkKept()
	if now := pids(d.AwaitReason("demo", api.ReasonServing)); !d.Alive() || !slices.Equal(now, pids(first)) {
		t.Errorf("the daemon lives: %v; the members are %v, want the same %v", d.Alive(), now, pids(first))
	}
	times := map[string]int{}
	rig.Eventually(t, func() error {
		for len(seen) > 0 {
			times[<-seen]++
		}
		for _, name := range writes.written() {
			if times[name] != 1 {
				return fmt.Errorf("the watch saw %s %d times", name, times[name])
			}
		}
		return nil
	})
}

func TestTamperedIdentityHaltsUntilRepaired(t *testing.T) {
	d := serve(t, "clusters: [{name: victim}, {name: bystander}]")
	object := d.AwaitReason("victim", api.ReasonServing)
	victim, bystander := d.Reach("victim"), d.Reach("bystander")
	victim.Kubectl("create", "configmap", "kept")
	d.Berth("cluster", "stop", "victim", "--wait")
	path := filepath.Join(d.State, "clusters", object.Status.Instance, "pki", "client-ca.crt")
	rig.Check(t, os.WriteFile(path, bystander.Config().CAData, 0o640))

	berthFails(d.Host, "cluster start victim --wait", api.ReasonIdentityVerificationFailed, "client-ca.crt", "berth cluster repair victim")
	d.Berth("cluster", "stop", "victim", "--wait")
	berthFails(d.Host, "cluster start victim --wait", api.ReasonIdentityVerificationFailed)
	if d.Group().Child(object.Status.Instance).Populated() {
		t.Error("the halted cluster has processes")
	}
	victim.Fails(victim.KubectlCommand("get", "--raw", "/version"), "halted")
	contains(t, d.Berth("status"), "victim: identity check failed")
	bystander.Kubectl("get", "namespaces")

	d.Berth("cluster", "repair", "victim", "--wait")
	victim.Kubectl("get", "configmap", "kept")

	t.Log("a bundle that the vault has lost halts it too, and is never minted again")
	d.Berth("cluster", "stop", "victim", "--wait")
	d.Count("berth_"+d.Status.Appliance, `DELETE FROM secrets WHERE path LIKE '%' || $1 || '%' RETURNING 1`, object.Status.Instance)
	berthFails(d.Host, "cluster start victim --wait", "the vault has no secret")
	berthFails(d.Host, "cluster repair victim", "the vault has no secret")
}

func TestStartThatNeverSucceedsIsParked(t *testing.T) {
	t.Parallel()
	host, programs := rig.NewHost(t), t.TempDir()
	for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		rig.Check(t, os.WriteFile(filepath.Join(programs, name), []byte("#!/bin/sh\necho the injected fault >&2\nexit 3\n"), 0o755))
	}
	d := host.Serve(fmt.Sprintf("limits: {startTime: 20s}\nkubernetes: {paths: {1.34.3: %q}}", programs))
	berthFails(host, "cluster create demo --wait", api.ReasonInitTimeout, "exit status 3", "the injected fault", "berth cluster start demo")
	if starts := strings.Count(d.Berth("cluster", "logs", "demo"), "the injected fault"); starts > 6 {
		t.Errorf("the apiserver was started %d times, so there is no backoff", starts)
	}

	d.Berth("config", "apply", d.File("{}"))
	if reason := d.Object("demo").Condition(api.ConditionReady).Reason; reason != api.ReasonInitTimeout {
		t.Errorf("without a start the cluster is %s", reason)
	}
	d.Berth("cluster", "start", "demo", "--wait")
}
