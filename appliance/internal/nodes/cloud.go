//go:build linux

package nodes

import (
	"context"
	"errors"
	"fmt"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
)

// ownMachineLabel has a prefix that no kubelet may set, so pods can rely on it.
const ownMachineLabel = core.LabelNamespaceNodeRestriction + "/own-machine"

// keepNodes is the cloud controller. It makes the Node of each machine that has joined, keeps its label and its cordon,
// and deletes each Node that has no machine behind it. It runs only on lists that were read in this pass.
func (p *pass) keepNodes(ctx context.Context) (failures error) {
	for _, node := range p.stale {
		failures = errors.Join(failures, p.remove(ctx, node))
	}
	for _, claim := range p.claims {
		if claim.HoldsVolumes() && claim.Status.ReplacedAt != nil {
			failures = errors.Join(failures, p.evacuate(ctx, claim))
		}
		if _, listed := p.view.Nodes[claim.Name]; !listed && claim.Live() && claim.Phase() == api.ClaimJoining && p.known[claim.Name].LinkKey != nil {
			if err := p.register(ctx, claim); err != nil {
				claim.Status.Message, failures = err.Error(), errors.Join(failures, err)
			}
		}
	}
	for name, node := range p.view.Nodes {
		if p.belongs(name) && p.known[name].LinkKey != nil {
			failures = errors.Join(failures, p.mark(ctx, node))
		} else {
			failures = errors.Join(failures, p.remove(ctx, node))
		}
	}
	return failures
}

// setStaleAside finds the Nodes that have another pod range than their machine. That cannot be changed, so they are made anew.
func (p *pass) setStaleAside() {
	for name, node := range p.view.Nodes {
		if known := p.known[name]; known.LinkKey != nil && node.PodRange != kube.NodeRange(known.PodRange).String() {
			p.stale = append(p.stale, node)
			delete(p.view.Nodes, name)
		}
	}
}

func (p *pass) register(ctx context.Context, claim *api.NodeClaim) error {
	key := link.Key(p.known[claim.Name].LinkKey)
	node := &core.Node{
		ObjectMeta: metav1.ObjectMeta{
			// A kubelet sets its hostname only when it starts, and volumes find their node by that.
			Name: claim.Name, Labels: map[string]string{view.ClusterLabel: p.instance, core.LabelHostname: claim.Name},
			Annotations: map[string]string{api.Group + "/mesh-endpoint": key.String(), api.Group + "/mesh-did": key.DID()},
		},
		Spec: core.NodeSpec{ProviderID: claimstate.ProviderID(p.instance, claim.Name), PodCIDR: kube.NodeRange(p.known[claim.Name].PodRange).String()},
		// Without a condition it would have no taint, and would be given pods with its kubelet's first report.
		Status: core.NodeStatus{Conditions: []core.NodeCondition{{
			Type: core.NodeReady, Status: core.ConditionFalse, Reason: "Joining", LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.Now(),
		}}},
	}
	if claim.Spec.OwnMachine {
		node.Labels[ownMachineLabel] = "true"
	}
	return p.write(ctx, "make the Node "+claim.Name, func(ctx context.Context) error {
		_, err := p.tenant.client.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{})
		return err
	})
}

func (p *pass) mark(ctx context.Context, node view.Node) error {
	claim := p.claim(node.Name)
	var patch string
	switch draining := claim != nil && claim.Status.Draining != ""; {
	case draining && !node.Cordoned:
		patch = fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}},"spec":{"unschedulable":true}}`, view.CordonAnnotation, claim.Status.Draining)
	case !draining && node.OurCordon:
		patch = fmt.Sprintf(`{"metadata":{"annotations":{%q:null}},"spec":{"unschedulable":null}}`, view.CordonAnnotation)
	case node.Cluster != p.instance:
		patch = fmt.Sprintf(`{"metadata":{"labels":{%q:%q}}}`, view.ClusterLabel, p.instance)
	default:
		return nil
	}
	return p.write(ctx, "change the Node "+node.Name, func(ctx context.Context) error {
		_, err := p.tenant.client.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
		return err
	})
}

// remove deletes a Node, and its pods too, which the controller-manager would leave for up to a minute.
func (p *pass) remove(ctx context.Context, node view.Node) error {
	err := p.write(ctx, "delete the Node "+node.Name, func(ctx context.Context) error {
		return p.tenant.client.CoreV1().Nodes().Delete(ctx, node.Name, *metav1.NewPreconditionDeleteOptions(string(node.UID)))
	})
	for _, pod := range p.view.Pods {
		if pod.Node == node.Name && err == nil {
			err = p.deletePod(ctx, pod)
		}
	}
	return err
}

// deletePod does not wait for the pod's kubelet.
func (p *pass) deletePod(ctx context.Context, pod scaling.Pod) error {
	return p.write(ctx, "delete the pod "+pod.Name, func(ctx context.Context) error {
		options := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(pod.UID)}
		return p.tenant.client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)
	})
}
