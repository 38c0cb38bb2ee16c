//go:build linux

// Package volume is the appliance's half of Berth's CSI driver. It provisions, grows and reclaims a cluster's volumes, and
// decides which node may have each.
//
// A node attaches a volume by asking its server, which lets it if one of its pods uses the volume and no other node has it. So
// a volume moves only after its node has detached it, or after this controller has revoked that node's session.
package volume

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	annotations "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/volume/store"
)

// The reasons of Events, as other drivers have them.
const (
	reasonProvisioning = "ProvisioningFailed"
	reasonResize       = "VolumeResizeFailed"
)

// Controller reconciles the volumes of one cluster at a time.
type Controller struct{ Volumes *volumes.Service }

// Observe adds the volumes to a snapshot that has a cluster.
func (c *Controller) Observe(s *inventory.Snapshot) (err error) {
	s.Volumes, err = c.Volumes.Of(s.Instance).List()
	return err
}

func observe(s *inventory.Snapshot) facts {
	f := facts{Snapshot: s, lostSince: map[string]time.Time{}, unusedFor: map[string]time.Duration{}}
	if s.View == nil || len(s.View.Volumes)+len(s.Volumes) == 0 {
		return f
	}
	for name, node := range s.View.Nodes {
		if node.Ready && s.Reports[name].LinkUp {
			continue
		}
		s.Busy = true
		// A link is known to be down well before its node is known not to be ready.
		if away := s.Lasted(inventory.Unreachable, name); !node.Ready && away >= claimstate.NotReadyLimit {
			f.lostSince[name] = s.Now.Add(-away)
		}
	}
	for _, v := range s.Volumes {
		if v.Node != "" && !slices.ContainsFunc(s.View.Users[v.Name], func(pod scaling.Pod) bool { return pod.Node == v.Node }) {
			f.unusedFor[v.Name], s.Busy = s.Lasted(inventory.Unused, v.Name), true
		}
	}
	return f
}

// Reconcile goes on after a failure, so that one volume's trouble delays no other. Without a view it only shuts nodes out.
func (c *Controller) Reconcile(ctx context.Context, s *inventory.Snapshot) (failures error) {
	p, server := decide(observe(s)), c.Volumes.Of(s.Instance)
	server.Allow(p.users)
	for _, v := range p.revoke {
		if err := server.Revoke(v.Name, v.Node); err != nil {
			failures = errors.Join(failures, fmt.Errorf("take the volume %s from node %s: %w", v.Name, v.Node, err))
		}
	}
	for _, pod := range p.evict {
		failures = errors.Join(failures, s.Tenant.DeletePod(ctx, pod))
	}
	for _, request := range p.provision {
		if err := c.provision(ctx, s, request); err != nil {
			p.warn = append(p.warn, inventory.Warning{About: request.ObjectReference, Reason: reasonProvisioning, Message: err.Error()})
		}
	}
	for _, g := range p.grow {
		if err := c.grow(ctx, s, g); err != nil {
			p.warn = append(p.warn, inventory.Warning{About: g.request.ObjectReference, Reason: reasonResize, Message: err.Error()})
		}
	}
	failures = errors.Join(failures, reclaim(ctx, s, server.Store, p))
	for _, w := range p.warn {
		failures = errors.Join(failures, s.Warn(ctx, w))
	}
	s.Polled = s.Polled || s.View != nil && len(s.Volumes)+len(s.View.Volumes)+len(p.provision) > 0
	if len(p.revoke)+len(p.provision)+len(p.grow)+len(p.erase) > 0 {
		failures = errors.Join(failures, c.Observe(s))
	}
	return failures
}

