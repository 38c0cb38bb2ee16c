//go:build linux

package service

import (
	"cmp"
	"context"
	"net/http"
	"slices"

	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	batchv1 "k8s.io/client-go/kubernetes/typed/batch/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/internal/jobpods"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

func checkJob(in tenant.JobInput) error {
	if in.Namespace == "" || in.Name == "" {
		return xrpc.Invalid("give the Job's namespace and name")
	}
	return checkSegments(in.Namespace, in.Name)
}

// GetJob returns a Job with its newest pods and the ends of their logs.
func (s *Service) GetJob(ctx context.Context, caller Caller, in tenant.JobInput) (tenant.Job, error) {
	tail := *cmp.Or(in.TailLines, new(int64(100)))
	if err := checkJob(in); err != nil {
		return tenant.Job{}, err
	} else if tail < 0 || tail > jobpods.MaxLines {
		return tenant.Job{}, xrpc.Invalid("tailLines is from 0 to %d", jobpods.MaxLines)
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
	pods, err := jobpods.Of(ctx, owner.CoreV1(), job, tail)
	if err != nil {
		return tenant.Job{}, relay(err)
	}
	return showJob(job, pods), nil
}

func showJob(job *batch.Job, pods []tenant.Pod) tenant.Job {
	status := job.Status
	shown := tenant.Job{
		Namespace: job.Namespace, Name: job.Name, UID: string(job.UID), Phase: "Pending", Active: status.Active, Succeeded: status.Succeeded, Failed: status.Failed,
		StartTime: stampOf(status.StartTime), CompletionTime: stampOf(status.CompletionTime), Conditions: []tenant.Condition{}, Pods: pods,
	}
	if ready := status.Ready; ready != nil && *ready > 0 || slices.ContainsFunc(pods, func(pod tenant.Pod) bool { return pod.Phase != string(core.PodPending) }) {
		shown.Phase = "Running"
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

// RunJob creates a Job that runs one container once, and is deleted a day after it ends.
func (s *Service) RunJob(ctx context.Context, caller Caller, in tenant.RunInput) (none struct{}, err error) {
	container := core.Container{Name: "job", Image: in.Image, ImagePullPolicy: core.PullIfNotPresent, Args: in.Args}
	job := &batch.Job{ObjectMeta: metav1.ObjectMeta{Name: in.Name}, Spec: batch.JobSpec{
		BackoffLimit: new(int32(0)), TTLSecondsAfterFinished: new(int32(24 * 60 * 60)),
		Template: core.PodTemplateSpec{Spec: core.PodSpec{RestartPolicy: core.RestartPolicyNever, Containers: []core.Container{container}}},
	}}
	return none, s.changeJobs(ctx, caller, in.Cluster, metav1.NamespaceDefault, func(jobs batchv1.JobInterface) error {
		_, err := jobs.Create(ctx, job, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			return refusal.Named(http.StatusConflict, "JobExists", "there is a Job %s already: choose another name, or delete that one", in.Name)
		}
		return err
	})
}

// DeleteJob ends a Job's pods, and deletes it with its logs.
func (s *Service) DeleteJob(ctx context.Context, caller Caller, in tenant.JobInput) (none struct{}, err error) {
	if err := checkJob(in); err != nil {
		return none, err
	}
	return none, s.changeJobs(ctx, caller, in.Cluster, in.Namespace, func(jobs batchv1.JobInterface) error {
		// By default a Job leaves its pods running.
		return client.IgnoreNotFound(jobs.Delete(ctx, in.Name, metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}))
	})
}

func (s *Service) changeJobs(ctx context.Context, caller Caller, cluster, namespace string, change func(batchv1.JobInterface) error) error {
	owner, err := s.asOwner(ctx, caller, cluster)
	if err != nil {
		return err
	}
	return relay(change(owner.BatchV1().Jobs(namespace)))
}
