//go:build linux

package rig

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/appliance/api"
)

// Cluster is a hosted cluster with a kubeconfig for it.
type Cluster struct {
	*Host
	Name       string
	Kubeconfig string
}

// Create makes a cluster and waits until it is Ready.
func (h *Host) Create(name string, flags ...string) *Cluster {
	h.T.Helper()
	h.Berth(append([]string{"cluster", "create", name, "--wait"}, flags...)...)
	return h.Reach(name)
}

// Reach gets a new kubeconfig for a cluster.
func (h *Host) Reach(name string, flags ...string) *Cluster {
	h.T.Helper()
	return &Cluster{Host: h, Name: name, Kubeconfig: h.File(h.Berth(append([]string{"cluster", "kubeconfig", name}, flags...)...))}
}

// ReachAtPort is Reach for a cluster whose URL is on a shared port. No test host can look that name up.
func (h *Host) ReachAtPort(name string) *Cluster {
	h.T.Helper()
	status := h.Object(name).Status
	kubeconfig := strings.Replace(h.Berth("cluster", "kubeconfig", name), status.URL, fmt.Sprint("https://127.0.0.1:", status.Front.Port), 1)
	return &Cluster{Host: h, Name: name, Kubeconfig: h.File(kubeconfig)}
}

// Object returns a cluster as the control API has it.
func (h *Host) Object(name string) *api.Cluster {
	h.T.Helper()
	cluster := new(api.Cluster)
	Check(h.T, json.Unmarshal([]byte(h.Berth("cluster", "get", name, "-o", "json")), cluster))
	return cluster
}

// AwaitReason waits until a cluster's Ready condition has a reason.
func (h *Host) AwaitReason(name, reason string) (cluster *api.Cluster) {
	h.T.Helper()
	Eventually(h.T, func() error {
		cluster = h.Object(name)
		if ready := cluster.Condition(api.ConditionReady); ready.Reason != reason {
			return fmt.Errorf("cluster %s is %s (%s), want %s", name, ready.Reason, ready.Message, reason)
		}
		return nil
	})
	return cluster
}

// PIDs returns those of a cluster's members.
func PIDs(cluster *api.Cluster) (all []int) {
	for _, member := range cluster.Status.Members {
		all = append(all, int(member.PID))
	}
	return all
}

// Admin aims kubectl at the control API.
func (h *Host) Admin() *Cluster {
	return &Cluster{Host: h, Kubeconfig: filepath.Join(h.State, "admin.kubeconfig")}
}

// KubectlCommand returns kubectl aimed at the cluster.
func (c *Cluster) KubectlCommand(args ...string) *exec.Cmd {
	return c.Command(Program("kubectl"), append([]string{"--kubeconfig", c.Kubeconfig}, args...)...)
}

// Kubectl runs kubectl, which must succeed.
func (c *Cluster) Kubectl(args ...string) string {
	c.T.Helper()
	return c.Output(c.KubectlCommand(args...))
}

// Apply applies a manifest on the server's side.
func (c *Cluster) Apply(manifest string, flags ...string) {
	c.T.Helper()
	cmd := c.KubectlCommand(append([]string{"apply", "--server-side", "-f", "-"}, flags...)...)
	cmd.Stdin = strings.NewReader(manifest)
	c.Output(cmd)
}

// Config returns the kubeconfig for a client inside the test process.
func (c *Cluster) Config() *rest.Config {
	c.T.Helper()
	cfg, err := clientcmd.BuildConfigFromFlags("", c.Kubeconfig)
	Check(c.T, err)
	cfg.Dial, cfg.QPS = c.Dial, -1
	return cfg
}

// Client returns a client with the kubeconfig's rights.
func (c *Cluster) Client() *kubernetes.Clientset { return kubernetes.NewForConfigOrDie(c.Config()) }
