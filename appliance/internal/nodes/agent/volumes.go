//go:build linux

package agent

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	events "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/volume/csi"
	"github.com/berth/berth/components/volume/device"
	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"
	"github.com/berth/berth/internal/sleep"
)

const (
	kubeletPluginsDir   = "/var/lib/kubelet/plugins_registry"
	volumeCheckInterval = 3 * time.Second
)

func volumeMounts() csi.Mounts {
	return csi.Mounts{Devices: device.Manager{Dir: runDir + "/volumes", Log: logDir + "/volumes.log"}}
}

// serveVolumes lets the kubelet mount volumes, and carries their I/O to the appliance. It says in the report whether it can.
func (a *agent) serveVolumes(ctx context.Context) {
	said := wire.VolumesReady
	if err := a.openVolumeSockets(ctx); err != nil {
		a.log.Warn("this node cannot mount volumes", "err", err)
		said = err.Error()
	}
	a.report.edit(func(r *wire.Report) { r.Mounter = said })
}

func (a *agent) openVolumeSockets(ctx context.Context) error {
	mounts := volumeMounts()
	if err := device.Check(); err != nil {
		return err
	}
	if err := os.MkdirAll(mounts.Devices.Dir, 0o700); err != nil {
		return err
	}
	helpers, err := accept.ListenUnix(filepath.Join(mounts.Devices.Dir, device.LinkSocket), 0)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = helpers.Close() })
	go each(helpers, func(near net.Conn) {
		defer near.Close()
		if far, err := a.dial(ctx, wire.VolumeService); err == nil {
			defer far.Close()
			// A volume's connection has no use for one direction without the other.
			duplex.Join(struct{ net.Conn }{near}, far)
		}
	})
	syncs, err := a.link.Listen(wire.VolumeSyncService)
	if err != nil {
		return err
	}
	go each(syncs, a.fromDaemon(func(conn *link.Conn) {
		defer conn.Close()
		syncVolumes(ctx)
	}))
	return (&csi.Plugin{Driver: kube.VolumeDriver, Node: a.worker.Name, Mounts: mounts}).Serve(ctx, kubeletPluginsDir)
}

func syncVolumes(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, wire.VolumeSyncTimeout)
	defer cancel()
	volumeMounts().Sync(ctx)
}

// leaveVolumes is for an agent that was told to stop, and still has its link. If the machine is shutting down no agent
// follows, and unmounting the volumes would wait for one.
func leaveVolumes(ctx context.Context) {
	syncVolumes(ctx)
	// Without systemd this fails, and prints nothing.
	if state, _ := exec.CommandContext(ctx, "systemctl", "is-system-running").Output(); strings.TrimSpace(string(state)) == "stopping" {
		StopVolumes(ctx)
	}
}

// restartFailedPods deletes each pod whose volume gives only errors, as after a restore or a partition, until ctx ends.
// A container keeps the mount that it started with, so only a new pod can have a new device.
func (a *agent) restartFailedPods(ctx context.Context, client kubernetes.Interface) {
	deleted := map[csi.Pod]bool{}
	for range sleep.Ticks(ctx, volumeCheckInterval) {
		failed := map[csi.Pod]bool{}
		for _, failure := range volumeMounts().Failed(ctx) {
			failed[failure.Pod] = deleted[failure.Pod] || failed[failure.Pod] || a.deletePod(ctx, client, failure)
		}
		deleted = failed
	}
}

// deletePod reports whether it has. A pod that is gone already is tried again, until the kubelet has unmounted its volume.
func (a *agent) deletePod(ctx context.Context, client kubernetes.Interface, failure csi.Failure) bool {
	ctx, cancel := context.WithTimeout(ctx, wire.LinkTimeout)
	defer cancel()
	pod := failure.Pod
	if client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewPreconditionDeleteOptions(pod.UID)) != nil {
		return false
	}
	a.log.Warn("deleted a pod whose volume has failed", "pod", pod.Namespace+"/"+pod.Name, "volume", failure.Volume, "cause", failure.Cause)
	_, _ = client.EventsV1().Events(pod.Namespace).Create(ctx, &events.Event{ // the log has it too
		ObjectMeta: metav1.ObjectMeta{GenerateName: "berth-volume-"}, EventTime: metav1.NowMicro(),
		Regarding: core.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: types.UID(pod.UID)},
		Type:      core.EventTypeWarning, Reason: "VolumeFailed", Action: "Delete", ReportingController: kube.VolumeDriver, ReportingInstance: a.worker.Name,
		Note: fmt.Sprintf("volume %s gives only errors, so the pod is deleted: %s", failure.Volume, failure.Cause),
	}, metav1.CreateOptions{})
	return true
}
