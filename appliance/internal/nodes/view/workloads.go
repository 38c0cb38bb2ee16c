package view

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	apps "k8s.io/api/apps/v1"
	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/components/kube"
)

type workload struct {
	scaling.Workload
	namespace string
	// claims are the names of the PersistentVolumeClaims that all its pods use.
	claims []string
	// A StatefulSet's pod also has a claim for each of prefixes, with its ordinal appended. The ordinals begin at first.
	prefixes []string
	first    int
}

// with adds what follows from the workload's volumes, also for pods that do not exist yet.
func (w workload) with(requests map[string]Request) scaling.Workload {
	if slices.ContainsFunc(w.claims, func(name string) bool { return requests[w.namespace+"/"+name].Bound }) {
		w.Anchored = w.Pods
		return w.Workload
	}
	anchored := map[int]bool{}
	for _, prefix := range w.prefixes {
		for _, request := range requests {
			suffix, matches := strings.CutPrefix(request.Name, prefix)
			if !matches || !request.Bound || request.Namespace != w.namespace {
				continue
			}
			if ordinal, err := strconv.Atoi(suffix); err == nil && ordinal >= w.first && ordinal-w.first < w.Pods {
				anchored[ordinal] = true
			}
		}
	}
	w.Anchored = len(anchored)
	return w.Workload
}

// podOf returns the pod that a template gives. The apiserver takes a pod's missing requests from its limits, and not a template's.
func podOf(namespace string, template *core.PodTemplateSpec) *core.Pod {
	o := &core.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Labels: template.Labels}, Spec: *template.Spec.DeepCopy()}
	for _, containers := range [][]core.Container{o.Spec.InitContainers, o.Spec.Containers} {
		for i := range containers {
			if wanted := &containers[i].Resources; wanted.Limits != nil {
				maps.Copy(wanted.Limits, wanted.Requests)
				wanted.Requests = wanted.Limits
			}
		}
	}
	return o
}

func workloadOf(kind string, o metav1.Object, template *core.PodTemplateSpec, pods int32) (workload, bool) {
	if pods <= 0 || o.GetDeletionTimestamp() != nil {
		return workload{}, false
	}
	each := podOf(o.GetNamespace(), template)
	w := workload{namespace: o.GetNamespace(), claims: claimsOf(each)}
	w.Needs, w.ID, w.Pods = needsOf(each), workloadID(kind, o.GetNamespace(), o.GetName()), int(pods)
	w.Particular = w.Particular || each.Spec.NodeName != ""
	return w, true
}

func reduceDeployment(o *apps.Deployment) (workload, bool) {
	return workloadOf("Deployment", o, &o.Spec.Template, ptr.Deref(o.Spec.Replicas, 1))
}

func reduceStatefulSet(o *apps.StatefulSet) (workload, bool) {
	w, ok := workloadOf("StatefulSet", o, &o.Spec.Template, ptr.Deref(o.Spec.Replicas, 1))
	w.first = int(ptr.Deref(o.Spec.Ordinals, apps.StatefulSetOrdinals{}).Start)
	for _, template := range o.Spec.VolumeClaimTemplates {
		w.prefixes = append(w.prefixes, template.Name+"-"+o.Name+"-")
	}
	return w, ok
}

func reduceJob(o *batch.Job) (workload, bool) {
	if ptr.Deref(o.Spec.Suspend, false) || kube.Finished(o) {
		return workload{}, false
	}
	parallelism := ptr.Deref(o.Spec.Parallelism, 1)
	return workloadOf("Job", o, &o.Spec.Template, min(parallelism, ptr.Deref(o.Spec.Completions, parallelism)-o.Status.Succeeded))
}

func reduceDaemonSet(o *apps.DaemonSet) (scaling.Size, bool) {
	needs := needsOf(podOf(o.Namespace, &o.Spec.Template))
	return needs.Size, !needs.Particular
}
