//go:build linux

package nodes

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	core "k8s.io/api/core/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func volumeClaim(name, size, spec string) string {
	if !strings.Contains(spec, "accessModes") {
		spec += "accessModes: [ReadWriteOnce],"
	}
	return fmt.Sprintf("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s}, spec: {%s resources: {requests: {storage: %s}}}}", name, spec, size)
}

// shellPod returns a pod that has the machine's programs, and each claim as a volume of the same name.
func shellPod(name, mounts, inContainer, inPod string, claims ...string) string {
	var volumes string
	for _, dir := range []string{"usr", "bin", "lib", "lib64"} {
		mounts += fmt.Sprintf("{name: %s, mountPath: /%[1]s, readOnly: true},", dir)
		volumes += fmt.Sprintf("{name: %s, hostPath: {path: /%[1]s}},", dir)
	}
	for _, claim := range claims {
		volumes += fmt.Sprintf("{name: %s, persistentVolumeClaim: {claimName: %[1]s}},", claim)
	}
	return pod(name, fmt.Sprintf("volumeMounts: [%s], %s", mounts, inContainer), fmt.Sprintf("volumes: [%s], %s", volumes, inPod))
}

func inShell(pod, script string) []string {
	return []string{"exec", pod, "--", "/bin/sh", "-ec", script}
}

func (c cluster) awaitVolume(claim, what string, look func(api.ClusterVolume) bool) (found api.ClusterVolume) {
	c.T.Helper()
	c.Await(func() error {
		all := c.Object(c.Name).Status.Volumes
		at := slices.IndexFunc(all, func(v api.ClusterVolume) bool { return v.Claim == "default/"+claim && look(v) })
		if at < 0 {
			return fmt.Errorf("the volume of %s is not %s: %+v", claim, what, all)
		}
		found = all[at]
		return nil
	})
	return found
}

// awaitKubeletMetric scrapes the kubelet of a cluster's only node as Prometheus does.
func awaitKubeletMetric(c cluster, m *rig.Machine, metric string) {
	c.Kubectl("create", "clusterrolebinding", "scraper", "--clusterrole=system:kubelet-api-admin", "--serviceaccount=default:default")
	token, address := c.Kubectl("create", "token", "default"), c.Kubectl("get", "nodes", "-o", `jsonpath={..addresses[?(@.type=="InternalIP")].address}`)
	c.Await(func() error {
		got := m.Run(m.Command(rig.Program("kubectl"), "--server=https://"+address+":10250", "--insecure-skip-tls-verify", "--token="+strings.TrimSpace(token), "get", "--raw", "/metrics"))
		if !strings.Contains(got.Stdout, metric) {
			return fmt.Errorf("the kubelet's metrics lack %s: %s", metric, got.Stderr)
		}
		return nil
	})
}