// provision makes the files first, so that no PersistentVolume is ever without them.
func (c *Controller) provision(ctx context.Context, s *inventory.Snapshot, request view.Request) error {
	tenant := s.Tenant.Client
	class, err := tenant.StorageV1().StorageClasses().Get(ctx, request.Class, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("read its StorageClass: %w", err)
	}
	for key, value := range class.Parameters {
		if key != "csi.storage.k8s.io/fstype" || value != "ext4" {
			return fmt.Errorf("a volume has ext4 and no settings: remove the parameter %.80q from its StorageClass", key)
		}
	}
	spec := store.Spec{Name: nameFor(request), Size: sizeFor(request), Block: request.Block, Claim: request.Namespace + "/" + request.Name}
	if c.Volumes.Shared {
		// Two appliances may each have begun one for this claim, and the empty one must never stand in for the other.
		spec.Name += "-" + s.Cluster.Status.Appliance
	}
	if !slices.ContainsFunc(s.Volumes, func(v store.Status) bool { return v.Name == spec.Name }) {
		create := func() error { return c.Volumes.Of(s.Instance).Store.Create(ctx, spec) }
		if err := c.Volumes.Within(ctx, s.Cluster, s.Quota.Limits.VolumeBytesPerAccount, spec, create); err != nil {
			return err
		}
	}
	pv := &core.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: nameFor(request), Annotations: map[string]string{annotations.AnnDynamicallyProvisioned: kube.VolumeDriver}, Finalizers: []string{view.VolumeFinalizer},
		},
		Spec: core.PersistentVolumeSpec{
			PersistentVolumeSource: core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{Driver: kube.VolumeDriver, VolumeHandle: spec.Name}},
			Capacity:               core.ResourceList{core.ResourceStorage: *resource.NewQuantity(spec.Size, resource.BinarySI)},
			AccessModes:            request.Modes, ClaimRef: &request.ObjectReference, StorageClassName: class.Name, MountOptions: class.MountOptions,
			PersistentVolumeReclaimPolicy: ptr.Deref(class.ReclaimPolicy, core.PersistentVolumeReclaimDelete),
			NodeAffinity: &core.VolumeNodeAffinity{Required: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{{
				MatchExpressions: []core.NodeSelectorRequirement{{Key: kube.VolumesLabel, Operator: core.NodeSelectorOpExists}},
			}}}},
		},
	}
	if spec.Block {
		pv.Spec.VolumeMode = new(core.PersistentVolumeBlock)
	}
	return s.Tenant.Write(ctx, "create its PersistentVolume", func(ctx context.Context) error {
		_, err := tenant.CoreV1().PersistentVolumes().Create(ctx, pv, metav1.CreateOptions{})
		return err
	})
}

// grow ends by telling the claim's kubelet, which grows the file system. Each step can be repeated.
func (c *Controller) grow(ctx context.Context, s *inventory.Snapshot, g growth) error {
	grow := func() error { return c.Volumes.Of(s.Instance).Grow(g.Handle, g.size) }
	if err := c.Volumes.Within(ctx, s.Cluster, s.Quota.Limits.VolumeBytesPerAccount, store.Spec{Name: g.Handle, Size: g.size}, grow); err != nil {
		return err
	}
	size, tenant := resource.NewQuantity(g.size, resource.BinarySI).String(), s.Tenant.Client.CoreV1()
	return s.Tenant.Write(ctx, "record its new size", func(ctx context.Context) error {
		patch := fmt.Appendf(nil, `{"spec":{"capacity":{"storage":%q}}}`, size)
		if _, err := tenant.PersistentVolumes().Patch(ctx, g.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
			return err
		}
		patch = fmt.Appendf(nil, `{"status":{"allocatedResources":{"storage":%q},"allocatedResourceStatuses":{"storage":%q},`+
			`"conditions":[{"type":%q,"status":"True","message":"the volume has grown, and its node is yet to follow"}]}}`,
			size, core.PersistentVolumeClaimNodeResizePending, core.PersistentVolumeClaimFileSystemResizePending)
		_, err := tenant.PersistentVolumeClaims(g.request.Namespace).Patch(ctx, g.request.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
		return err
	})
}

// reclaim erases data before it lets a PersistentVolume go, so that a crash leaves the order to erase it.
func reclaim(ctx context.Context, s *inventory.Snapshot, files *store.Store, p plan) (failures error) {
	failed := map[string]bool{}
	for _, name := range p.erase {
		if err := files.Delete(name); err != nil {
			failed[name], failures = true, errors.Join(failures, fmt.Errorf("delete the volume %s: %w", name, err))
		}
	}
	for _, v := range p.release {
		if failed[v.Handle] {
			continue
		}
		failures = errors.Join(failures, s.Tenant.Write(ctx, "delete the PersistentVolume "+v.Name, func(ctx context.Context) error {
			pvs := s.Tenant.Client.CoreV1().PersistentVolumes()
			patch := fmt.Appendf(nil, `{"metadata":{"uid":%q,"$deleteFromPrimitiveList/finalizers":[%q]}}`, v.UID, view.VolumeFinalizer)
			if _, err := pvs.Patch(ctx, v.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}); err != nil || v.Deleting {
				return err
			}
			return pvs.Delete(ctx, v.Name, *metav1.NewPreconditionDeleteOptions(string(v.UID)))
		}))
	}
	return failures
}
