package jobpods

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
)

// A kept pod is a Secret, since a log may hold anything. Its Job owns it, so it goes when that does.
const (
	keptType = api.Group + "/job-log-v1"
	podKey   = "pod.json"
	// A Secret holds 1 MiB.
	maxKeptLogs = 12
	maxKeptPods = 32
)

// Keep stores the newest pods of Jobs that have finished on a node, with their logs. Kubernetes deletes them with the node.
func Keep(ctx context.Context, cluster corev1.CoreV1Interface, node string) error {
	found, err := cluster.Pods("").List(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String(), LabelSelector: batch.ControllerUidLabel, Limit: 16 * maxKeptPods,
	})
	if err != nil {
		return fmt.Errorf("list the Jobs' pods: %w", err)
	}
	finished := slices.DeleteFunc(found.Items, func(pod core.Pod) bool {
		return metav1.GetControllerOf(&pod) == nil || pod.Status.Phase != core.PodSucceeded && pod.Status.Phase != core.PodFailed
	})
	for _, pod := range slices.Backward(newest(finished, maxKeptPods)) {
		shown := show(pod)
		shown.Containers = shown.Containers[max(len(shown.Containers)-maxKeptLogs, 0):]
		addLogs(ctx, cluster.Pods(pod.Namespace), []tenant.Pod{shown}, MaxLines)
		if _, errKeep := cluster.Secrets(pod.Namespace).Create(ctx, secretOf(&pod, shown), metav1.CreateOptions{}); client.IgnoreAlreadyExists(errKeep) != nil {
			err = errors.Join(err, fmt.Errorf("keep the log of pod %s: %w", pod.Name, errKeep))
		}
	}
	return err
}

func secretOf(pod *core.Pod, shown tenant.Pod) *core.Secret {
	job := metav1.GetControllerOf(pod)
	secret := &core.Secret{Type: keptType, Data: map[string][]byte{}, ObjectMeta: metav1.ObjectMeta{
		Name: pod.Name + "-log", Labels: map[string]string{batch.ControllerUidLabel: string(job.UID), batch.JobNameLabel: job.Name},
		OwnerReferences: []metav1.OwnerReference{{APIVersion: job.APIVersion, Kind: job.Kind, Name: job.Name, UID: job.UID}},
	}}
	for i := range shown.Containers {
		container := &shown.Containers[i]
		secret.Data[container.Name+".log"], container.Log = []byte(container.Log), ""
	}
	secret.Data[podKey], _ = json.Marshal(shown) // nothing in it can fail
	return secret
}

// kept returns what Keep has stored of a Job, the oldest first.
func kept(ctx context.Context, cluster corev1.CoreV1Interface, job *batch.Job, lines int64) ([]tenant.Pod, error) {
	found, err := cluster.Secrets(job.Namespace).List(ctx, metav1.ListOptions{LabelSelector: batch.ControllerUidLabel + "=" + string(job.UID), Limit: maxPods})
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(found.Items, func(a, b core.Secret) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	pods := []tenant.Pod{}
	for _, secret := range found.Items {
		var pod tenant.Pod
		if secret.Type != keptType || json.Unmarshal(secret.Data[podKey], &pod) != nil {
			continue
		}
		for i := range pod.Containers {
			if lines > 0 {
				setLog(&pod.Containers[i], secret.Data[pod.Containers[i].Name+".log"], lines)
			}
		}
		pod.Kept = true
		pods = append(pods, pod)
	}
	return pods, nil
}
