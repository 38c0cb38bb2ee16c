//go:build linux

// Package volume provisions the volumes on nodes' own disks, and warns about those whose data is at risk.
// The node itself creates and erases their directories.
package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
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

// reminderInterval is how often a warning is repeated. The cluster keeps an Event for an hour.
const reminderInterval = 30 * time.Minute

// A plan lists the writes to a cluster's volumes.
type plan struct {
	// reschedule has the requests whose node has left, for which the scheduler must choose again.
	provision, reschedule []view.Request
	delete                []view.Volume
	warn                  []warning
}

type warning struct {
	about           core.ObjectReference
	reason, message string
}

func decide(s *inventory.Snapshot) (p plan) {
	for _, request := range s.View.Requests {
		switch exists := slices.ContainsFunc(s.View.Volumes, func(v view.Volume) bool { return v.Claim.UID == request.UID }); {
		case request.Bound || request.Node == "" || exists:
		case request.Unsupported != "":
			p.warn = append(p.warn, warning{request.ObjectReference, "ProvisioningFailed", "a node-local volume is a plain directory: remove spec." + request.Unsupported})
		case s.Allowed(request.Node):
			p.provision = append(p.provision, request)
		default:
			p.reschedule = append(p.reschedule, request)
		}
	}
	for _, v := range s.View.Volumes {
		if v.Erase && (!s.Allowed(v.Node) || slices.Contains(s.Reports[v.Node].Erased, v.Name)) {
			p.delete = append(p.delete, v)
		} else if reason, message := Risk(s, v); reason != "" && v.Claim.UID != "" {
			p.warn = append(p.warn, warning{v.Claim, reason, message})
		}
	}
	return p
}

// Risk says whether a bound volume is out of reach, or its node is in the second half of its contract. Both results are empty otherwise.
func Risk(s *inventory.Snapshot, v view.Volume) (reason, message string) {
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
		return "VolumeEnding", fmt.Sprintf("%s ends with node %s at %s: copy its data off before then", subject, v.Node, claimstate.ContractEnd(claim))
	}
	return "", ""
}

// OnlyOn returns the volumes whose only copy is on a node. One that is retained after its claim has gone counts too.
func OnlyOn(cluster *view.View, node string) (found []api.NodeVolume) {
	for _, v := range cluster.Volumes {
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
		failures = errors.Join(failures, warn(ctx, s, w))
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
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{volumes.AnnDynamicallyProvisioned: kube.Provisioner, view.VolumeAnnotation: request.Node}},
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

// warn creates an Event, which `kubectl describe` shows, unless this period has had one.
func warn(ctx context.Context, s *inventory.Snapshot, w warning) error {
	name := strings.ToLower(fmt.Sprintf("berth-%s.%s.%d", w.about.UID, w.reason, s.Now.Truncate(reminderInterval).Unix()))
	if s.Lasted(inventory.Warned, name) != 0 {
		return nil
	}
	now := metav1.NewTime(s.Now)
	err := s.Tenant.Write(ctx, "warn about "+w.about.Name, func(ctx context.Context) error {
		_, err := s.Tenant.Client.CoreV1().Events(w.about.Namespace).Create(ctx, &core.Event{
			ObjectMeta: metav1.ObjectMeta{Name: name}, InvolvedObject: w.about, Type: core.EventTypeWarning, Reason: w.reason, Message: w.message,
			Source: core.EventSource{Component: "berth"}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
		}, metav1.CreateOptions{})
		return err
	})
	if err != nil {
		s.Memory.Timers.Reset(inventory.Warned, name)
	}
	return err
}
