//go:build linux && vm

package nodes

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/tests/internal/rig"
)

// The first release's nodes have containerd 1.7. This boots no guest, but it needs that release's runtime.
func TestEarlierMachineGetsContainerd2(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	h := net.Connect(rig.NewHost(t))
	desk, late := rig.NewMachine(net.Connect(rig.NewHost(t))), rig.NewMachine(net.Connect(rig.NewHost(t)))
	downloads := t.TempDir()
	oldRuntime := filepath.Join(downloads, map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH], "runtime-1.tar.zst")
	offerOldRuntime := func() { h.Output(h.Command("install", "-D", rig.FirstRelease(t, "runtime-1.tar.zst"), oldRuntime)) }
	offerOldRuntime()
	d := h.ServeFirstRelease(fmt.Sprintf("{links: {addresses: [11.0.1.2]}, nodes: {downloads: {dir: %q}}}", downloads))
	c := cluster{h.Create("web")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	joinWithOldAgent := func(m *rig.Machine, name string) rig.Agent {
		// That agent's kubelet takes no pod on a disk that is 85% full.
		m.Output(m.Shell("mount -t tmpfs -o size=2g lib /var/lib"))
		line := strings.TrimSpace(h.Berth("node", "token", "web", "--name", name))
		return m.StartAgent(strings.Replace(line, "| berth ", "| "+rig.FirstRelease(t, "berth")+" ", 1))
	}
	agent := joinWithOldAgent(desk, "desk")
	restartAgent := func() {
		agent.Signal("TERM")
		rig.Check(t, <-agent.Ended)
		agent = desk.StartAgent("berth node run")
	}
	c.awaitContainerd("desk", "1.7")
	keeper := pod("keeper", "volumeMounts: [{name: data, mountPath: /data}]", on("desk")+"volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]")
	c.ApplyFlow(keeper, service("keeper"),
		"{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: local, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}")
	before := c.AwaitPod("keeper", nil)
	c.AwaitKubectl("", inPod("keeper", "write", "/data/note", "kept")...)

	t.Log("an agent of the first release runs the new runtime")
	rig.Check(t, os.Remove(oldRuntime))
	d.Upgrade()
	joinWithOldAgent(late, "late")
	c.awaitContainerd("late", "2.")
	c.ApplyFlow(pod("client", "", on("late")))
	c.AwaitPod("client", nil)
	c.AwaitKubectl("keeper hears", inPod("client", "get", "http://keeper/")...)

	t.Log("a new agent replaces containerd under running pods")
	restartAgent()
	c.awaitContainerd("desk", "2.")
	c.AwaitKubectl("kept", inPod("keeper", "read", "/data/note")...)
	c.AwaitKubectl("serving", "logs", "keeper")
	c.AwaitKubectl("keeper hears", inPod("client", "get", "http://keeper/")...)
	if now := c.AwaitPod("keeper", nil).Status.ContainerStatuses[0]; now.ContainerID != before.Status.ContainerStatuses[0].ContainerID {
		t.Errorf("the container was started again: %+v", now)
	}

	t.Log("a container that ends is started again in its old pod")
	desk.Output(desk.Shell(`kill $(grep -l '^program$' /proc/[0-9]*/comm | cut -d/ -f3 | while read -r pid; do grep -q serve /proc/$pid/cmdline && echo $pid; done)`))
	again := c.AwaitPod("keeper", func(pod core.Pod) bool {
		status := pod.Status.ContainerStatuses[0]
		return status.RestartCount == 1 && status.Ready
	})
	if again.Status.PodIP != before.Status.PodIP {
		t.Errorf("the pod's address was %s, and is %s", before.Status.PodIP, again.Status.PodIP)
	}
	c.AwaitKubectl("kept", inPod("keeper", "read", "/data/note")...)

	t.Log("the old pod can be replaced, and its image and its volume are still there")
	c.Kubectl("delete", "pod", "keeper")
	c.ApplyFlow(keeper)
	c.AwaitPod("keeper", nil)
	c.AwaitKubectl("kept", inPod("keeper", "read", "/data/note")...)

	t.Log("an appliance that has the old runtime again does not take the machine back to it")
	offerOldRuntime()
	restartAgent()
	c.ApplyFlow(pod("last", "", on("desk")))
	c.AwaitPod("last", nil)
	rig.Contains(t, desk.Output(desk.Shell("/run/berth-node/runtime/bin/ctr --version; cat "+desk.Dir+"/agent.log")), "containerd/v2 2.", "from an earlier release")
}

func TestEarlierKubeletRunsOnContainerd2(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	h, m := net.Connect(rig.NewHost(t)), rig.NewMachine(net.Connect(rig.NewHost(t)))
	h.Serve("{links: {addresses: [11.0.1.2]}}")
	c := cluster{h.Create("web", "--version", "1.33.4")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	c.Join(m, "desk")
	c.awaitContainerd("desk", "2.")
	c.ApplyFlow(pod("server", "", ""), service("server"))
	checkProxies(c, c.AwaitPod("server", nil))
	c.AwaitKubectl("gitVersion", inPod("server", "get", "https://kubernetes.default/version")...)
}
