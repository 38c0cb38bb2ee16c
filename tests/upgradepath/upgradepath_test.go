//go:build linux && vm

// Package upgradepath takes a cluster through each minor version of Kubernetes that Berth runs. make test-upgrade-path runs it.
package upgradepath

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const image = "berth.test/probe:1"

// shellPod returns a pod that has the machine's programs, and the claim data at /data.
func shellPod(name, script string) string {
	mounts, volumes := "{name: data, mountPath: /data}", "{name: data, persistentVolumeClaim: {claimName: data}}"
	for _, dir := range []string{"usr", "bin", "lib", "lib64"} {
		mounts += fmt.Sprintf(", {name: %s, mountPath: /%[1]s, readOnly: true}", dir)
		volumes += fmt.Sprintf(", {name: %s, hostPath: {path: /%[1]s}}", dir)
	}
	return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, labels: {app: %[1]s}}, spec: {terminationGracePeriodSeconds: 1, volumes: [%s],
		containers: [{name: shell, image: %q, command: [/bin/sh, -ec, %q], volumeMounts: [%s]}]}}`, name, volumes, image, script, mounts)
}

// counter ends at its first write that fails, which its pod's count of restarts then shows.
const counter = `n=0; while :; do n=$((n+1)); echo $n >>/data/count; sync /data/count; sleep 0.2; done`

// awaitCount waits until the pod has written more numbers than before, with none missing, and returns the last.
func awaitCount(c *rig.Cluster, before int) (count int) {
	c.T.Helper()
	c.Await(func() error {
		got := c.Run(c.KubectlCommand("exec", "counter", "--", "/bin/cat", "/data/count"))
		numbers := strings.Fields(got.Stdout)
		for i, number := range numbers {
			if number != strconv.Itoa(i+1) {
				c.T.Fatalf("line %d of the volume's file is %q", i+1, number)
			}
		}
		if count = len(numbers); count <= before {
			return fmt.Errorf("the count is %d, and was %d: %s", count, before, got.Stderr)
		}
		return nil
	})
	return count
}

// upgrade returns the patch that a minor version has stood for.
func upgrade(c *rig.Cluster, minor string) (version string) {
	c.T.Helper()
	c.Berth("cluster", "upgrade", c.Name, "--version", minor, "--pod-wait", "0s", "--wait")
	status := c.Object(c.Name).Status
	if !api.Matches(minor, status.Version) {
		c.T.Fatalf("the cluster is %+v", status)
	}
	rig.Contains(c.T, c.Kubectl("get", "--raw", "/version"), `"v`+status.Version)
	c.AwaitCondition(api.ConditionTenantBootstrapped, "Applied", "")
	c.T.Logf("%s: %s", status.Version, status.Upgrade.Message)
	return status.Version
}

func TestClusterWithANodeGoesFrom134To137(t *testing.T) {
	net := rig.NewInternet(t)
	h, m := net.Connect(rig.NewHost(t)), rig.NewMachine(net.BehindNAT())
	h.Serve("links: {addresses: [11.0.1.2]}")
	c := h.Create("web", "--version", "1.34.3")
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	agent := c.Join(m, "desk")
	c.Kubectl("create", "secret", "generic", "kept", "--from-literal=word=sealed")
	c.ApplyFlow(shellPod("counter", counter),
		"{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}")
	first := c.AwaitPod("counter", nil)
	witness, count := c.StartWitness(), awaitCount(c, 0)

	for _, minor := range []string{"1.35", "1.36", "1.37"} {
		version := upgrade(c, minor)
		count = awaitCount(c, count)

		t.Log("the node takes that version when its agent starts again, and runs a new pod on the same volume")
		agent.Signal("TERM")
		rig.Check(t, <-agent.Ended)
		agent = m.StartAgent("berth node run")
		c.AwaitKubectl("v"+version, "get", "node", "desk")
		c.AwaitNode("desk")
		name := "on-" + strings.ReplaceAll(minor, ".", "-")
		c.ApplyFlow(shellPod(name, "echo read $(head -n 1 /data/count); sleep 3600"))
		c.AwaitKubectl("read 1", "logs", name)
		c.Kubectl("delete", "pod", name)
		count = awaitCount(c, count)
	}

	slowest := witness.Finish()
	t.Logf("%d writes to the API, of which the slowest took %s, and %d to the volume", witness.Writes(), slowest, count)
	last := c.AwaitPod("counter", func(pod core.Pod) bool { return pod.Status.ContainerStatuses[0].Ready })
	if was, is := first.Status.ContainerStatuses[0], last.Status.ContainerStatuses[0]; is.ContainerID != was.ContainerID || is.RestartCount != 0 {
		t.Errorf("the pod's container was %+v, and is %+v", was, is)
	}
	rig.Contains(t, c.Kubectl("get", "secret", "kept", "-o", "jsonpath={.data.word}"), "c2VhbGVk")
	if problem := c.Object("web").Problem(); problem != "" && !strings.Contains(problem, "1.37 ended") {
		t.Errorf("the cluster has the problem %q", problem)
	}
}

// 1.33 and 1.34 store some kinds in beta versions that 1.37 does not serve, and nothing writes those objects again.
func TestObjectsOf133AreReadBy137(t *testing.T) {
	d := rig.NewHost(t).Serve("")
	c := d.Create("old", "--version", "1.33")
	c.Kubectl("create", "service", "clusterip", "kept", "--tcp=80", "--clusterip=10.43.7.7")
	witness := c.StartWitness()
	upgrade(c, "1.34")
	c.ApplyFlow("{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: kept}, driverName: example.org, parameters: {a: b}}")
	for _, minor := range []string{"1.35", "1.36", "1.37"} {
		upgrade(c, minor)
	}
	witness.Finish()
	c.Kubectl("get", "servicecidr/kubernetes", "ipaddress/10.43.7.7", "volumeattributesclass/kept")
	c.Fails(c.KubectlCommand("create", "service", "clusterip", "second", "--tcp=80", "--clusterip=10.43.7.7"), "already allocated")
	c.Kubectl("get", strings.Join(strings.Fields(c.Kubectl("api-resources", "--verbs=list", "-o", "name")), ","), "--all-namespaces", "-o", "name")

	t.Log("the hardening is still in force")
	c.Fails(c.KubectlCommand("run", "root", "-n", "users", "--image", "none", "--privileged"), "PodSecurity")
	c.Fails(c.KubectlCommand("create", "secret", "generic", "mine", "-n", "users"), "only Berth")
}
