package view

import (
	"fmt"
	"slices"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	volumes "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/components/kube"
)

// What Berth writes on a cluster's objects.
const (
	ClusterLabel = "node.socialweb.computer/cluster"
	// CordonAnnotation marks a cordon as Berth's, so that it never lifts the tenant's.
	CordonAnnotation = "node.socialweb.computer/cordoned"
	// VolumeAnnotation names the node that a volume is on.
	VolumeAnnotation = "node.socialweb.computer/node"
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
	// Version is its kubelet's.
	Version string
	// Complaint is why it is not ready.
	Complaint                    string
	Cordoned, OurCordon, Tainted bool
	Capacity                     scaling.Size
}

func reduceNode(o *core.Node) (Node, bool) {
	node := Node{
		Name: o.Name, UID: o.UID, Cluster: o.Labels[ClusterLabel], PodRange: o.Spec.PodCIDR, Reported: o.Status.NodeInfo.KubeletVersion != "", Capacity: sizeOf(o.Status.Allocatable),
		Version: kube.PlainVersion(fmt.Sprintf("%.32s", o.Status.NodeInfo.KubeletVersion)), Cordoned: o.Spec.Unschedulable, OurCordon: o.Annotations[CordonAnnotation] != "",
		Tainted: slices.ContainsFunc(o.Spec.Taints, func(taint core.Taint) bool { return taint.Effect != core.TaintEffectPreferNoSchedule }),
	}
	for _, condition := range o.Status.Conditions {
		if condition.Type == core.NodeReady {
			node.Ready, node.Complaint = condition.Status == core.ConditionTrue, condition.Message[:min(len(condition.Message), 300)]
		}
	}
	return node, true
}

// Volume is a PersistentVolume on one node's own disk.
type Volume struct {
	Name, Node string
	UID        types.UID
	// Claim is the PersistentVolumeClaim that it was made for.
	Claim core.ObjectReference
	// Released is true once that is gone, and Erase if the data is then to go too.
	Released, Erase bool
	// Foreign is true of one that Berth did not make, and so neither creates nor erases.
	Foreign bool
}

// ClaimName returns namespace/name, or "".
func (v Volume) ClaimName() string {
	if v.Claim.Name == "" {
		return ""
	}
	// The apiserver does not bound a reference.
	return fmt.Sprintf("%.63s/%.253s", v.Claim.Namespace, v.Claim.Name)
}

func reduceVolume(o *core.PersistentVolume) (Volume, bool) {
	released := o.Status.Phase == core.VolumeReleased
	v := Volume{
		Name: o.Name, UID: o.UID, Node: o.Annotations[VolumeAnnotation], Claim: ptr.Deref(o.Spec.ClaimRef, core.ObjectReference{}),
		Released: released, Erase: released && o.Spec.PersistentVolumeReclaimPolicy == core.PersistentVolumeReclaimDelete,
	}
	if o.Annotations[volumes.AnnDynamicallyProvisioned] == kube.Provisioner {
		return v, true
	}
	v.Node, v.Foreign = onlyNode(o), true
	return v, v.Node != "" && v.Claim.Name != "" && !v.Erase
}

// onlyNode returns the node that a volume's affinity ties it to by hostname, or "".
func onlyNode(o *core.PersistentVolume) string {
	required := ptr.Deref(o.Spec.NodeAffinity, core.VolumeNodeAffinity{}).Required
	if required == nil || len(required.NodeSelectorTerms) != 1 {
		return ""
	}
	for _, r := range required.NodeSelectorTerms[0].MatchExpressions {
		if r.Key == core.LabelHostname && r.Operator == core.NodeSelectorOpIn && len(r.Values) == 1 {
			return r.Values[0]
		}
	}
	return ""
}

// Request is a PersistentVolumeClaim for Berth's provisioner.
type Request struct {
	core.ObjectReference
	Class string
	Size  resource.Quantity
	Modes []core.PersistentVolumeAccessMode
	// Node is the scheduler's choice, once it has made one.
	Node  string
	Bound bool
	// Unsupported says what it asks for that a directory cannot be.
	Unsupported string
}

func reduceRequest(o *core.PersistentVolumeClaim) (Request, bool) {
	request := Request{
		ObjectReference: core.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: o.Namespace, Name: o.Name, UID: o.UID},
		Class:           volumes.GetPersistentVolumeClaimClass(o), Size: *o.Spec.Resources.Requests.Storage(), Modes: o.Spec.AccessModes,
		Node: o.Annotations[volumes.AnnSelectedNode], Bound: o.Spec.VolumeName != "",
	}
	switch {
	case ptr.Deref(o.Spec.VolumeMode, core.PersistentVolumeFilesystem) != core.PersistentVolumeFilesystem:
		request.Unsupported = "volumeMode"
	case o.Spec.DataSourceRef != nil:
		request.Unsupported = "dataSource"
	case o.Spec.Selector != nil:
		request.Unsupported = "selector"
	}
	// The provisioner is noted on a claim only once its node is chosen, and its size is needed before that.
	provisioner := o.Annotations[volumes.AnnStorageProvisioner]
	return request, provisioner == kube.Provisioner || provisioner == "" && !request.Bound && request.Class == kube.VolumeClass
}
