//go:build linux

package nodes

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// One machine, on two networks and with a firewall of its own.
func TestPodNetworkOfOwnMachine(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	h, m, lab := net.Connect(rig.NewHost(t)), rig.NewMachine(net.Connect(rig.NewHost(t))), rig.NewHost(t)
	m.Cable("lab", "192.168.8.1/24", lab, "192.168.8.2/24")
	lab.RouteVia("192.168.8.1")
	net.Output(net.Command("ip", "route", "add", "192.168.8.0/24", "via", "11.0.2.2"))
	h.Listen(":8000")
	h.Serve("{links: {addresses: [11.0.1.2]}}")
	c := cluster{h.Create("web")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	awaitBlocked := func() {
		t.Helper()
		c.AwaitClaim("not ready because of ufw", func(claim api.NodeClaim) bool {
			return !claim.Status.Ready && strings.Contains(claim.Status.Message, "ufw route allow from 10.42.0.0/16")
		})
	}

	t.Log("a firewall that drops pods' packets is named, and the node waits")
	m.Output(m.Shell("iptables -N ufw-before-forward && iptables -P FORWARD DROP"))
	agent := c.Join(m, "desk")
	awaitBlocked()
	m.Output(m.Shell("iptables -P FORWARD ACCEPT"))
	c.AwaitNode("desk")

	t.Log("a policy holds from a pod's first packet, and what it allows works from the first")
	c.ApplyFlow(service("server"), pod("server", "ports: [{name: http, containerPort: 8080, hostPort: 8081}]", ""),
		`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: server}, spec: {podSelector: {matchLabels: {app: server}},
			ingress: [{from: [{podSelector: {matchExpressions: [{key: run, operator: In, values: [friend, jailed]}]}}, {ipBlock: {cidr: 192.168.8.0/24}}], ports: [{port: http}]}]}}`,
		"{apiVersion: v1, kind: Service, metadata: {name: outside}, spec: {type: NodePort, selector: {app: server}, ports: [{port: 8080, nodePort: 30080}], externalTrafficPolicy: Local}}")
	c.AwaitPod("server", nil)
	c.AwaitKubectl("server hears", inPod("server", "get", "http://server.default/")...)
	c.ApplyFlow("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: jailed}, spec: {podSelector: {matchLabels: {run: jailed}}, policyTypes: [Egress]}}")
	outcomes := map[string]string{"friend": "server hears", "stranger": "timeout", "jailed": "timeout"}
	for name := range outcomes {
		c.Kubectl("run", name, "--image="+image, "--restart=Never", "--", "get", "http://server/")
	}

	t.Log("the machine routes for its pods, and for nobody else")
	if !rig.Reaches(m.Namespace, "11.0.1.2:8000") {
		t.Error("the machine itself does not reach the internet")
	}
	if toPod, across := rig.Reaches(lab.Namespace, "192.168.8.1:30080") && rig.Reaches(lab.Namespace, "192.168.8.1:8081"), rig.Reaches(lab.Namespace, "11.0.1.2:8000"); !toPod || across {
		t.Errorf("the machine's other network reaches a node port and a host port: %t, and the internet: %t", toPod, across)
	}
	for name, want := range outcomes {
		c.AwaitKubectl(want, "logs", name)
	}

	t.Log("Services come back after a flush")
	m.Output(m.Shell("/run/berth-node/runtime/bin/nft flush ruleset"))
	c.Await(func() error {
		if !rig.Reaches(lab.Namespace, "192.168.8.1:30080") {
			return errors.New("the node port stays dead")
		}
		return nil
	})

	t.Log("a firewall that is turned on later takes the node's readiness")
	m.Output(m.Shell("iptables -N ufw-before-forward && iptables -P FORWARD DROP"))
	awaitBlocked()

	h.Berth("node", "delete", "desk", "--wait")
	rig.Check(t, <-agent.Ended)
	if settings := m.Output(m.Shell("cat /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf/lab/forwarding")); fmt.Sprint(strings.Fields(settings)) != "[0 0]" {
		t.Errorf("the machine is left with forwarding at %q", settings)
	}
}
