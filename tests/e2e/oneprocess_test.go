//go:build linux

package e2e

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
)

// The addresses of a cluster's controller-manager in each slot.
const managerA, managerB = "127.0.0.1:10257", "127.0.0.1:10357"

// processesOf returns the ids of the processes that a cluster's members run in, sorted and each once.
func processesOf(cluster *api.Cluster) []int {
	return slices.Compact(slices.Sorted(slices.Values(rig.PIDs(cluster))))
}

// occupy takes an address in the network of a cluster's process, so that the member which wants it fails.
func occupy(t *testing.T, pid int, address string) (listener net.Listener) {
	t.Helper()
	inside, err := netns.OfProcess(pid)
	rig.Check(t, err)
	defer inside.Close()
	rig.Check(t, inside.Do(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	}))
	t.Cleanup(func() { listener.Close() })
	// A check of the member's health must fail at once, as it does where nothing listens.
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conn.Close()
		}
	}()
	return listener
}

// awaitControllers waits until the controller-manager has made a new Deployment's pod, and the scheduler has looked at it.
func awaitControllers(cluster *rig.Cluster, name string) {
	cluster.T.Helper()
	cluster.Kubectl("create", "deployment", name, "--image", "none")
	cluster.AwaitKubectl("Unschedulable", "get", "pods", "-l", "app="+name, "-o", "jsonpath={.items[*].status.conditions[0].reason}")
}

func TestFailingControllerLocksNobodyOut(t *testing.T) {
	d := serve(t, "")
	demo := d.Create("demo")

	t.Log("three members are one process, and each has its log")
	first := d.Object("demo")
	if len(first.Status.Members) != 3 || len(processesOf(first)) != 1 {
		t.Fatalf("the members are %v", first.Status.Members)
	}
	awaitSlot(d, demo, "a", first.Status.Version)
	for member, source := range map[string]string{"apiserver": "secure_serving.go", "controller-manager": "controllermanager.go", "scheduler": "Starting Kubernetes Scheduler"} {
		rig.Contains(t, d.Berth("cluster", "logs", "demo", member), source)
	}

	t.Log("the controller-manager fails inside that process, and then in its own, while one apiserver serves")
	d.Berth("cluster", "stop", "demo", "--wait")
	d.Berth("cluster", "start", "demo")
	var apiServer int
	for deadline := time.Now().Add(rig.Patience); apiServer == 0; time.Sleep(5 * time.Millisecond) {
		running, _ := d.Group().Child(first.Status.Instance).Processes()
		for _, pid := range running {
			if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); string(name) == "kube-apiserver\n" {
				apiServer = pid
			}
		}
		if time.Now().After(deadline) {
			t.Fatal("no apiserver starts")
		}
	}
	obstacle := occupy(t, apiServer, managerA)
	d.AwaitReason("demo", api.ReasonServing)
	witness := demo.StartWitness()
	rig.Eventually(t, func() error {
		if log := d.Berth("cluster", "logs", "demo", "controller-manager"); strings.Count(log, "address already in use") < 2 {
			return fmt.Errorf("the controller-manager has not failed twice:\n%s", log)
		}
		return nil
	})
	rig.Contains(t, d.Berth("status"), "demo: kube-controller-manager keeps failing", "berth cluster logs demo kube-controller-manager")

	t.Log("once it can start, it runs apart")
	obstacle.Close()
	awaitControllers(demo, "web")
	witness.Finish()
	awaitSlot(d, demo, "a", first.Status.Version)
	if now := rig.PIDs(d.Object("demo")); now[0] != apiServer || now[1] == apiServer {
		t.Errorf("the members are %v, and the apiserver was %d", now, apiServer)
	}
}

// nextPatch copies the built-in Kubernetes, and gives the copy the next patch's number.
func nextPatch(t *testing.T) (version, dir string) {
	built := config.Default().Kubernetes.Version
	version = built[:len(built)-1] + "9"
	if version == built {
		t.Fatalf("%s has no later patch of the same length", built)
	}
	dir = t.TempDir()
	program := bytes.ReplaceAll(readAll(t, rig.Program("kubernetes")), []byte("v"+built), []byte("v"+version))
	rig.Check(t, os.WriteFile(filepath.Join(dir, "kubernetes"), program, 0o755))
	for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		rig.Check(t, os.Symlink("kubernetes", filepath.Join(dir, name)))
	}
	return version, dir
}

func TestUpgradeOfOneProcess(t *testing.T) {
	d := serve(t, "")
	built := config.Default().Kubernetes.Version
	minor := built[:strings.LastIndex(built, ".")]
	d.Admin().Apply(fmt.Sprintf("apiVersion: socialweb.computer/v1alpha1\nkind: Cluster\nmetadata: {name: demo}\nspec: {version: %q}", minor))
	before, demo := d.AwaitReason("demo", api.ReasonServing), d.Reach("demo")
	witness := demo.StartWitness()

	t.Log("a newer patch is listed, and moves no cluster")
	next, dir := nextPatch(t)
	d.Berth("config", "apply", d.File(fmt.Sprintf("kubernetes: {paths: {%s: %q}}", next, dir)))
	listed := strings.Join(strings.Fields(d.Berth("cluster", "versions")), " ")
	rig.Contains(t, listed, "SUPPORT "+next+" built in ", built+" (default) built in ", "1.34.3 installed ended 2026-10-27")
	if now := d.Object("demo"); now.Status.Version != built || now.Upgrading() {
		t.Errorf("the cluster is %+v", now.Status)
	}

	t.Log("an upgrade that is abandoned after the controllers have stopped gives them processes of their own")
	obstacle := occupy(t, rig.PIDs(before)[0], managerB)
	d.BerthFails("cluster upgrade demo --wait --version "+minor, "stays at "+built, "kube-controller-manager ended", "address already in use")
	awaitSlot(d, demo, "a", built)
	if now := d.Object("demo"); rig.PIDs(now)[0] != rig.PIDs(before)[0] || len(processesOf(now)) != 3 {
		t.Errorf("the members were %v, and are %v", before.Status.Members, now.Status.Members)
	}
	awaitControllers(demo, "abandoned")

	t.Log("an upgrade makes them one process again, and so does the way back; no request fails")
	obstacle.Close()
	for _, step := range []struct{ command, slot, version string }{{"upgrade demo --version " + minor, "b", next}, {"rollback demo", "a", built}} {
		d.Berth(strings.Fields("cluster " + step.command + " --wait")...)
		awaitSlot(d, demo, step.slot, step.version)
		if now := d.Object("demo"); len(processesOf(now)) != 1 {
			t.Errorf("after %s the members are %v", step.command, now.Status.Members)
		}
		awaitControllers(demo, "in-"+step.slot)
	}
	witness.Finish()
}
