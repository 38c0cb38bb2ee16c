package view

import (
	"fmt"
	"slices"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/components/kube"
)

// What Berth writes on a cluster's objects.
const (
	ClusterLabel = "node.socialweb.computer/cluster"
	// CordonAnnotation marks a cordon as Berth's, so that it never lifts the tenant's.
	CordonAnnotation = "node.socialweb.computer/cordoned"
)

// Node is what matters of a Node.
type Node struct {
	Name string
	UID  types.UID
	// Cluster is its ClusterLabel.
	Cluster  string
	PodRange string
	// Reported is true once its kubelet has written to it.
	Reported, Ready bool
	// Version and Architecture are its kubelet's.
	Version, Architecture string
	// Complaint is why it is not ready.
	Complaint                    string
	Cordoned, OurCordon, Tainted bool
	// MountsVolumes is true if it has kube.VolumesLabel.
	MountsVolumes bool
	Capacity      scaling.Size
}

func reduceNode(o *core.Node) (Node, bool) {
	node := Node{
		Name: o.Name, UID: o.UID, Cluster: o.Labels[ClusterLabel], PodRange: o.Spec.PodCIDR, Reported: o.Status.NodeInfo.KubeletVersion != "", Capacity: sizeOf(o.Status.Allocatable),
		Version: kube.PlainVersion(fmt.Sprintf("%.32s", o.Status.NodeInfo.KubeletVersion)), Cordoned: o.Spec.Unschedulable, OurCordon: o.Annotations[CordonAnnotation] != "",
		Tainted: slices.ContainsFunc(o.Spec.Taints, func(taint core.Taint) bool { return taint.Effect != core.TaintEffectPreferNoSchedule }),
	}
	node.Architecture = fmt.Sprintf("%.32s", o.Status.NodeInfo.Architecture)
	_, node.MountsVolumes = o.Labels[kube.VolumesLabel]
	for _, condition := range o.Status.Conditions {
		if condition.Type == core.NodeReady {
			node.Ready, node.Complaint = condition.Status == core.ConditionTrue, condition.Message[:min(len(condition.Message), 300)]
		}
	}
	return node, true
}
