//go:build linux

package rig

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/appliance/api"
)

// Join starts an agent on a machine, as a node of that name. It does not wait for the node.
func (c *Cluster) Join(m *Machine, name string) Agent {
	c.T.Helper()
	return m.StartAgent(strings.TrimSpace(c.Berth("node", "token", c.Name, "--name", name)))
}

// Claims returns the claims of the cluster's nodes.
func (c *Cluster) Claims() []api.NodeClaim {
	c.T.Helper()
	var list api.NodeClaimList
	Check(c.T, json.Unmarshal([]byte(c.Berth("node", "list", c.Name, "-o", "json")), &list))
	return list.Items
}

// Await asks less and less often, since each look takes the processor from the nodes.
func (c *Cluster) Await(look func() error) {
	c.T.Helper()
	began := time.Now()
	Eventually(c.T, func() error {
		time.Sleep(min(time.Since(began)/4, 2*time.Second))
		return look()
	})
}

// AwaitClaim returns the first claim that look is content with.
func (c *Cluster) AwaitClaim(what string, look func(api.NodeClaim) bool) (found api.NodeClaim) {
	c.T.Helper()
	c.Await(func() error {
		claims := c.Claims()
		at := slices.IndexFunc(claims, look)
		if at < 0 {
			return fmt.Errorf("no claim is %s:\n%s", what, c.Berth("cluster", "get", c.Name))
		}
		found = claims[at]
		return nil
	})
	return found
}

// AwaitNode waits until a node is Ready, with its link up.
func (c *Cluster) AwaitNode(name string) api.NodeClaim {
	c.T.Helper()
	return c.AwaitClaim(name+" and ready", func(claim api.NodeClaim) bool { return claim.Name == name && claim.Status.Ready && claim.Status.LinkUp })
}

// AwaitCondition waits for a reason, and for some words in the message.
func (c *Cluster) AwaitCondition(kind, reason, words string) {
	c.T.Helper()
	c.Await(func() error {
		if got := c.Object(c.Name).Condition(kind); got.Reason != reason || !strings.Contains(got.Message, words) {
			return fmt.Errorf("%s is %s (%s), want %s (%s)", kind, got.Reason, got.Message, reason, words)
		}
		return nil
	})
}

// AwaitPod returns a running pod with a label app that look is content with.
func (c *Cluster) AwaitPod(app string, look func(core.Pod) bool) (found core.Pod) {
	c.T.Helper()
	c.Await(func() error {
		var list core.PodList
		Check(c.T, json.Unmarshal([]byte(c.Kubectl("get", "pods", "-l", "app="+app, "-o", "json")), &list))
		for _, pod := range list.Items {
			if found = pod; pod.Status.Phase == core.PodRunning && pod.DeletionTimestamp == nil && (look == nil || look(pod)) {
				return nil
			}
		}
		return fmt.Errorf("no such pod of %s runs:\n%s%s", app, c.Kubectl("get", "events"), c.Berth("cluster", "get", c.Name))
	})
	return found
}

// AwaitKubectl repeats kubectl until it succeeds with some words, or with a ! before them fails with them.
func (c *Cluster) AwaitKubectl(words string, args ...string) {
	c.T.Helper()
	words, fails := strings.CutPrefix(words, "!")
	c.Await(func() error {
		if got := c.Run(c.KubectlCommand(args...)); (got.Code != 0) != fails || !strings.Contains(got.Stdout+got.Stderr, words) {
			return fmt.Errorf("kubectl %v gives %+v, want %q", args, got, words)
		}
		return nil
	})
}

// ApplyFlow takes manifests in YAML's flow style, which kubectl would take for JSON without the line before them.
func (c *Cluster) ApplyFlow(manifests ...string) {
	c.T.Helper()
	c.Apply(strings.ReplaceAll("---\n"+strings.Join(manifests, "\n---\n# next\n"), "\t", " "))
}
