//go:build linux

// Package nodes gives clusters of the built binary real nodes. The tests that boot guests need the tag vm.
package nodes

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const image = "berth.test/probe:1"

// A cluster has the helpers that these tests share.
type cluster struct{ *rig.Cluster }

func (c cluster) admin(args ...string) string {
	c.T.Helper()
	return c.Output(c.Command(rig.Program("kubectl"), append([]string{"--kubeconfig", filepath.Join(c.State, "admin.kubeconfig")}, args...)...))
}

func (c cluster) claims() []api.NodeClaim {
	c.T.Helper()
	var list api.NodeClaimList
	rig.Check(c.T, json.Unmarshal([]byte(c.Berth("node", "list", c.Name, "-o", "json")), &list))
	return list.Items
}

// await asks less and less often, since each look takes the processor from the nodes.
func (c cluster) await(look func() error) {
	c.T.Helper()
	began := time.Now()
	rig.Eventually(c.T, func() error {
		time.Sleep(min(time.Since(began)/4, 2*time.Second))
		return look()
	})
}

// awaitClaim returns the first claim that look is content with.
func (c cluster) awaitClaim(what string, look func(api.NodeClaim) bool) (found api.NodeClaim) {
	c.T.Helper()
	c.await(func() error {
		claims := c.claims()
		at := slices.IndexFunc(claims, look)
		if at < 0 {
			return fmt.Errorf("no claim is %s:\n%s", what, c.Berth("cluster", "get", c.Name))
		}
		found = claims[at]
		return nil
	})
	return found
}

func (c cluster) awaitReady(name string) api.NodeClaim {
	c.T.Helper()
	return c.awaitClaim(name+" and ready", func(claim api.NodeClaim) bool { return claim.Name == name && claim.Status.Ready && claim.Status.LinkUp })
}

// awaitCondition waits for a reason, and for some words in the message.
func (c cluster) awaitCondition(kind, reason, words string) {
	c.T.Helper()
	c.await(func() error {
		if got := c.Object(c.Name).Condition(kind); got.Reason != reason || !strings.Contains(got.Message, words) {
			return fmt.Errorf("%s is %s (%s), want %s (%s)", kind, got.Reason, got.Message, reason, words)
		}
		return nil
	})
}

// awaitPod returns a running pod with a label app that look is content with.
func (c cluster) awaitPod(app string, look func(core.Pod) bool) (found core.Pod) {
	c.T.Helper()
	c.await(func() error {
		var list core.PodList
		rig.Check(c.T, json.Unmarshal([]byte(c.Kubectl("get", "pods", "-l", "app="+app, "-o", "json")), &list))
		for _, pod := range list.Items {
			if found = pod; pod.Status.Phase == core.PodRunning && pod.DeletionTimestamp == nil && (look == nil || look(pod)) {
				return nil
			}
		}
		return fmt.Errorf("no such pod of %s runs:\n%s%s", app, c.Kubectl("get", "events"), c.Berth("cluster", "get", c.Name))
	})
	return found
}

// eventually repeats kubectl until it succeeds with some words, or with a ! before them fails with them.
func (c cluster) eventually(words string, args ...string) {
	c.T.Helper()
	words, fails := strings.CutPrefix(words, "!")
	c.await(func() error {
		if got := c.Run(c.KubectlCommand(args...)); (got.Code != 0) != fails || !strings.Contains(got.Stdout+got.Stderr, words) {
			return fmt.Errorf("kubectl %v gives %+v, want %q", args, got, words)
		}
		return nil
	})
}

func inPod(pod string, args ...string) []string {
	return append([]string{"exec", pod, "--", "/program"}, args...)
}

// podSpec returns one that runs the probe, with more fields in YAML's flow style.
func podSpec(role, inContainer, inPod string) string {
	return fmt.Sprintf("{containers: [{name: probe, image: %q, args: [%s], %s}], %s}", image, role, inContainer, inPod)
}

func pod(name, inContainer, inPod string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s, labels: {app: %[1]s}}, spec: %s}", name, podSpec("serve", inContainer, inPod))
}

func deployment(name string, replicas int, inContainer string) string {
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: %s}, spec: {replicas: %d, selector: {matchLabels: {app: %[1]s}},
		template: {metadata: {labels: {app: %[1]s}}, spec: %[3]s}}}`, name, replicas, podSpec("serve", inContainer, ""))
}

func job(name string) string {
	return fmt.Sprintf("{apiVersion: batch/v1, kind: Job, metadata: {name: %s}, spec: {template: {metadata: {labels: {app: %[1]s}}, spec: %s}}}",
		name, podSpec("job", "", "restartPolicy: Never"))
}

func service(name string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {selector: {app: %[1]s}, ports: [{name: http, port: 80, targetPort: 8080}, {name: tls, port: 443, targetPort: 8443}]}}", name)
}

func on(node string) string { return "nodeSelector: {kubernetes.io/hostname: " + node + "}," }

// apply takes manifests in YAML's flow style, which kubectl would take for JSON without the line before them.
func (c cluster) apply(manifests ...string) {
	c.T.Helper()
	c.Apply(strings.ReplaceAll("---\n"+strings.Join(manifests, "\n---\n# next\n"), "\t", " "))
}

// transfer has a pod fetch 10 MiB from a Service, by its name.
func (c cluster) transfer(from, service string) {
	c.T.Helper()
	const size = 10 << 20
	want := fmt.Sprintf("%d %x", size, sha256.Sum256(bytes.Repeat([]byte("0123456789abcdef"), size/16)))
	c.eventually(want, inPod(from, "get", fmt.Sprintf("http://%s/bytes/%d", service, size))...)
}
