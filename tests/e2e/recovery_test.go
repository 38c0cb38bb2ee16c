//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestWritesSurviveEveryEnd(t *testing.T) {
	d := serve(t, "")
	demo := d.Create("demo")
	first, writes := d.Object("demo"), demo.StartWriter()
	checkSameMembers := func() {
		t.Helper()
		writes.AwaitMore()
		if now := rig.PIDs(d.AwaitReason("demo", api.ReasonServing)); !slices.Equal(now, rig.PIDs(first)) {
			t.Errorf("the members are %v, want the same %v", now, rig.PIDs(first))
		}
	}
	writes.AwaitMore()

	t.Log("after kill -9, a new daemon adopts the members, even if one failed to start in between")
	d.Kill()
	d.Fails(d.Command(rig.Binary(), "serve", "--config", d.File("vault: {keyFile: /nowhere/typo.key}")), "typo.key")
	d = d.Serve("")
	checkSameMembers()

	t.Log("so does one that SIGHUP executed")
	d.Reexecute()
	checkSameMembers()

	t.Log("a controller may end the members' one process, so after that each has its own")
	rig.Check(t, syscall.Kill(rig.PIDs(first)[0], syscall.SIGKILL))
	rig.Eventually(t, func() error {
		if first = d.AwaitReason("demo", api.ReasonServing); len(processesOf(first)) != 3 {
			return fmt.Errorf("the members are %v", first.Status.Members)
		}
		return nil
	})
	if len(first.Status.Alerts) > 0 {
		t.Errorf("a single exit gives the alerts %q", first.Status.Alerts)
	}

	t.Log("a member that hangs is ended, and restarted alone")
	rig.Check(t, syscall.Kill(rig.PIDs(first)[2], syscall.SIGSTOP))
	rig.Eventually(t, func() error {
		if now := rig.PIDs(d.AwaitReason("demo", api.ReasonServing)); len(now) != 3 || now[2] == rig.PIDs(first)[2] || !slices.Equal(now[:2], rig.PIDs(first)[:2]) {
			return fmt.Errorf("the members are %v, and were %v", now, rig.PIDs(first))
		}
		return nil
	})
	rig.Contains(t, d.Log(), "restarting kube-scheduler")

	t.Log("the cluster is stopped and started")
	d.Berth("cluster", "stop", "demo", "--wait")
	demo.Fails(demo.KubectlCommand("get", "--raw", "/version"), "the cluster is stopped")
	if stopped := d.Object("demo"); stopped.Status.Phase != api.PhaseUnavailable || d.Group().Child(first.Status.Instance).Populated() {
		t.Errorf("a request woke the stopped cluster: %+v", stopped.Status)
	}
	d.Berth("cluster", "start", "demo", "--wait")
	writes.AwaitMore()

	t.Log("the daemon is stopped and started")
	d.Stop()
	if d.Group().Populated() {
		t.Error("processes outlived an orderly stop")
	}
	d = d.Serve("")
	writes.AwaitMore()

	t.Log("every process is killed, and the cluster's directory is lost")
	d.Kill()
	rig.Check(t, d.Group().Remove())
	rig.Check(t, os.RemoveAll(filepath.Join(d.State, "clusters")))
	d = d.Serve("")
	writes.AwaitMore()
	writes.CheckKept()
	if last := d.Object("demo"); last.Status.Instance != first.Status.Instance || last.Status.URL != first.Status.URL {
		t.Errorf("the cluster is now %s at %s", last.Status.Instance, last.Status.URL)
	}
}

func TestAHungAPIServerIsRestarted(t *testing.T) {
	d := serve(t, "limits: {startTime: 2m}")
	demo := d.Create("demo")
	before := rig.PIDs(d.Object("demo"))
	rig.Check(t, syscall.Kill(before[0], syscall.SIGSTOP))
	rig.Eventually(t, func() error {
		if now := d.Object("demo"); now.Phase() != api.PhaseReady || slices.Equal(rig.PIDs(now), before) {
			return fmt.Errorf("the cluster is %s with the members %v", now.Phase(), rig.PIDs(now))
		}
		return nil
	})
	demo.Kubectl("create", "configmap", "after")
	rig.Contains(t, d.Berth("status"), "demo: kube-apiserver did not answer and was restarted")
}

