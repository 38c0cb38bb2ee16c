// Package jobpods reads the pods of a Job with the ends of their logs, and keeps those in the cluster when their node goes.
package jobpods

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth/berth/appliance/internal/tenant"
)

// MaxLines is the most that can be asked for of one log.
const MaxLines = 5000

const (
	maxLog     = 64 << 10
	maxRead    = 8 << 20
	maxPods    = 64
	maxLogs    = 64
	logTimeout = 15 * time.Second
)

// Of returns a Job's newest pods, also those that are only kept, with so many lines of each log. It looks at the first 256 pods by name.
func Of(ctx context.Context, cluster corev1.CoreV1Interface, job *batch.Job, lines int64) ([]tenant.Pod, error) {
	pods := cluster.Pods(job.Namespace)
	found, err := pods.List(ctx, metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(job.Spec.Selector), Limit: 4 * maxPods})
	if err != nil {
		return nil, err
	}
	shown, err := kept(ctx, cluster, job, lines)
	if err != nil {
		return nil, err
	}
	found.Items = slices.DeleteFunc(found.Items, func(pod core.Pod) bool {
		return slices.ContainsFunc(shown, func(k tenant.Pod) bool { return k.Name == pod.Name })
	})
	var live []tenant.Pod
	for _, pod := range newest(found.Items, maxPods) {
		live = append(live, show(pod))
	}
	if lines > 0 {
		addLogs(ctx, pods, live, lines)
	}
	shown = append(shown, live...)
	return shown[max(len(shown)-maxPods, 0):], nil
}

// newest returns the last so many pods, the oldest first.
func newest(pods []core.Pod, most int) []core.Pod {
	slices.SortStableFunc(pods, func(a, b core.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return pods[max(len(pods)-most, 0):]
}

func show(pod core.Pod) tenant.Pod {
	shown := tenant.Pod{Name: pod.Name, Phase: string(pod.Status.Phase), Node: pod.Spec.NodeName}
	states := map[string]core.ContainerState{}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		states[status.Name] = status.State
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		one := tenant.Container{Name: container.Name, Image: container.Image, State: "Waiting"}
		switch state := states[container.Name]; {
		case state.Terminated != nil:
			one.State, one.Reason, one.Message, one.ExitCode = "Terminated", state.Terminated.Reason, state.Terminated.Message, &state.Terminated.ExitCode
		case state.Running != nil:
			one.State = "Running"
		case state.Waiting != nil:
			one.Reason, one.Message = state.Waiting.Reason, state.Waiting.Message
		}
		one.Message = fmt.Sprintf("%.1000s", one.Message)
		shown.Containers = append(shown.Containers, one)
	}
	return shown
}

func addLogs(ctx context.Context, from corev1.PodInterface, pods []tenant.Pod, lines int64) {
	ctx, cancel := context.WithTimeout(ctx, logTimeout)
	defer cancel()
	var reads errgroup.Group
	reads.SetLimit(4)
	left := maxLogs
	for _, pod := range slices.Backward(pods) {
		for i := range pod.Containers {
			container := &pod.Containers[i]
			if container.State == "Waiting" {
				continue
			}
			if left--; left < 0 {
				container.LogError = fmt.Sprintf("one answer has at most %d logs: read this one with kubectl", maxLogs)
				continue
			}
			reads.Go(func() error {
				if err := readLog(ctx, from, pod.Name, container, lines); err != nil {
					container.LogError = fmt.Sprintf("%.500s", err)
				}
				return nil
			})
		}
	}
	_ = reads.Wait() // each failure is in its container
}

// readLog keeps the end of a log. The apiserver's own limit would keep its beginning.
func readLog(ctx context.Context, from corev1.PodInterface, pod string, into *tenant.Container, lines int64) error {
	// One line more shows whether there were more.
	stream, err := from.GetLogs(pod, &core.PodLogOptions{Container: into.Name, TailLines: new(lines + 1), LimitBytes: new(int64(maxRead))}).Stream(ctx)
	if err != nil {
		return err
	}
	defer stream.Close()
	var end ending
	read, err := io.Copy(&end, io.LimitReader(stream, maxRead))
	into.LogCut = read > maxLog
	setLog(into, end, lines)
	return err
}

// setLog gives a container the last lines of a text.
func setLog(into *tenant.Container, text []byte, lines int64) {
	all := slices.Collect(bytes.Lines(text))
	first := max(len(all)-int(lines), 0)
	into.Log, into.LogCut = strings.ToValidUTF8(string(slices.Concat(all[first:]...)), "?"), into.LogCut || first > 0
}

// An ending keeps the last maxLog bytes that are written to it.
type ending []byte

func (e *ending) Write(p []byte) (int, error) {
	*e = append(*e, p...)
	*e = (*e)[max(len(*e)-maxLog, 0):]
	return len(p), nil
}
