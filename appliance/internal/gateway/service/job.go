//go:build linux

package service

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// The limits of one answer of getJob.
const (
	maxTailLines = 5000
	maxLog       = 64 << 10
	maxPods      = 64
	maxLogs      = 64
	logTimeout   = 15 * time.Second
)

// GetJob returns a Job with its newest pods and the ends of their logs. It looks at the first 256 pods by name.
func (s *Service) GetJob(ctx context.Context, caller Caller, in tenant.JobInput) (tenant.Job, error) {
	tail := *cmp.Or(in.TailLines, new(int64(100)))
	switch err := checkSegments(in.Namespace, in.Name); {
	case err != nil:
		return tenant.Job{}, err
	case in.Namespace == "" || in.Name == "":
		return tenant.Job{}, xrpc.Invalid("give the Job's namespace and name")
	case tail < 0 || tail > maxTailLines:
		return tenant.Job{}, xrpc.Invalid("tailLines is from 0 to %d", maxTailLines)
	}
	owner, err := s.asOwner(ctx, caller, in.Cluster)
	if err != nil {
		return tenant.Job{}, err
	}
	job, err := owner.BatchV1().Jobs(in.Namespace).Get(ctx, in.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return tenant.Job{}, refusal.Named(http.StatusNotFound, "ObjectNotFound", "there is no Job %.253q in the namespace %.63q", in.Name, in.Namespace)
	} else if err != nil {
		return tenant.Job{}, relay(err)
	}
	pods := owner.CoreV1().Pods(in.Namespace)
	found, err := pods.List(ctx, metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(job.Spec.Selector), Limit: 4 * maxPods})
	if err != nil {
		return tenant.Job{}, relay(err)
	}
	slices.SortStableFunc(found.Items, func(a, b core.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	shown := showJob(job, found.Items[max(len(found.Items)-maxPods, 0):])
	if tail > 0 {
		addLogs(ctx, pods, shown.Pods, tail)
	}
	return shown, nil
}

func showJob(job *batch.Job, pods []core.Pod) tenant.Job {
	status := job.Status
	shown := tenant.Job{
		Namespace: job.Namespace, Name: job.Name, UID: string(job.UID), Phase: "Pending", Active: status.Active, Succeeded: status.Succeeded, Failed: status.Failed,
		StartTime: stampOf(status.StartTime), CompletionTime: stampOf(status.CompletionTime), Conditions: []tenant.Condition{}, Pods: []tenant.Pod{},
	}
	for _, pod := range pods {
		if shown.Pods = append(shown.Pods, showPod(pod)); pod.Status.Phase != core.PodPending {
			shown.Phase = "Running"
		}
	}
	for _, c := range status.Conditions {
		shown.Conditions = append(shown.Conditions, tenant.Condition{Type: string(c.Type), Status: string(c.Status), Reason: c.Reason, Message: c.Message})
		switch {
		case c.Status != core.ConditionTrue:
		case c.Type == batch.JobComplete || c.Type == batch.JobSuccessCriteriaMet:
			shown.Phase = "Succeeded"
		case c.Type == batch.JobFailed || c.Type == batch.JobFailureTarget:
			shown.Phase = "Failed"
		}
	}
	return shown
}

func showPod(pod core.Pod) tenant.Pod {
	shown := tenant.Pod{Name: pod.Name, Phase: string(pod.Status.Phase), Node: pod.Spec.NodeName}
	states := map[string]core.ContainerState{}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		states[status.Name] = status.State
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		one := tenant.Container{Name: container.Name, State: "Waiting"}
		switch state := states[container.Name]; {
		case state.Terminated != nil:
			one.State, one.Reason, one.ExitCode = "Terminated", state.Terminated.Reason, &state.Terminated.ExitCode
		case state.Running != nil:
			one.State = "Running"
		case state.Waiting != nil:
			one.Reason = state.Waiting.Reason
		}
		shown.Containers = append(shown.Containers, one)
	}
	return shown
}

func addLogs(ctx context.Context, from corev1.PodInterface, pods []tenant.Pod, tail int64) {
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
			reads.Go(func() (err error) {
				if container.Log, err = readLog(ctx, from, pod.Name, container.Name, tail); err != nil {
					container.LogError = fmt.Sprintf("%.500s", err)
				}
				return nil
			})
		}
	}
	_ = reads.Wait() // each failure is in its container
}

// readLog keeps the end of a log. The apiserver's own limit would keep its beginning.
func readLog(ctx context.Context, from corev1.PodInterface, pod, container string, tail int64) (string, error) {
	stream, err := from.GetLogs(pod, &core.PodLogOptions{Container: container, TailLines: &tail, LimitBytes: new(int64(maxAnswer))}).Stream(ctx)
	if err != nil {
		return "", err
	}
	defer stream.Close()
	var end ending
	_, err = io.Copy(&end, stream)
	return strings.ToValidUTF8(string(end), "?"), err
}

// An ending keeps the last maxLog bytes that are written to it.
type ending []byte

func (e *ending) Write(p []byte) (int, error) {
	*e = append(*e, p...)
	*e = (*e)[max(len(*e)-maxLog, 0):]
	return len(p), nil
}
