package view

import (
	"maps"
	"runtime"
	"slices"
	"strconv"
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
		case request.Bound():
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
	p.claims = claimsOf(o)
	return p, true
}

func claimsOf(o *core.Pod) (names []string) {
	for _, volume := range o.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			names = append(names, volume.PersistentVolumeClaim.ClaimName)
		} else if volume.Ephemeral != nil {
			names = append(names, o.Name+"-"+volume.Name)
		}
	}
	return names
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

func fitsNewNode(o *core.Pod, arch string) bool {
	// No node can have this name. Without one, a selector on metadata.name would match.
	const name = "New"
	fresh := &core.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{
		core.LabelHostname: name, core.LabelOSStable: "linux", core.LabelArchStable: arch, "beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": arch,
	}}}
	fits, _ := nodeaffinity.GetRequiredNodeAffinity(o).Match(fresh) // what cannot be parsed matches nothing
	return fits
}

func needsOf(o *core.Pod) scaling.Needs {
	requests := resources.PodRequests(o, resources.PodResourcesOptions{})
	// A request cannot name an architecture or a device, so a new node is taken to be a plain one: x86-64, or like this machine.
	needs := scaling.Needs{Size: sizeOf(requests), Particular: !fitsNewNode(o, "amd64") && !fitsNewNode(o, runtime.GOARCH)}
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
	if slices.ContainsFunc(w.claims, func(name string) bool { return requests[w.namespace+"/"+name].Bound() }) {
		w.Anchored = w.Pods
		return w.Workload
	}
	anchored := map[int]bool{}
	for _, prefix := range w.prefixes {
		for _, request := range requests {
			suffix, matches := strings.CutPrefix(request.Name, prefix)
			if !matches || !request.Bound() || request.Namespace != w.namespace {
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