// refuseStatuses makes each write of a Cluster fail, until undo is called.
func refuseStatuses(d *rig.Daemon) (undo func()) {
	run := func(statement string) {
		conn := d.Database("berth_" + d.Status.Appliance + "_objects")
		defer conn.Close(d.T.Context())
		_, err := conn.Exec(d.T.Context(), statement)
		rig.Check(d.T, err)
	}
	run(`ALTER TABLE kine ADD CONSTRAINT fault CHECK (name NOT LIKE '%/clusters/%') NOT VALID`)
	return func() { run(`ALTER TABLE kine DROP CONSTRAINT fault`) }
}

func TestTamperedIdentityHaltsUntilRepaired(t *testing.T) {
	d := serve(t, "clusters: [{name: victim}, {name: bystander}]")
	object := d.AwaitReason("victim", api.ReasonServing)
	victim, bystander := d.Reach("victim"), d.Reach("bystander")
	victim.Kubectl("create", "configmap", "kept")
	d.Berth("cluster", "stop", "victim", "--wait")
	path := filepath.Join(d.State, "clusters", object.Status.Instance, "pki", "client-ca.crt")
	rig.Check(t, os.WriteFile(path, bystander.Config().CAData, 0o640))

	d.BerthFails("cluster start victim --wait", api.ReasonIdentityVerificationFailed, "client-ca.crt", "berth cluster repair victim")
	d.Berth("cluster", "stop", "victim", "--wait")
	d.BerthFails("cluster start victim --wait", api.ReasonIdentityVerificationFailed)
	if d.Group().Child(object.Status.Instance).Populated() {
		t.Error("the halted cluster has processes")
	}
	victim.Fails(victim.KubectlCommand("get", "--raw", "/version"), "halted")
	rig.Contains(t, d.Berth("status"), "victim: identity check failed")
	bystander.Kubectl("get", "namespaces")

	t.Log("a repair or a sleep whose status cannot be stored says so")
	undo := refuseStatuses(d)
	d.BerthFails("cluster repair victim", "was not stored")
	d.BerthFails("cluster sleep bystander", "was not stored")
	undo()

	d.Berth("cluster", "repair", "victim", "--wait")
	victim.Kubectl("get", "configmap", "kept")

	t.Log("a bundle that the vault has lost halts it too, and is never minted again")
	d.Berth("cluster", "stop", "victim", "--wait")
	d.Count("berth_"+d.Status.Appliance, `DELETE FROM secrets WHERE path LIKE '%' || $1 || '%' RETURNING 1`, object.Status.Instance)
	d.BerthFails("cluster start victim --wait", "the vault has no secret")
	d.BerthFails("cluster repair victim", "the vault has no secret")
}

func TestStartThatNeverSucceedsIsParked(t *testing.T) {
	t.Parallel()
	host, programs := rig.NewHost(t), t.TempDir()
	for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		rig.Check(t, os.WriteFile(filepath.Join(programs, name), []byte("#!/bin/sh\necho the injected fault >&2\nexit 3\n"), 0o755))
	}
	d := host.Serve(fmt.Sprintf("limits: {startTime: 20s}\nkubernetes: {paths: {1.37.3: %q}}", programs))
	host.BerthFails("cluster create demo --wait", api.ReasonInitTimeout, "exit status 3", "the injected fault", "berth cluster start demo")
	if starts := strings.Count(d.Berth("cluster", "logs", "demo"), "the injected fault"); starts > 6 {
		t.Errorf("the apiserver was started %d times, so there is no backoff", starts)
	}

	d.Berth("config", "apply", d.File("{}"))
	if reason := d.Object("demo").Condition(api.ConditionReady).Reason; reason != api.ReasonInitTimeout {
		t.Errorf("without a start the cluster is %s", reason)
	}
	d.Berth("cluster", "start", "demo", "--wait")
}

func TestClustersOutlastADefaultVersionThatCannotBeFetched(t *testing.T) {
	t.Parallel()
	const old = "1.34.3"
	host := rig.NewHost(t)
	host.Env = append(host.Env, "BERTH_CACHE_DIR="+t.TempDir())
	paths := fmt.Sprintf("paths: {%s: %q}", old, rig.ProgramOf(old, ""))
	d := host.Serve("kubernetes: {version: " + old + ", " + paths + "}")
	demo := d.Create("demo")
	d.Stop()

	d = host.Serve("kubernetes: {" + paths + "}")
	d.AwaitReason("demo", api.ReasonServing)
	rig.Contains(t, demo.Kubectl("get", "namespaces"), "kube-system")
}
