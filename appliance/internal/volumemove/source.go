package volumemove

import (
	"context"
	"fmt"
	"slices"
	"strings"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	volumes "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/components/kube"
)

// maxPodsNamed bounds the list in a refusal.
const maxPodsNamed = 8

// A source is the directory that a claim's data is in.
type source struct {
	node, path string
	// request is the claim's, in bytes.
	request int64
	// receivers must be true of the node that takes the copy in.
	receivers []core.NodeSelectorRequirement
	// tolerant is true if that is the source's own node, whatever its taints.
	tolerant bool
}

func className(claim *core.PersistentVolumeClaim) string {
	return volumes.GetPersistentVolumeClaimClass(claim)
}

func isShared(mode core.PersistentVolumeAccessMode) bool {
	return mode != core.ReadWriteOnce && mode != core.ReadWriteOncePod
}

// findSource refuses a claim that cannot be moved now.
func (c cluster) findSource(ctx context.Context, claim *core.PersistentVolumeClaim, oneNode bool) (source, error) {
	name := claim.Namespace + "/" + claim.Name
	if claim.Status.Phase != core.ClaimBound {
		return source{}, fmt.Errorf("the claim %s is %s and has no data to move: delete it, and create it with the class %s", name, claim.Status.Phase, kube.VolumeClass)
	}
	volume, err := c.client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return source{}, fmt.Errorf("read the claim's volume: %w", err)
	}
	if volume.Spec.Local == nil || ptr.Deref(volume.Spec.VolumeMode, "") == core.PersistentVolumeBlock {
		return source{}, fmt.Errorf("the volume of %s is not a directory on a node, and only those can be moved", name)
	}
	if at := slices.IndexFunc(claim.Spec.AccessModes, isShared); at >= 0 && !oneNode {
		return source{}, fmt.Errorf("the claim %s is %s, and a berth volume is on one node at a time: pass --one-node to make it %s, and keep its pods together",
			name, claim.Spec.AccessModes[at], core.ReadWriteOnce)
	}
	nodes, err := c.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return source{}, fmt.Errorf("list the nodes: %w", err)
	}
	holders := slices.DeleteFunc(slices.Clone(nodes.Items), func(node core.Node) bool { return volumes.CheckNodeAffinity(volume, node.Labels) != nil })
	switch {
	case len(holders) == 0:
		return source{}, fmt.Errorf("the node of %s is no longer in the cluster: an own machine brings the data back by joining under its name", name)
	case len(holders) > 1:
		return source{}, fmt.Errorf("the volume of %s fits %d nodes, so it is not known which has the data", name, len(holders))
	case !isReady(holders[0]):
		return source{}, fmt.Errorf("node %s has the data of %s and is not ready: `berth cluster get` says why", holders[0].Name, name)
	}
	from := source{node: holders[0].Name, path: volume.Spec.Local.Path, request: claim.Spec.Resources.Requests.Storage().Value()}
	from.receivers, from.tolerant, err = chooseReceivers(holders[0], nodes.Items)
	return from, err
}

func isReady(node core.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c core.NodeCondition) bool { return c.Type == core.NodeReady && c.Status == core.ConditionTrue })
}

// chooseReceivers prefers the node that has the data anyway, and never shows an own machine's data to a rented node.
func chooseReceivers(holder core.Node, nodes []core.Node) (receivers []core.NodeSelectorRequirement, isHolder bool, err error) {
	has := func(node core.Node, label string) bool { return metav1.HasLabel(node.ObjectMeta, label) }
	switch {
	case has(holder, kube.VolumesLabel):
		return []core.NodeSelectorRequirement{{Key: core.LabelHostname, Operator: core.NodeSelectorOpIn, Values: []string{holder.Name}}}, true, nil
	case !has(holder, kube.OwnMachineLabel):
		return nil, false, nil
	case slices.ContainsFunc(nodes, func(node core.Node) bool { return has(node, kube.OwnMachineLabel) && has(node, kube.VolumesLabel) }):
		return []core.NodeSelectorRequirement{{Key: kube.OwnMachineLabel, Operator: core.NodeSelectorOpExists}}, false, nil
	}
	return nil, false, fmt.Errorf("neither %s nor another of your own machines can mount a berth volume: it needs this version of Berth, FUSE and loop devices", holder.Name)
}

// uses counts a pod that has finished, since that holds a claim too. No pod gets a node once its claim is being deleted.
func uses(pod *core.Pod, claim *core.PersistentVolumeClaim) bool {
	return (pod.Spec.NodeName != "" || claim.DeletionTimestamp == nil) && slices.ContainsFunc(pod.Spec.Volumes, func(v core.Volume) bool {
		return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim.Name || v.Ephemeral != nil && pod.Name+"-"+v.Name == claim.Name
	})
}

// checkUnused names the pods that use a claim, and the commands that stop them.
func (c cluster) checkUnused(ctx context.Context, claim *core.PersistentVolumeClaim) error {
	list, err := c.client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("look for the claim's pods: %w", err)
	}
	users := slices.DeleteFunc(list.Items, func(pod core.Pod) bool { return !uses(&pod, claim) })
	if len(users) == 0 {
		return nil
	}
	var names, ways []string
	for _, pod := range users[:min(len(users), maxPodsNamed)] {
		way, err := c.howToStop(ctx, &pod)
		if err != nil {
			return err
		}
		if names = append(names, pod.Name); !slices.Contains(ways, way) {
			ways = append(ways, way)
		}
	}
	if more := len(users) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	return fmt.Errorf("these pods use the claim %s/%s: %s; first %s", claim.Namespace, claim.Name, strings.Join(names, ", "), strings.Join(ways, ", and "))
}

func (c cluster) howToStop(ctx context.Context, pod *core.Pod) (string, error) {
	owner, kubectl := ptr.Deref(metav1.GetControllerOf(pod), metav1.OwnerReference{}), "`kubectl -n "+pod.Namespace
	scale := func(workload string) string { return fmt.Sprintf("run %s scale %s --replicas=0`", kubectl, workload) }
	switch deployment, isDeployment := strings.CutSuffix(owner.Name, "-"+pod.Labels[apps.DefaultDeploymentUniqueLabelKey]); {
	case pod.DeletionTimestamp != nil:
		return "wait until " + pod.Name + " has ended", nil
	case owner.Name == "" || pod.Status.Phase == core.PodSucceeded || pod.Status.Phase == core.PodFailed:
		return fmt.Sprintf("run %s delete pod %s`", kubectl, pod.Name), nil
	case owner.Kind == "ReplicaSet" && isDeployment:
		return scale("deployment/" + deployment), nil
	case owner.Kind != "StatefulSet":
		return fmt.Sprintf("stop the %s %s", owner.Kind, owner.Name), nil
	}
	set, err := c.client.AppsV1().StatefulSets(pod.Namespace).Get(ctx, owner.Name, metav1.GetOptions{})
	if err != nil {
		return "", fmt.Errorf("read the StatefulSet of the pod %s, which uses the claim: %w", pod.Name, err)
	}
	way := scale("statefulset/" + owner.Name)
	if policy := set.Spec.PersistentVolumeClaimRetentionPolicy; policy != nil && policy.WhenScaled == apps.DeletePersistentVolumeClaimRetentionPolicyType {
		way = fmt.Sprintf("set persistentVolumeClaimRetentionPolicy.whenScaled of the StatefulSet %s to Retain, or scaling it deletes the data, and only then %s", owner.Name, way)
	}
	return way, nil
}
