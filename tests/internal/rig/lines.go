//go:build linux

package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	core "k8s.io/api/core/v1"
)

// StatefulImage is the name that a StatefulSet needs the ProbeImage to be loaded by.
const StatefulImage = "berth.test/probe:1"

// A StatefulSet has one pod, with a volume of 2 GiB at /data. Its fields are in YAML's flow style.
type StatefulSet struct {
	Name string
	// Class is empty for the default.
	Class string
	// InContainer and InPod are more fields.
	InContainer, InPod string
	// HostPaths maps paths in the container to those on the node.
	HostPaths map[string]string
}

// Manifest is for ApplyFlow.
func (s StatefulSet) Manifest() string {
	var mounts, volumes, class string
	for inside, outside := range s.HostPaths {
		name := "host" + strings.ReplaceAll(inside, "/", "-")
		mounts += fmt.Sprintf("{name: %s, mountPath: %s}, ", name, inside)
		volumes += fmt.Sprintf("{name: %s, hostPath: {path: %s}}, ", name, outside)
	}
	if s.Class != "" {
		class = "storageClassName: " + s.Class
	}
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: %s}, spec: {selector: {matchLabels: {app: %[1]s}},
		volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}, %s}}],
		template: {metadata: {labels: {app: %[1]s}}, spec: {containers: [{name: main, image: %[3]q,
			volumeMounts: [%s{name: data, mountPath: /data}], %s}], volumes: [%s], %s}}}}`,
		s.Name, class, StatefulImage, mounts, s.InContainer, volumes, s.InPod)
}

// Lines is a StatefulSet whose pod appends lines to its volume, and syncs each. It notes their number on its node's own disk,
// where a test finds it also while the node is cut off.
type Lines struct {
	*Cluster
	// Pod is the one that writes.
	Pod core.Pod
	// Synced is the highest number of lines that a pod was seen to have synced.
	Synced int
}

// StartLines does not wait for the pod.
func (c *Cluster) StartLines() *Lines {
	c.T.Helper()
	c.ApplyFlow(StatefulSet{
		Name: "lines", InContainer: "args: [lines, /data/lines, /node/synced]", InPod: "terminationGracePeriodSeconds: 1",
		HostPaths: map[string]string{"/node": "/var/log"},
	}.Manifest())
	return &Lines{Cluster: c}
}

// Note takes the number from the text of a node's note.
func (l *Lines) Note(text string) int {
	number, _ := strconv.Atoi(strings.TrimSpace(text)) // there is none before the first sync
	l.Synced = max(l.Synced, number)
	return number
}

// SyncedOn returns how many lines there were at a machine's last sync.
func (l *Lines) SyncedOn(m *Machine) int {
	text, _ := os.ReadFile(filepath.Join(m.Dir, "var/log/synced")) // there is none before the first pod
	return l.Note(string(text))
}

// AwaitMore returns when a machine has synced lines that it had not begun before.
func (l *Lines) AwaitMore(m *Machine) {
	l.T.Helper()
	want := l.SyncedOn(m) + 5
	Eventually(l.T, func() error {
		if got := l.SyncedOn(m); got < want {
			return fmt.Errorf("%d lines are synced, want %d", got, want)
		}
		return nil
	})
}

// AwaitNext waits for a new pod, which must find each line that was synced. It returns how many that has found.
func (l *Lines) AwaitNext() (found int) {
	l.T.Helper()
	l.Pod = l.AwaitPod("lines", func(pod core.Pod) bool { return pod.UID != l.Pod.UID })
	l.Await(func() error {
		log := l.Run(l.KubectlCommand("logs", l.Pod.Name))
		if _, err := fmt.Sscanf(log.Stdout, "found %d\n", &found); err != nil {
			return fmt.Errorf("the writer's log is %+v: %w", log, err)
		}
		return nil
	})
	if l.T.Logf("%d lines were synced, and node %s finds %d", l.Synced, l.Pod.Spec.NodeName, found); found < l.Synced {
		l.T.Fatal("lines are lost")
	}
	return found
}

// CheckUndisturbed fails the test if the writer has met an error, or was started again for another cause.
func (l *Lines) CheckUndisturbed() {
	l.T.Helper()
	// Unlike the pod's status, its log cannot be out of date.
	l.AwaitKubectl("found", "logs", l.Pod.Name)
	now, log := l.AwaitPod("lines", nil), l.Kubectl("logs", l.Pod.Name)
	if now.UID != l.Pod.UID || now.Status.ContainerStatuses[0].RestartCount != 0 || strings.Count(log, "\n") != 1 {
		l.T.Fatalf("the writer was disturbed: %s%+v\n%s", log, now.Status, l.Kubectl("get", "events"))
	}
}

// Unmounted calls look while the cluster's one volume is on no node. The next pod then reads nothing from a cache.
func (c *Cluster) Unmounted(statefulSet string, look func()) {
	c.T.Helper()
	c.Kubectl("scale", "statefulset", statefulSet, "--replicas=0")
	c.AwaitKubectl("!NotFound", "get", "pod", statefulSet+"-0")
	c.Await(func() error {
		if volumes := c.Object(c.Name).Status.Volumes; len(volumes) != 1 || volumes[0].Node != "" {
			return fmt.Errorf("the volumes are %+v, want one that is on no node", volumes)
		}
		return nil
	})
	look()
	c.Kubectl("scale", "statefulset", statefulSet, "--replicas=1")
}

// CheckFileSystem fails the test unless a disk was unmounted cleanly, and e2fsck finds nothing on it.
func (h *Host) CheckFileSystem(disk string) {
	h.T.Helper()
	// It prints a question for each fault, also for those that it does not fail on.
	if report := h.Output(h.Command("e2fsck", "-fn", disk)); strings.Contains(report, "? no") || strings.Contains(report, "journal") {
		h.T.Errorf("e2fsck finds this:\n%s", report)
	}
}
