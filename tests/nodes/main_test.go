//go:build linux

// Package nodes gives clusters of the built binary real nodes. The tests that boot guests need the tag vm.
package nodes

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"testing"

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

// transfer has a pod fetch 10 MiB from a Service, by its name.
func (c cluster) transfer(from, service string) {
	c.T.Helper()
	const size = 10 << 20
	want := fmt.Sprintf("%d %x", size, sha256.Sum256(bytes.Repeat([]byte("0123456789abcdef"), size/16)))
	c.AwaitKubectl(want, inPod(from, "get", fmt.Sprintf("http://%s/bytes/%d", service, size))...)
}
