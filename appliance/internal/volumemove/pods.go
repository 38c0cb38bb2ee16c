package volumemove

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kube"
)

const (
	// The labels of a move's pods. Their values are the staging claim's name, the run, and reader or writer.
	moveLabel = api.Group + "/move"
	runLabel  = api.Group + "/move-run"
	roleLabel = api.Group + "/move-role"
	// dataPath is where a pod has its volume.
	dataPath = "/data"
)

// pods starts the pods that a run's scripts are executed in. No two get the same name, so no run can reach another's.
type pods struct {
	cluster
	config       *rest.Config
	staging, run string
}

// template has the one image that every node has, which is empty, and so borrows the machine's own programs.
func (p *pods) template(role string, data core.VolumeSource, readOnly bool) *core.Pod {
	container := core.Container{
		Name: role, Image: kube.PauseImage, ImagePullPolicy: core.PullNever, WorkingDir: dataPath,
		Env:          []core.EnvVar{{Name: "PATH", Value: "/usr/bin:/bin"}, {Name: "LC_ALL", Value: "C"}},
		VolumeMounts: []core.VolumeMount{{Name: "data", MountPath: dataPath, ReadOnly: readOnly}, {Name: "tmp", MountPath: "/tmp"}},
		// Without SYS_ADMIN, the extended attributes named trusted.* are hidden.
		SecurityContext: &core.SecurityContext{RunAsUser: new(int64(0)), Capabilities: &core.Capabilities{Add: []core.Capability{"SYS_ADMIN"}}},
	}
	volumes := []core.Volume{{Name: "data", VolumeSource: data}, {Name: "tmp", VolumeSource: core.VolumeSource{EmptyDir: new(core.EmptyDirVolumeSource)}}}
	for _, name := range []string{"usr", "bin", "lib", "lib64"} {
		volumes = append(volumes, core.Volume{Name: name, VolumeSource: core.VolumeSource{HostPath: &core.HostPathVolumeSource{Path: "/" + name}}})
		container.VolumeMounts = append(container.VolumeMounts, core.VolumeMount{Name: name, MountPath: "/" + name, ReadOnly: true})
	}
	return &core.Pod{
		ObjectMeta: metav1.ObjectMeta{GenerateName: p.staging + "-" + role + "-", Labels: map[string]string{moveLabel: p.staging, runLabel: p.run, roleLabel: role}},
		Spec: core.PodSpec{
			Containers: []core.Container{container}, Volumes: volumes, RestartPolicy: core.RestartPolicyNever,
			ActiveDeadlineSeconds: new(int64(MaxDuration.Seconds())), AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		},
	}
}

func (p *pods) startReader(ctx context.Context, from source) (*shell, error) {
	pod := p.template("reader", core.VolumeSource{HostPath: &core.HostPathVolumeSource{Path: from.path, Type: new(core.HostPathDirectory)}}, true)
	pod.Spec.NodeName, pod.Spec.Tolerations = from.node, []core.Toleration{{Operator: core.TolerationOpExists}}
	return p.start(ctx, pod)
}

func (p *pods) startWriter(ctx context.Context, from source) (*shell, error) {
	pod := p.template("writer", core.VolumeSource{PersistentVolumeClaim: &core.PersistentVolumeClaimVolumeSource{ClaimName: p.staging}}, false)
	if from.receivers != nil {
		pod.Spec.Affinity = &core.Affinity{NodeAffinity: &core.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{{MatchExpressions: from.receivers}}},
		}}
	}
	if from.tolerant {
		pod.Spec.Tolerations = []core.Toleration{{Operator: core.TolerationOpExists}}
	}
	return p.start(ctx, pod)
}

func (p *pods) start(ctx context.Context, wanted *core.Pod) (*shell, error) {
	client := p.client.CoreV1().Pods(workNamespace)
	pod, err := client.Create(ctx, wanted, metav1.CreateOptions{})
	if err != nil {
		return nil, fmt.Errorf("create a pod in %s: %w", workNamespace, err)
	}
	name := pod.Name
	err = p.await(ctx, func() (string, error) {
		switch pod, err = client.Get(ctx, name, metav1.GetOptions{}); {
		case err != nil:
			return "", fmt.Errorf("read the pod %s/%s: %w", workNamespace, name, err)
		case pod.Status.Phase == core.PodRunning:
			return "", nil
		case pod.Status.Phase == core.PodFailed || pod.Status.Phase == core.PodSucceeded:
			return "", fmt.Errorf("the pod %s/%s did not start: %s", workNamespace, name, cmp.Or(whyEnded(pod), p.lastWarning(ctx, pod.UID)))
		}
		return strings.TrimSuffix(fmt.Sprintf("the pod %s/%s: %s", workNamespace, name, p.lastWarning(ctx, pod.UID)), ": "), nil
	})
	if err != nil {
		return nil, err
	}
	s := &shell{config: p.config, client: p.client, pod: name, node: pod.Spec.NodeName}
	return s, s.checkPrograms(ctx)
}

func whyEnded(pod *core.Pod) string {
	for _, container := range pod.Status.ContainerStatuses {
		if ended := container.State.Terminated; ended != nil && ended.Message != "" {
			return ended.Message
		}
	}
	return pod.Status.Message
}

// lastWarning returns the newest Event that says why a pod or a claim is held up, if there is one.
func (c cluster) lastWarning(ctx context.Context, about types.UID) string {
	list, err := c.client.CoreV1().Events(workNamespace).List(ctx, metav1.ListOptions{FieldSelector: "type=Warning,involvedObject.uid=" + string(about)})
	if err != nil || len(list.Items) == 0 {
		return ""
	}
	return slices.MaxFunc(list.Items, func(a, b core.Event) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) }).Message
}

// stopWriters returns once no pod that a selector matches has the staging volume mounted.
func (p *pods) stopWriters(ctx context.Context, selector string) error {
	if err := p.deletePods(ctx, selector); err != nil {
		return err
	}
	return p.await(ctx, func() (string, error) {
		left, err := p.client.CoreV1().Pods(workNamespace).List(ctx, metav1.ListOptions{LabelSelector: selector + "," + roleLabel + "=writer"})
		if err != nil {
			return "", fmt.Errorf("list the move's pods: %w", err)
		}
		if len(left.Items) == 0 {
			return "", nil
		}
		return fmt.Sprintf("the pod %s/%s to end", workNamespace, left.Items[0].Name), nil
	})
}

// stopOthers ends the pods of earlier runs, whose scripts may still be running.
func (p *pods) stopOthers(ctx context.Context) error {
	return p.stopWriters(ctx, moveLabel+"="+p.staging)
}

func (p *pods) stopWriter(ctx context.Context) error {
	return p.stopWriters(ctx, runLabel+"="+p.run+","+roleLabel+"=writer")
}

func (p *pods) deleteOwn(ctx context.Context) error { return p.deletePods(ctx, runLabel+"="+p.run) }

func (c cluster) deletePods(ctx context.Context, selector string) error {
	if err := c.client.CoreV1().Pods(workNamespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{LabelSelector: selector}); err != nil {
		return fmt.Errorf("delete the move's pods: %w", err)
	}
	return nil
}
