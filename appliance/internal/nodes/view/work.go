package view

import (
	"maps"
	"slices"
	"strings"

	apps "k8s.io/api/apps/v1"
	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	resources "k8s.io/component-helpers/resource"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/components/kube"
)

// keepAnnotation is how the cluster autoscaler is told to leave a pod alone, and charts set it.
const keepAnnotation = "cluster-autoscaler.kubernetes.io/safe-to-evict"

type pod struct {
	scaling.Pod
	// claims are the names of its PersistentVolumeClaims.
	claims []string
}

// with adds what follows from the pod's volumes.
func (p pod) with(requests map[string]Request) scaling.Pod {
	for _, name := range p.claims {
		switch request, ours := requests[p.Namespace+"/"+name]; {
		case !ours:
		case request.Bound:
			p.Anchored, p.Particular = true, true
		default:
			p.DiskMiB += mebibytes(request.Size)
		}
	}
	return p.Pod
}

// Unfinished returns what scaling knows of a pod, unless that has finished.
func Unfinished(o *core.Pod) (scaling.Pod, bool) {
	p, ok := reducePod(o)
	return p.Pod, ok
}

func reducePod(o *core.Pod) (p pod, ok bool) {
	if o.Status.Phase == core.PodSucceeded || o.Status.Phase == core.PodFailed {
		return p, false
	}
	p.Pod = scaling.Pod{
		Needs: needsOf(o), Namespace: o.Namespace, Name: o.Name, UID: string(o.UID), Node: o.Spec.NodeName, Created: o.CreationTimestamp.Time, LeavesBy: ptr.Deref(o.DeletionTimestamp, metav1.Time{}).Time,
		Refused: o.Spec.NodeName == "" && slices.ContainsFunc(o.Status.Conditions, func(c core.PodCondition) bool {
			return c.Type == core.PodScheduled && c.Reason == core.PodReasonUnschedulable
		}),
	}
	_, p.Resident = o.Annotations[core.MirrorPodAnnotationKey]
	if owner := metav1.GetControllerOf(o); owner != nil {
		kind, name := owner.Kind, owner.Name
		p.Resident = p.Resident || kind == "DaemonSet"
		p.Movable = slices.Contains([]string{"ReplicaSet", "StatefulSet", "ReplicationController"}, kind) &&
			o.Annotations[keepAnnotation] != "false" && !choosy(o, p.Spread != "")
		if deployment, cut := strings.CutSuffix(name, "-"+o.Labels[apps.DefaultDeploymentUniqueLabelKey]); cut && kind == "ReplicaSet" {
			kind, name = "Deployment", deployment
		}
		p.Workload = workloadID(kind, o.Namespace, name)
	}
	for _, volume := range o.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			p.claims = append(p.claims, volume.PersistentVolumeClaim.ClaimName)
		} else if volume.Ephemeral != nil {
			p.claims = append(p.claims, o.Name+"-"+volume.Name)
		}
	}
	return p, true
}

// choosy reports whether a pod has a need that the scaler does not weigh, so that another node with room may refuse it.
func choosy(o *core.Pod, spread bool) bool {
	affinity, weighed := ptr.Deref(o.Spec.Affinity, core.Affinity{}), 0
	if spread {
		weighed = 1
	}
	return len(ptr.Deref(affinity.PodAffinity, core.PodAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution) > 0 ||
		len(ptr.Deref(affinity.PodAntiAffinity, core.PodAntiAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution) > weighed ||
		slices.ContainsFunc(o.Spec.Containers, func(c core.Container) bool {
			return slices.ContainsFunc(c.Ports, func(port core.ContainerPort) bool { return port.HostPort != 0 })
		})
}

func workloadID(kind, namespace, name string) string { return kind + "/" + namespace + "/" + name }

// bounded keeps sums of a tenant's requests from overflowing.
func bounded(q resource.Quantity, limit int64) resource.Quantity {
	if q.CmpInt64(limit) > 0 {
		return *resource.NewQuantity(limit, resource.DecimalSI)
	}
	return q
}

func mebibytes(q resource.Quantity) int64 {
	q = bounded(q, 1<<50)
	return (q.Value() + 1<<20 - 1) >> 20
}

func sizeOf(list core.ResourceList) scaling.Size {
	cpu := bounded(*list.Cpu(), 1<<20)
	return scaling.Size{MilliCPU: cpu.MilliValue(), MemoryMiB: mebibytes(*list.Memory()), DiskMiB: mebibytes(*list.StorageEphemeral())}
}

func needsOf(o *core.Pod) scaling.Needs {
	requests := resources.PodRequests(o, resources.PodResourcesOptions{})
	needs := scaling.Needs{Size: sizeOf(requests)}
	// A request cannot name an architecture or a device, so a new node is taken to be a plain x86-64 one.
	fresh := &core.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{core.LabelOSStable: "linux", core.LabelArchStable: "amd64"}}}
	fits, _ := nodeaffinity.GetRequiredNodeAffinity(o).Match(fresh) // what cannot be parsed matches nothing
	needs.Particular = !fits
	for name := range requests {
		needs.Particular = needs.Particular || strings.Contains(string(name), "/")
	}
	if o.Spec.Affinity == nil || o.Spec.Affinity.PodAntiAffinity == nil {
		return needs
	}
	for _, term := range o.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution {
		selector, err := metav1.LabelSelectorAsSelector(term.LabelSelector)
		if err == nil && term.TopologyKey == core.LabelHostname && selector.Matches(labels.Set(o.Labels)) {
			needs.Spread = o.Namespace + "/" + selector.String()
		}
	}
	return needs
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

func workloadOf(kind string, o metav1.Object, template *core.PodTemplateSpec, pods int32) (scaling.Workload, bool) {
	if pods <= 0 || o.GetDeletionTimestamp() != nil {
		return scaling.Workload{}, false
	}
	return scaling.Workload{Needs: needsOf(podOf(o.GetNamespace(), template)), ID: workloadID(kind, o.GetNamespace(), o.GetName()), Pods: int(pods)}, true
}

func reduceDeployment(o *apps.Deployment) (scaling.Workload, bool) {
	return workloadOf("Deployment", o, &o.Spec.Template, ptr.Deref(o.Spec.Replicas, 1))
}

func reduceStatefulSet(o *apps.StatefulSet) (scaling.Workload, bool) {
	return workloadOf("StatefulSet", o, &o.Spec.Template, ptr.Deref(o.Spec.Replicas, 1))
}

func reduceJob(o *batch.Job) (scaling.Workload, bool) {
	if ptr.Deref(o.Spec.Suspend, false) || kube.Finished(o) {
		return scaling.Workload{}, false
	}
	return workloadOf("Job", o, &o.Spec.Template, ptr.Deref(o.Spec.Completions, ptr.Deref(o.Spec.Parallelism, 1))-o.Status.Succeeded)
}

func reduceDaemonSet(o *apps.DaemonSet) (scaling.Size, bool) {
	needs := needsOf(podOf(o.Namespace, &o.Spec.Template))
	return needs.Size, !needs.Particular
}
