//go:build linux

package nodes

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// checkServicesAndPolicies puts a Service's backend on each of two nodes, and a client too. They may be the same node.
func (c cluster) checkServicesAndPolicies(first, second string) {
	c.T.Helper()
	backend := func(name, node string) string {
		return fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s, labels: {app: server}}, spec: %s}",
			name, podSpec("serve", "ports: [{name: http, containerPort: 8080}]", on(node)))
	}
	// A kernel may lack what an SCTP Service needs, which must cost no other Service.
	c.ApplyFlow("{apiVersion: v1, kind: Service, metadata: {name: signalling}, spec: {selector: {app: server}, ports: [{port: 2905, protocol: SCTP}]}}",
		"{apiVersion: v1, kind: Service, metadata: {name: sticky}, spec: {type: NodePort, sessionAffinity: ClientIP, selector: {app: server}, ports: [{port: 8080, nodePort: 30080}]}}",
		service("server"), backend("one", first), backend("two", second), pod("friend", "", on(first)), pod("stranger", "", on(second)))
	c.AwaitKubectl("", "wait", "pod", "--all", "--for=condition=Ready")
	reachesBoth := func(client string) {
		c.T.Helper()
		for _, name := range []string{"one", "two"} {
			c.AwaitKubectl(name+" hears", inPod(client, "gets", "http://server/")...)
		}
	}
	for _, client := range []string{"friend", "stranger", "one"} {
		reachesBoth(client)
	}
	c.AwaitKubectl("hears", inPod("friend", "get", "http://sticky:8080/")...)
	c.AwaitKubectl("gitVersion", inPod("friend", "get", "https://kubernetes.default/version")...)

	c.ApplyFlow(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: server}, spec: {podSelector: {matchLabels: {app: server}},
		ingress: [{from: [{podSelector: {matchLabels: {app: friend}}}], ports: [{port: http}]}]}}`)
	c.AwaitKubectl("!no answer", inPod("stranger", "gets", "http://server/")...)
	reachesBoth("friend")
	c.ApplyFlow("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: friend}, spec: {podSelector: {matchLabels: {app: friend}}, policyTypes: [Egress]}}")
	c.AwaitKubectl("!no answer", inPod("friend", "gets", "http://server/")...)
	c.Kubectl("delete", "networkpolicy", "--all")
}

// One node has kube-proxy in each mode.
func TestServicesAndPoliciesInBothProxyModes(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	h := net.Connect(rig.NewHost(t))
	lean, full := rig.NewMachine(net.Connect(rig.NewHost(t))), rig.NewMachine(net.Connect(rig.NewHost(t)))
	h.Serve("{links: {addresses: [11.0.1.2]}}")
	c := cluster{h.Create("web")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))

	// This machine has a runtime without iptables, which passes for the appliance's. Its nft answers as on a kernel without NFT_NUMGEN.
	const runtime = " /var/lib/berth-node/programs/runtime-1/"
	lean.Output(lean.Shell("install -D " + h.File("#!/bin/sh\ncase $* in *numgen*) exit 1 ;; esac\n") + runtime + "bin/nft"))
	lean.Output(lean.Shell("printf %s " + lean.RuntimeSum() + " >" + runtime + "archive.sha256"))
	c.Join(lean, "lean")
	c.Join(full, "full")
	c.AwaitNode("lean")
	c.AwaitNode("full")
	c.checkServicesAndPolicies("lean", "full")

	for m, want := range map[*rig.Machine]bool{lean: false, full: true} {
		if tables := m.Output(m.Shell("/run/berth-node/runtime/bin/nft list tables")); strings.Contains(tables, "kube-proxy") != want {
			t.Errorf("a machine has the tables:\n%s", tables)
		}
	}
	c.Await(func() error {
		if !rig.Reaches(h.Namespace, "11.0.2.2:30080") {
			return errors.New("the node port is dead in the iptables mode")
		}
		return nil
	})
	if setting := lean.Output(lean.Shell("cat /proc/sys/net/ipv4/conf/all/route_localnet")); strings.TrimSpace(setting) != "0" {
		t.Errorf("route_localnet is %s", setting)
	}
}
