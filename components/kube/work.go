//go:build linux

package kube

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"
	_ "time/tzdata" // CronJobs name time zones, and the host may have none

	"github.com/robfig/cron/v3"
	apps "k8s.io/api/apps/v1"
	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"
	"k8s.io/utils/ptr"
)

const (
	// cronGrace is how long the controller-manager gets to start a CronJob that has come due.
	cronGrace = 2 * time.Minute
	// deletionGrace is how long it gets to empty a namespace. One that takes longer is stuck.
	deletionGrace = 5 * time.Minute
)

// Work is what a cluster's members still have to do.
type Work struct {
	// Pending names one thing that needs the members now, or is empty.
	Pending string
	// Next is when a CronJob will need them, or zero.
	Next time.Time
	// Nodes counts those that a cluster which sleeps with its workloads has yet to give up.
	Nodes int
}

// Work looks for a reason to stay awake. A list that cannot be read is an error, never the absence of work.
// With workloads, what controllers can bring back on new nodes is no reason.
func (a *Access) Work(ctx context.Context, now time.Time, workloads bool) (Work, error) {
	var work Work
	enough := errors.New("found work")
	for _, list := range []pager.ListPageFunc{
		pages(a.client.CoreV1().Nodes().List), pages(a.client.AppsV1().Deployments("").List),
		pages(a.client.AppsV1().StatefulSets("").List), pages(a.client.BatchV1().Jobs("").List),
		pages(a.client.CoreV1().Pods("").List), pages(a.client.CoreV1().Namespaces().List),
		pages(a.client.BatchV1().CronJobs("").List),
	} {
		// Small pages bound what a tenant's objects can cost the daemon.
		lister := pager.ListPager{PageSize: 50, PageFn: list}
		err := lister.EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
			if workloads && work.spare(object) {
				return nil
			}
			if work.add(object, now); work.Pending != "" {
				return enough
			}
			return nil
		})
		if errors.Is(err, enough) {
			break
		} else if err != nil {
			return Work{}, fmt.Errorf("look for pending work: %w", err)
		}
	}
	return work, nil
}

func pages[L runtime.Object](list func(context.Context, metav1.ListOptions) (L, error)) pager.ListPageFunc {
	return func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return list(ctx, options)
	}
}

// spare reports whether an object can wait while its cluster sleeps.
func (w *Work) spare(object runtime.Object) bool {
	switch o := object.(type) {
	case *core.Node:
		w.Nodes++
		return true
	case *apps.Deployment, *apps.StatefulSet:
		return true
	case *core.Pod:
		owner := metav1.GetControllerOf(o)
		return owner != nil && owner.Kind != "Job"
	}
	return false
}

func (w *Work) add(object runtime.Object, now time.Time) {
	pendingIf := func(pending bool, format string, o metav1.Object) {
		if pending {
			w.Pending = fmt.Sprintf(format, path.Join(o.GetNamespace(), o.GetName()))
		}
	}
	switch o := object.(type) {
	case *core.Node:
		pendingIf(true, "it has the node %s", o)
	case *apps.Deployment:
		pendingIf(ptr.Deref(o.Spec.Replicas, 1) > 0, "Deployment %s wants pods", o)
	case *apps.StatefulSet:
		pendingIf(ptr.Deref(o.Spec.Replicas, 1) > 0, "StatefulSet %s wants pods", o)
	case *batch.Job:
		pendingIf(!ptr.Deref(o.Spec.Suspend, false) && !Finished(o), "Job %s has not finished", o)
	case *core.Pod:
		pendingIf(o.Status.Phase != core.PodSucceeded && o.Status.Phase != core.PodFailed, "pod %s has not finished", o)
	case *core.Namespace:
		pendingIf(o.DeletionTimestamp != nil && now.Sub(o.DeletionTimestamp.Time) < deletionGrace, "namespace %s is being deleted", o)
	case *batch.CronJob:
		next := nextRun(o, now)
		pendingIf(!next.IsZero() && !next.After(now), "CronJob %s is due", o)
		if !next.IsZero() && (w.Next.IsZero() || next.Before(w.Next)) {
			w.Next = next
		}
	}
}

// Finished reports whether a Job has completed or failed.
func Finished(job *batch.Job) bool {
	return slices.ContainsFunc(job.Status.Conditions, func(c batch.JobCondition) bool {
		return (c.Type == batch.JobComplete || c.Type == batch.JobFailed) && c.Status == core.ConditionTrue
	})
}

// nextRun returns a CronJob's first run that has not been started, which may just have passed, or zero if there is none.
func nextRun(job *batch.CronJob, now time.Time) time.Time {
	if ptr.Deref(job.Spec.Suspend, false) {
		return time.Time{}
	}
	spec := job.Spec.Schedule
	if job.Spec.TimeZone != nil {
		spec = "TZ=" + *job.Spec.TimeZone + " " + spec
	}
	schedule, err := cron.ParseStandard(spec)
	if err != nil {
		return time.Time{} // the controller-manager cannot run it either
	}
	// Members have no time zone of their own.
	next := schedule.Next(ptr.Deref(job.Status.LastScheduleTime, job.CreationTimestamp).UTC())
	if !next.IsZero() && now.Sub(next) > cronGrace {
		return schedule.Next(now.Add(-cronGrace).UTC())
	}
	return next
}