// One machine behind NAT uses volumes as charts do. Their directory is a small disk of its own.
func TestVolumeFeatures(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	h, dir := net.Connect(rig.NewHost(t)), t.TempDir()
	rig.Check(t, unix.Mount("volumes", dir, "tmpfs", 0, "size=900m"))
	t.Cleanup(func() { rig.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	m := rig.NewMachine(net.BehindNAT())
	h.Serve(fmt.Sprintf(`{links: {addresses: [11.0.1.2]}, volumes: {dir: %q, limit: 1Gi}}`, dir))
	c := cluster{h.Create("web")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	c.Join(m, "desk")
	writer := shellPod("writer", "{name: data, mountPath: /data}, {name: data, mountPath: /part, subPath: part},", "", "securityContext: {runAsUser: 1000, fsGroup: 2000}", "data")
	c.ApplyFlow(
		"{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: kept}, provisioner: volumes.socialweb.computer, reclaimPolicy: Retain}",
		volumeClaim("data", "100Mi", ""), volumeClaim("raw", "32Mi", "volumeMode: Block, storageClassName: kept, accessModes: [ReadWriteOncePod],"),
		volumeClaim("many", "1Mi", "accessModes: [ReadWriteMany],"), volumeClaim("huge", "2Gi", ""), writer,
		shellPod("reader", "{name: data, mountPath: /data, readOnly: true},", "", "", "data"),
		shellPod("block", "", "volumeDevices: [{name: raw, devicePath: /dev/raw}]", "", "raw"))

	t.Log("a claim that cannot be served says why")
	c.AwaitKubectl("ReadWriteMany is not supported", "describe", "pvc", "many")
	c.AwaitKubectl("volumes.limit allows a cluster 1.0 GiB", "describe", "pvc", "huge")

	t.Log("fsGroup, subPath, two pods on one node, and block mode")
	for _, name := range []string{"writer", "reader", "block"} {
		c.AwaitPod(name, nil)
	}
	rig.Contains(t, c.Kubectl(inShell("writer", "echo kept >/part/note; echo $(ls -A /data) $(stat -c %g /part/note)")...), "part 2000")
	c.AwaitKubectl("!Read-only", inShell("reader", "grep -q kept /data/part/note; touch /data/no")...)
	c.Kubectl(inShell("block", "echo on the block device | dd of=/dev/raw conv=fsync")...)
	c.ApplyFlow(shellPod("second", "", "volumeDevices: [{name: raw, devicePath: /dev/raw}]", "", "raw"))
	c.AwaitKubectl("ReadWriteOncePod", "describe", "pod", "second")
	c.Kubectl("delete", "pod", "second", "reader", "--wait=false")

	t.Log("the size is enforced, its use is shown, and a discard gives room back")
	c.AwaitKubectl("!No space left", inShell("writer", "dd if=/dev/zero of=/data/big bs=1M count=100 conv=fsync || { sync; exit 1; }")...)
	c.awaitVolume("data", "full", func(v api.ClusterVolume) bool {
		return v.UsedBytes > 80<<20 && v.Node == "desk" && v.SizeBytes == 100<<20
	})
	c.Kubectl(inShell("writer", "rm /data/big; sync")...)
	c.awaitVolume("data", "nearly empty", func(v api.ClusterVolume) bool { return v.UsedBytes < 20<<20 })
	awaitKubeletMetric(c, m, `kubelet_volume_stats_used_bytes{namespace="default",persistentvolumeclaim="data"}`)

	t.Log("a full disk pauses the writer, and alerts")
	ballast := filepath.Join(dir, "ballast")
	h.Output(h.Command("fallocate", "--length", "500M", ballast))
	c.Kubectl(inShell("writer", "(dd if=/dev/urandom of=/data/late bs=1M count=4 conv=fsync && touch /data/done) >/dev/null 2>&1 &")...)
	c.awaitVolume("data", "paused", func(v api.ClusterVolume) bool { return strings.Contains(v.Problem, "disk for volumes is full") })
	rig.Contains(t, h.Run(h.Command(rig.Binary(), "status")).Stdout, "its writes wait")
	c.AwaitKubectl("!No such file", inShell("writer", "ls /data/done")...)
	rig.Check(t, os.Remove(ballast))
	c.AwaitKubectl("done", inShell("writer", "ls /data/done")...)

	t.Log("a volume grows, at the latest when its pod starts again")
	c.Kubectl("patch", "pvc", "data", "-p", `{"spec": {"resources": {"requests": {"storage": "300Mi"}}}}`)
	c.AwaitKubectl("NodeResize", "get", "pvc", "data", "-o", "jsonpath={.status.allocatedResourceStatuses}")
	c.Kubectl("delete", "pod", "writer")
	c.ApplyFlow(writer)
	c.AwaitKubectl("kept", inShell("writer", "fallocate -l 200M /data/big; rm /data/big; cat /part/note")...)
	c.AwaitKubectl("300Mi", "get", "pvc", "data", "-o", "jsonpath={.status.capacity.storage}")

	t.Log("a pod whose volume was replaced by a restore is deleted, and its successor has the backup's data")
	backup := filepath.Join(t.TempDir(), "backup")
	h.Berth("cluster", "backup", "web", "--to", backup)
	c.Kubectl(inShell("writer", "echo later >/part/note")...)
	h.Berth("cluster", "restore", "web", "--from", backup, "--wait", "--yes")
	c.AwaitKubectl("gives only errors", "get", "events")
	c.AwaitKubectl("!NotFound", "get", "pod", "writer")
	c.AwaitKubectl("!NotFound", "get", "pod", "block")
	c.ApplyFlow(writer)
	c.AwaitKubectl("kept", inShell("writer", "cat /part/note")...)

	t.Log("a stop keeps what was not synced, and the pod goes on afterwards")
	before := c.AwaitPod("writer", nil)
	c.Kubectl(inShell("writer", "echo not synced before the stop >/part/note")...)
	h.Berth("cluster", "stop", "web", "--wait")
	disk := func(v api.ClusterVolume) string {
		return filepath.Join(dir, c.Object(c.Name).Status.Instance, v.Name, "disk.img")
	}
	data := c.awaitVolume("data", "listed", func(api.ClusterVolume) bool { return true })
	h.Output(h.Command("grep", "--quiet", "not synced before the stop", disk(data)))
	h.Berth("cluster", "start", "web", "--wait")
	c.AwaitKubectl("on", inShell("writer", "echo on | dd of=/data/after conv=fsync; cat /data/after")...)
	c.AwaitPod("writer", func(now core.Pod) bool {
		return now.UID == before.UID && now.Status.ContainerStatuses[0].RestartCount == 0
	})

	t.Log("a damaged volume is reported, and not formatted")
	c.Kubectl("delete", "pod", "writer")
	c.awaitVolume("data", "detached", func(v api.ClusterVolume) bool { return v.Node == "" })
	h.Output(h.Command("e2fsck", "-f", "-n", disk(data)))
	h.Output(h.Command("fallocate", "--punch-hole", "--length", "4096", disk(data)))
	c.ApplyFlow(writer)
	c.AwaitKubectl("it was left as it is", "describe", "pod", "writer")
	c.awaitVolume("data", "damaged", func(v api.ClusterVolume) bool { return strings.Contains(v.Problem, "no superblock") })
	h.Output(h.Command("grep", "--quiet", "not synced before the stop", disk(data)))

	t.Log("Delete erases the data, Retain keeps it, and a deleted cluster takes all with it")
	raw := c.awaitVolume("raw", "listed", func(api.ClusterVolume) bool { return true })
	c.Kubectl("delete", "pod/writer", "pvc/data", "pvc/raw", "pv/"+raw.Name)
	c.AwaitKubectl("No resources", "get", "pv")
	c.awaitVolume("raw", "kept", func(v api.ClusterVolume) bool { return v.Kept })
	h.Output(h.Command("grep", "--quiet", "on the block device", disk(raw)))
	if _, err := os.Stat(disk(data)); err == nil {
		t.Error("the deleted volume's disk is still there")
	}
	c.Await(func() error {
		if left := m.Output(m.Shell("ls /run/berth-node/volumes")); strings.Contains(left, ".") {
			return fmt.Errorf("the node still has:\n%s", left)
		}
		return nil
	})
	h.Berth("cluster", "delete", "web", "--wait", "--yes")
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("the deleted cluster has left %v (%v)", left, err)
	}
}
