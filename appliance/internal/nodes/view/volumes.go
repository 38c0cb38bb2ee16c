package view

import (
	"cmp"
	"fmt"
	"slices"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	volumes "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/components/kube"
)

const (
	// VolumeAnnotation names the node that a local volume is on.
	VolumeAnnotation = "node.socialweb.computer/node"
	// VolumeFinalizer keeps a PersistentVolume until its reclaim policy has been followed.
	VolumeFinalizer = "socialweb.computer/volume"
)

// PersistentVolume is what both kinds of volume have.
type PersistentVolume struct {
	Name string
	UID  types.UID
	// Claim is the PersistentVolumeClaim that it is bound to, or was.
	Claim core.ObjectReference
	// Released is true once that is gone, and Erase if the data is then to go too.
	Released, Erase bool
}

// ClaimName returns namespace/name, or "".
func (v PersistentVolume) ClaimName() string {
	if v.Claim.Name == "" {
		return ""
	}
	// The apiserver does not bound a reference.
	return fmt.Sprintf("%.63s/%.253s", v.Claim.Namespace, v.Claim.Name)
}

// Volume is a PersistentVolume whose data is on the appliance.
type Volume struct {
	PersistentVolume
	// Handle is its name there. The tenant may have made it up.
	Handle string
	Size   int64
	// Deleting is true while it waits only for its finalizers, and Finalized if VolumeFinalizer is among them.
	Deleting, Finalized bool
}

// LocalVolume is a PersistentVolume on one node's own disk.
type LocalVolume struct {
	PersistentVolume
	Node string
	// Foreign is true of one that Berth did not make, and so neither creates nor erases.
	Foreign bool
}

// An anyVolume has one of its fields set.
type anyVolume struct {
	appliance *Volume
	local     *LocalVolume
}

func reduceVolume(o *core.PersistentVolume) (anyVolume, bool) {
	v := PersistentVolume{Name: o.Name, UID: o.UID, Claim: ptr.Deref(o.Spec.ClaimRef, core.ObjectReference{}), Released: o.Status.Phase == core.VolumeReleased}
	deletes := o.Spec.PersistentVolumeReclaimPolicy == core.PersistentVolumeReclaimDelete
	if o.Spec.CSI != nil && o.Spec.CSI.Driver == kube.VolumeDriver {
		// The controller-manager marks one that was written by hand as Failed, since it knows nobody who would delete it.
		v.Released = v.Released || o.Status.Phase == core.VolumeFailed && v.Claim.UID != ""
		v.Erase = v.Released && deletes
		return anyVolume{appliance: &Volume{
			PersistentVolume: v, Handle: fmt.Sprintf("%.64s", o.Spec.CSI.VolumeHandle), Size: bytesOf(*o.Spec.Capacity.Storage()),
			Deleting: o.DeletionTimestamp != nil && o.Status.Phase != core.VolumeBound, Finalized: slices.Contains(o.Finalizers, VolumeFinalizer),
		}}, true
	}
	v.Erase = v.Released && deletes
	if o.Annotations[volumes.AnnDynamicallyProvisioned] == kube.LocalProvisioner {
		return anyVolume{local: &LocalVolume{PersistentVolume: v, Node: o.Annotations[VolumeAnnotation]}}, true
	}
	node := onlyNode(o)
	return anyVolume{local: &LocalVolume{PersistentVolume: v, Node: node, Foreign: true}}, node != "" && v.Claim.Name != "" && !v.Erase
}

func bytesOf(q resource.Quantity) int64 {
	q = bounded(q, 1<<50)
	return q.Value()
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

// Request is a PersistentVolumeClaim.
type Request struct {
	core.ObjectReference
	Class string
	// Provisioner is the one that it waits for, or was made by.
	Provisioner string
	Size        resource.Quantity
	Modes       []core.PersistentVolumeAccessMode
	Block       bool
	// Unsupported names a field that neither of Berth's provisioners follows.
	Unsupported string
	// Node is the scheduler's choice for a local volume, once it has made one.
	Node string
	// Volume is its PersistentVolume, once it has one.
	Volume string
	// Capacity is the size that its pods have, and Allocated the one that their node has been told to grow it to.
	Capacity, Allocated int64
}

// Bound reports whether the request has its volume.
func (r Request) Bound() bool { return r.Volume != "" }

// Bytes returns the size that it asks for.
func (r Request) Bytes() int64 { return bytesOf(r.Size) }

func reduceRequest(o *core.PersistentVolumeClaim) (Request, bool) {
	request := Request{
		ObjectReference: core.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: o.Namespace, Name: o.Name, UID: o.UID},
		Class:           volumes.GetPersistentVolumeClaimClass(o), Provisioner: o.Annotations[volumes.AnnStorageProvisioner],
		Size: *o.Spec.Resources.Requests.Storage(), Modes: o.Spec.AccessModes, Block: ptr.Deref(o.Spec.VolumeMode, "") == core.PersistentVolumeBlock,
		Node: o.Annotations[volumes.AnnSelectedNode], Volume: o.Spec.VolumeName,
		Capacity: bytesOf(*o.Status.Capacity.Storage()), Allocated: bytesOf(*o.Status.AllocatedResources.Storage()),
	}
	switch {
	case o.Spec.DataSourceRef != nil:
		request.Unsupported = "dataSource"
	case o.Spec.Selector != nil:
		request.Unsupported = "selector"
	}
	// The provisioner is noted on a local claim only once its node is chosen, and its size is needed before that.
	if !request.Bound() && request.Class == kube.LocalClass {
		request.Provisioner = cmp.Or(request.Provisioner, kube.LocalProvisioner)
	}
	return request, request.Bound() || o.DeletionTimestamp == nil
}
