//go:build linux

package nodes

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
	volumes "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
)

const (
	// reminderInterval is how often a warning is repeated. The cluster keeps an Event for an hour.
	reminderInterval = 30 * time.Minute
	// maxNotedVolumes bounds a claim's status, since a tenant can make any number.
	maxNotedVolumes = 100
)

// volumesHeld returns the volumes whose only copy is on a node. One that is retained after its claim has gone counts too.
func (p *pass) volumesHeld(node string) (held []api.NodeVolume) {
	for _, v := range p.view.Volumes {
		if v.Node == node && !v.Erase {
			held = append(held, api.NodeVolume{Name: v.Name, Claim: v.ClaimName()})
		}
	}
	slices.SortFunc(held, func(a, b api.NodeVolume) int {
		return cmp.Or(cmp.Compare(a.Claim, b.Claim), cmp.Compare(a.Name, b.Name))
	})
	return held
}

// noteVolumes puts a node's volumes into its claim, where they are known also while the cluster cannot be read.
func (p *pass) noteVolumes(claim *api.NodeClaim) {
	held := p.volumesHeld(claim.Name)
	claim.Status.Volumes, claim.Status.VolumeCount = held[:min(len(held), maxNotedVolumes)], int32(len(held))
}

// volumesOn returns the names of the volumes that Berth made on a node.
func (p *pass) volumesOn(node string) (keep, erase []string) {
	for _, v := range p.view.Volumes {
		switch {
		case v.Node != node || v.Foreign:
		case v.Erase:
			erase = append(erase, v.Name)
		default:
			keep = append(keep, v.Name)
		}
	}
	slices.Sort(keep)
	slices.Sort(erase)
	return keep, erase
}

// keepVolumes is the provisioner of node-local volumes. The node makes and erases their directories.
func (p *pass) keepVolumes(ctx context.Context) (failures error) {
	for _, request := range p.view.Requests {
		made := slices.ContainsFunc(p.view.Volumes, func(v view.Volume) bool { return v.Claim.UID == request.UID })
		if !request.Bound && request.Node != "" && !made {
			failures = errors.Join(failures, p.provision(ctx, request))
		}
	}
	for _, v := range p.view.Volumes {
		if report, _ := p.hub.Report(p.instance, v.Node); v.Erase && (!p.belongs(v.Node) || slices.Contains(report.Erased, v.Name)) {
			failures = errors.Join(failures, p.write(ctx, "delete the volume "+v.Name, func(ctx context.Context) error {
				return p.tenant.client.CoreV1().PersistentVolumes().Delete(ctx, v.Name, *metav1.NewPreconditionDeleteOptions(string(v.UID)))
			}))
		} else if reason, message := p.danger(v); reason != "" && v.Claim.UID != "" {
			failures = errors.Join(failures, p.remind(ctx, v.Claim, reason, message))
		}
	}
	return failures
}

func (p *pass) provision(ctx context.Context, request view.Request) error {
	if request.Unsupported != "" {
		return p.remind(ctx, request.ObjectReference, "ProvisioningFailed", "a node-local volume is a plain directory: remove spec."+request.Unsupported)
	}
	client := p.tenant.client
	return p.write(ctx, "make a volume for "+request.Name, func(ctx context.Context) error {
		if !p.belongs(request.Node) {
			// The scheduler then chooses again.
			patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:null}}}`, volumes.AnnSelectedNode)
			_, err := client.CoreV1().PersistentVolumeClaims(request.Namespace).Patch(ctx, request.Name, types.MergePatchType, patch, metav1.PatchOptions{})
			return err
		}
		class, err := client.StorageV1().StorageClasses().Get(ctx, request.Class, metav1.GetOptions{})
		if err != nil {
			return err
		}
		name := "pvc-" + string(request.UID)
		onNode := core.NodeSelectorRequirement{Key: core.LabelHostname, Operator: core.NodeSelectorOpIn, Values: []string{request.Node}}
		_, err = client.CoreV1().PersistentVolumes().Create(ctx, &core.PersistentVolume{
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
	})
}

// danger says whether a bound volume is out of reach, or its node is in the second half of its contract.
func (p *pass) danger(v view.Volume) (reason, message string) {
	subject := "the volume of PersistentVolumeClaim " + v.ClaimName()
	switch claim := p.claim(v.Node); {
	case v.Released || v.Claim.Name == "" || v.Foreign && claim == nil:
	case !p.belongs(v.Node):
		return "VolumeLost", fmt.Sprintf("%s is on node %s, which is no longer in the cluster. An own machine still has the data, and brings it back "+
			"by joining under that name. If the node was rented, the data is gone: a new claim starts empty", subject, v.Node)
	case claim != nil && claim.Status.ReplacedAt != nil:
		return "VolumeUnreachable", fmt.Sprintf("%s is on node %s, which is not ready: the node is kept until %s, in case it returns", subject, v.Node, contractEnd(claim))
	case claim != nil && p.endsSoon(claim):
		return "VolumeEnding", fmt.Sprintf("%s ends with node %s at %s: copy its data off before then", subject, v.Node, contractEnd(claim))
	}
	return "", ""
}

func contractEnd(claim *api.NodeClaim) string {
	if claim.Status.ExpiresAt == nil {
		return "its contract ends"
	}
	return claim.Status.ExpiresAt.UTC().Format(time.RFC3339)
}

func (p *pass) endsSoon(claim *api.NodeClaim) bool {
	end := claim.Status.ExpiresAt
	return end != nil && !claim.Spec.OwnMachine && end.Sub(p.now) <= time.Duration(p.cfg.Lifetime)/2
}

// remind puts a warning where `kubectl describe` shows it.
func (p *pass) remind(ctx context.Context, about core.ObjectReference, reason, message string) error {
	period := p.now.Truncate(reminderInterval).Unix()
	name := fmt.Sprintf("berth-%s.%s.%d", about.UID, reason, period)
	if p.since.held(name, p.now) != p.now {
		return nil
	}
	now := metav1.NewTime(p.now)
	err := p.write(ctx, "warn about "+about.Name, func(ctx context.Context) error {
		_, err := p.tenant.client.CoreV1().Events(about.Namespace).Create(ctx, &core.Event{
			ObjectMeta: metav1.ObjectMeta{Name: strings.ToLower(name)}, InvolvedObject: about, Type: core.EventTypeWarning, Reason: reason, Message: message,
			Source: core.EventSource{Component: "berth"}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
		}, metav1.CreateOptions{})
		return err
	})
	if err != nil {
		delete(p.since.seen, name)
	}
	return err
}
