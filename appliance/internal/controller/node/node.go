//go:build linux

// Package node is a cluster's cloud controller. It creates the Node of each machine that has joined, keeps its label and its
// cordon, and deletes each Node that has no machine behind it.
package node

import (
	"context"
	"errors"
	"fmt"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
)

// A plan lists the writes to a cluster's Nodes and pods.
type plan struct {
	create []*api.NodeClaim
	// patch has a merge patch for each Node that needs one.
	patch       map[string]string
	deleteNodes []view.Node
	deletePods  []scaling.Pod
}

func decide(s *inventory.Snapshot) plan {
	p := plan{patch: map[string]string{}}
	for _, claim := range s.Claims {
		if claim.HoldsVolumes() && claim.Status.ReplacedAt != nil {
			p.deletePods = append(p.deletePods, stuckPods(s, claim)...)
		}
		if _, listed := s.View.Nodes[claim.Name]; !listed && claim.Live() && claim.Phase() == api.ClaimJoining && s.Joined(claim.Name) {
			p.create = append(p.create, claim)
		}
	}
	for name, node := range s.View.Nodes {
		claim, report := s.Claim(name), s.Reports[name]
		switch draining := claim != nil && claim.Status.Draining != ""; {
		case claim == nil && node.PodRange == "" && !node.Reported:
			// Neither Berth nor a kubelet has made it, so it is an object of the tenant's like any other.
		case !s.Allowed(name) || !s.Joined(name):
			p.deleteNodes = append(p.deleteNodes, node)
		case draining && !node.Cordoned:
			p.patch[name] = fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}},"spec":{"unschedulable":true}}`, view.CordonAnnotation, claim.Status.Draining)
		case !draining && node.OurCordon:
			p.patch[name] = fmt.Sprintf(`{"metadata":{"annotations":{%q:null}},"spec":{"unschedulable":null}}`, view.CordonAnnotation)
		case node.Cluster != s.Instance:
			p.patch[name] = fmt.Sprintf(`{"metadata":{"labels":{%q:%q}}}`, view.ClusterLabel, s.Instance)
		case report.LinkUp && report.Mounter == wire.VolumesReady && !node.MountsVolumes:
			p.patch[name] = fmt.Sprintf(`{"metadata":{"labels":{%q:"true"}}}`, kube.VolumesLabel)
		case report.LinkUp && report.Mounter != wire.VolumesReady && node.MountsVolumes:
			p.patch[name] = fmt.Sprintf(`{"metadata":{"labels":{%q:null}}}`, kube.VolumesLabel)
		}
	}
	return p
}

// stuckPods returns the pods that a replaced node's kubelet cannot delete: those that their controllers can create again
// elsewhere, and those that are being deleted. A pod that came later tolerates the node's state, and would only come back.
func stuckPods(s *inventory.Snapshot, claim *api.NodeClaim) (pods []scaling.Pod) {
	for _, pod := range s.View.Pods {
		movable := pod.Workload != "" && !pod.Resident && !pod.Particular && !pod.Created.After(claim.Status.ReplacedAt.Time)
		if pod.Node == claim.Name && (movable || !pod.LeavesBy.IsZero() && s.Now.After(pod.LeavesBy)) {
			pods = append(pods, pod)
		}
	}
	return pods
}

// Reconcile brings the Nodes of a cluster whose snapshot has a view in line with its claims.
func Reconcile(ctx context.Context, s *inventory.Snapshot) (failures error) {
	p, nodes := decide(s), s.Tenant.Client.CoreV1().Nodes()
	// A stale Node goes first, because its replacement has the same name.
	for _, node := range s.View.StaleNodes {
		failures = errors.Join(failures, deleteNode(ctx, s, node))
	}
	for _, claim := range p.create {
		err := s.Tenant.Write(ctx, "create the Node "+claim.Name, func(ctx context.Context) error {
			_, err := nodes.Create(ctx, newNode(s.Records[claim.Name], claim.Spec.OwnMachine), metav1.CreateOptions{})
			return err
		})
		if err != nil {
			claim.Status.Message, failures = err.Error(), errors.Join(failures, err)
		}
	}
	for _, pod := range p.deletePods {
		failures = errors.Join(failures, s.Tenant.DeletePod(ctx, pod))
	}
	for name, patch := range p.patch {
		failures = errors.Join(failures, s.Tenant.Write(ctx, "update the Node "+name, func(ctx context.Context) error {
			_, err := nodes.Patch(ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
			return err
		}))
	}
	for _, node := range p.deleteNodes {
		failures = errors.Join(failures, deleteNode(ctx, s, node))
	}
	return failures
}

func newNode(record records.Node, own bool) *core.Node {
	key := link.Key(record.LinkKey)
	node := &core.Node{
		ObjectMeta: metav1.ObjectMeta{
			// A kubelet sets its hostname only when it starts, and volumes find their node by that.
			Name: record.Name, Labels: map[string]string{view.ClusterLabel: record.Instance, core.LabelHostname: record.Name},
			Annotations: map[string]string{api.Group + "/mesh-endpoint": key.String(), api.Group + "/mesh-did": key.DID()},
		},
		Spec: core.NodeSpec{ProviderID: claimstate.ProviderID(record.Instance, record.Name), PodCIDR: kube.NodeRange(record.PodRange).String()},
		// Without a condition it would have no taint, and would be given pods with its kubelet's first report.
		Status: core.NodeStatus{Conditions: []core.NodeCondition{{
			Type: core.NodeReady, Status: core.ConditionFalse, Reason: "Joining", LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.Now(),
		}}},
	}
	if own {
		node.Labels[kube.OwnMachineLabel] = "true"
	}
	return node
}

// deleteNode deletes the Node's pods too, which the controller-manager would leave for up to a minute.
func deleteNode(ctx context.Context, s *inventory.Snapshot, node view.Node) error {
	err := s.Tenant.Write(ctx, "delete the Node "+node.Name, func(ctx context.Context) error {
		return s.Tenant.Client.CoreV1().Nodes().Delete(ctx, node.Name, *metav1.NewPreconditionDeleteOptions(string(node.UID)))
	})
	for _, pod := range s.View.Pods {
		if pod.Node == node.Name && err == nil {
			err = s.Tenant.DeletePod(ctx, pod)
		}
	}
	return err
}
