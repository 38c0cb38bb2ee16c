//go:build linux

package nodes

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/tests/internal/rig"
)

// awaitContainerd waits until a node reports a version that begins in some way.
func (c cluster) awaitContainerd(node, version string) {
	c.T.Helper()
	c.AwaitKubectl("containerd://"+version, "get", "node", node, "-o", "jsonpath={.status.nodeInfo.containerRuntimeVersion}")
}

// checkFileLimit needs a pod on a machine whose agent was started with a low limit.
func checkFileLimit(c cluster, pod string, m *rig.Machine) {
	// The probe raises a low limit by itself, but to one below the hard limit.
	want := strings.TrimSpace(m.Output(m.Shell("ulimit -n 1048576 2>/dev/null; ulimit -Hn")))
	if limits := c.Kubectl(inPod(pod, "read", "/proc/1/limits")...); !regexp.MustCompile(fmt.Sprintf(`open files +%s +%[1]s `, want)).MatchString(limits) {
		c.T.Errorf("want %s open files, but the pod has:\n%s", want, limits)
	}
}

// A slowReader counts what it is given, at about 500 kB a second.
type slowReader struct{ count int }

func (r *slowReader) Write(data []byte) (int, error) {
	r.count += len(data)
	time.Sleep(time.Duration(len(data)) * 2 * time.Microsecond)
	return len(data), nil
}

// checkSlowReader has a command end long before its output is read, so that kubectl's pings follow the end.
// The output fits into the buffers behind the kubelet, which would lose the end of more.
func checkSlowReader(c cluster, pod string) {
	const size = 4_000_000
	cmd, output, complaints := c.KubectlCommand(inPod(pod, "zeros", strconv.Itoa(size))...), new(slowReader), new(strings.Builder)
	cmd.Stdout, cmd.Stderr = output, complaints
	c.Start(cmd)
	if err := cmd.Wait(); err != nil || output.count != size {
		c.T.Errorf("a slow reader gets %d of %d bytes (%v): %s", output.count, size, err, complaints)
	}
}

// checkProxies needs a pod on a node, with a Service of the same name.
func checkProxies(c cluster, server core.Pod) {
	node := "/api/v1/nodes/" + server.Spec.NodeName
	for path, want := range map[string]string{
		node + "/proxy/metrics/cadvisor":                                    `name="` + strings.TrimPrefix(server.Status.ContainerStatuses[0].ContainerID, "containerd://"),
		node + ":10250/proxy/pods":                                          string(server.UID),
		node + "/proxy/logs/berth-node/kubelet.log":                         "Started kubelet",
		"/api/v1/namespaces/default/pods/" + server.Name + ":8080/proxy/":   "server hears",
		"/api/v1/namespaces/default/services/" + server.Name + ":80/proxy/": "server hears",
	} {
		c.AwaitKubectl(want, "get", "--raw", path)
	}
}

// checkProxiesReachOnlyNodes has the cluster's admin give a pod the address of a server on the appliance.
func checkProxiesReachOnlyNodes(c cluster) {
	listener := c.Listen("11.0.1.2:5001")
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			c.T.Error("the apiserver has reached a server that is on no node")
			_ = conn.Close()
		}
	}()
	c.ApplyFlow(pod("stray", "", "schedulerName: none"))
	c.Kubectl("patch", "pod", "stray", "--subresource=status", "--type=merge", "-p", `{"status": {"podIP": "11.0.1.2", "podIPs": [{"ip": "11.0.1.2"}]}}`)
	c.AwaitKubectl("!neither a node of this cluster nor a pod on one", "get", "--raw", "/api/v1/namespaces/default/pods/stray:5001/proxy/")
	c.Kubectl("delete", "pod", "stray")
}
