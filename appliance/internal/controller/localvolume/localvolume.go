//go:build linux

// Package localvolume provisions the volumes on nodes' own disks, and warns about those whose data is at risk.
// The node itself creates and erases their directories.
package localvolume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	volumes "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
)

// A plan lists the writes to a cluster's volumes.
type plan struct {
	// reschedule has the requests whose node has left, for which the scheduler must choose again.
	provision, reschedule []view.Request
	delete                []view.LocalVolume
	warn                  []inventory.Warning
}

func decide(s *inventory.Snapshot) (p plan) {
	for _, request := range s.View.Requests {
		switch exists := slices.ContainsFunc(s.View.LocalVolumes, func(v view.LocalVolume) bool { return v.Claim.UID == request.UID }); {
		case request.Provisioner != kube.LocalProvisioner || request.Bound() || request.Node == "" || exists:
		case request.Unsupported != "" || request.Block:
			p.warn = append(p.warn, inventory.Warning{
				About: request.ObjectReference, Reason: "ProvisioningFailed", Message: "a node-local volume is a plain directory: remove spec." + cmp.Or(request.Unsupported, "volumeMode"),
			})
		case s.Allowed(request.Node):
			p.provision = append(p.provision, request)
		default:
			p.reschedule = append(p.reschedule, request)
		}
	}
	for _, v := range s.View.LocalVolumes {
		if v.Erase && (!s.Allowed(v.Node) || slices.Contains(s.Reports[v.Node].Erased, v.Name)) {
			p.delete = append(p.delete, v)
		} else if reason, message := Risk(s, v); reason != "" && v.Claim.UID != "" {
			p.warn = append(p.warn, inventory.Warning{About: v.Claim, Reason: reason, Message: message})
		}
	}
	return p
}

// Risk says whether a bound volume is out of reach, or its node is in the second half of its contract. Both results are empty otherwise.
func Risk(s *inventory.Snapshot, v view.LocalVolume) (reason, message string) {
	subject := "the volume of PersistentVolumeClaim " + v.ClaimName()
	switch claim := s.Claim(v.Node); {
	case v.Released || v.Claim.Name == "" || v.Foreign && claim == nil:
	case !s.Allowed(v.Node):
		return "VolumeLost", fmt.Sprintf("%s is on node %s, which is no longer in the cluster. An own machine still has the data, and brings it back "+
			"by joining under that name. If the node was rented, the data is gone: a new claim starts empty", subject, v.Node)
	case claim == nil:
	case claim.Status.ReplacedAt != nil:
		return "VolumeUnreachable", fmt.Sprintf("%s is on node %s, which is not ready: the node is kept until %s, in case it returns", subject, v.Node, claimstate.ContractEnd(claim))
	case claim.Status.ExpiresAt != nil && !claim.Spec.OwnMachine && claim.Status.ExpiresAt.Sub(s.Now) <= time.Duration(s.Config.Lifetime)/2:
		return "VolumeEnding", fmt.Sprintf("%s ends with node %s at %s: `berth volume move` takes its data to the appliance", subject, v.Node, claimstate.ContractEnd(claim))
	}
	return "", ""
}

// OnlyOn returns the volumes whose only copy is on a node. One that is retained after its claim has gone counts too.
func OnlyOn(cluster *view.View, node string) (found []api.NodeVolume) {
	for _, v := range cluster.LocalVolumes {
		if v.Node == node && !v.Erase {
			found = append(found, api.NodeVolume{Name: v.Name, Claim: v.ClaimName()})
		}
	}
	slices.SortFunc(found, func(a, b api.NodeVolume) int {
		return cmp.Or(cmp.Compare(a.Claim, b.Claim), cmp.Compare(a.Name, b.Name))
	})
	return found
}

// Reconcile looks after the volumes of a cluster whose snapshot has a view.
func Reconcile(ctx context.Context, s *inventory.Snapshot) (failures error) {
	p, tenant := decide(s), s.Tenant.Client
	write := func(step string, do func(context.Context) error) {
		failures = errors.Join(failures, s.Tenant.Write(ctx, step, do))
	}
	for _, request := range p.provision {
		write("create a volume for "+request.Name, func(ctx context.Context) error { return provision(ctx, tenant, request) })
	}
	for _, request := range p.reschedule {
		write("clear the selected node of "+request.Name, func(ctx context.Context) error {
			patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:null}}}`, volumes.AnnSelectedNode)
			_, err := tenant.CoreV1().PersistentVolumeClaims(request.Namespace).Patch(ctx, request.Name, types.MergePatchType, patch, metav1.PatchOptions{})
			return err
		})
	}
	for _, v := range p.delete {
		write("delete the volume "+v.Name, func(ctx context.Context) error {
			return tenant.CoreV1().PersistentVolumes().Delete(ctx, v.Name, *metav1.NewPreconditionDeleteOptions(string(v.UID)))
		})
	}
	for _, w := range p.warn {
		failures = errors.Join(failures, s.Warn(ctx, w))
	}
	return failures
}

func provision(ctx context.Context, tenant kubernetes.Interface, request view.Request) error {
	class, err := tenant.StorageV1().StorageClasses().Get(ctx, request.Class, metav1.GetOptions{})
	if err != nil {
		return err
	}
	name := "pvc-" + string(request.UID)
	onNode := core.NodeSelectorRequirement{Key: core.LabelHostname, Operator: core.NodeSelectorOpIn, Values: []string{request.Node}}
	_, err = tenant.CoreV1().PersistentVolumes().Create(ctx, &core.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{volumes.AnnDynamicallyProvisioned: kube.LocalProvisioner, view.VolumeAnnotation: request.Node}},
		Spec: core.PersistentVolumeSpec{
			PersistentVolumeSource: core.PersistentVolumeSource{Local: &core.LocalVolumeSource{Path: path.Join(wire.VolumesDir, name)}},
			Capacity:               core.ResourceList{core.ResourceStorage: request.Size}, AccessModes: request.Modes,
			ClaimRef: &request.ObjectReference, StorageClassName: class.Name,
			PersistentVolumeReclaimPolicy: ptr.Deref(class.ReclaimPolicy, core.PersistentVolumeReclaimDelete),
			NodeAffinity: &core.VolumeNodeAffinity{Required: &core.NodeSelector{
				NodeSelectorTerms: []core.NodeSelectorTerm{{MatchExpressions: []core.NodeSelectorRequirement{onNode}}},
			}},
		},
	}, metav1.CreateOptions{})
	return err
}
