//go:build linux && vm

package nodes

import (
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// No step here is tried twice, so a certificate that ends for a moment fails the test.
func TestFaultShortCertificates(t *testing.T) {
	net := rig.NewInternet(t)
	h, m := net.Connect(rig.NewHost(t)), rig.NewMachine(net.BehindNAT())
	h.Serve("{links: {addresses: [11.0.1.2]}, certificates: {lifetime: 3m}}")
	c := cluster{h.Create("web")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	c.Join(m, "desk")
	c.AwaitNode("desk")
	c.ApplyFlow(pod("server", "", ""))
	c.AwaitPod("server", nil)
	c.AwaitKubectl("serving", "logs", "server")
	readySince := func() string {
		return c.Kubectl("get", "node", "desk", "-o", `jsonpath={.status.conditions[?(@.type=="Ready")].lastTransitionTime}`)
	}
	since, serials := readySince(), map[string]bool{}
	for began := time.Now(); time.Since(began) < 10*time.Minute; time.Sleep(10 * time.Second) {
		var leaf pki.Pair
		rig.Check(t, leaf.UnmarshalText([]byte(m.Output(m.Shell("cat /run/berth-node/client.pem")))))
		if serials[pki.Serial(leaf.Cert)] = true; time.Until(leaf.Cert.NotAfter) < 30*time.Second {
			t.Errorf("the node's certificate ends at %s", leaf.Cert.NotAfter)
		}
		c.Kubectl(inPod("server", "get", "https://kubernetes.default/version")...)
	}
	c.ApplyFlow(deployment("late", 1, ""))
	c.AwaitPod("late", nil)
	if now := readySince(); now != since || len(serials) < 4 {
		t.Errorf("the node has had %d certificates, and is ready since %s, want %s", len(serials), now, since)
	}
	if log := h.Berth("cluster", "logs", "web"); strings.Contains(log, "certificate has expired") {
		t.Errorf("the apiserver has met an expired certificate:\n%s", log)
	}
}
