package view

import (
	"runtime"
	"slices"
	"strings"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	resources "k8s.io/component-helpers/resource"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/internal/nodes/scaling"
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
