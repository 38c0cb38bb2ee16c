//go:build linux && vm

package nodes

import (
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestRentedNodeRejoins(t *testing.T) {
	h := rig.NewInternet(t).Connect(rig.NewHost(t))
	d := h.Serve("")
	h.ShowGuests()
	h.Berth("market", "up", "--wait")
	c := cluster{h.Create("web")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	c.ApplyFlow(deployment("server", 1, ""))
	node := c.AwaitNode(c.awaitBooted("").Name)
	server := c.AwaitPod("server", nil).Name
	c.Kubectl(inPod(server, "write", "/note", "written")...)

	t.Log("after a stop and a start, the same container runs")
	d.Stop()
	d = h.Serve("")
	c.AwaitKubectl("written", inPod(server, "read", "/note")...)

	t.Log("after every process was killed, the node boots and runs the same pod")
	d.Kill()
	rig.Check(t, d.Group().Remove())
	h.Serve("")
	h.ShowGuests()
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.Run(c.KubectlCommand("describe", "pod", server)), c.Run(c.KubectlCommand("logs", server)))
		}
	})
	// Under emulation, the boot and the pod's start may each need a Patience.
	c.AwaitKubectl("", "logs", server)
	c.AwaitKubectl("", inPod(server, "write", "/note", "again")...)
	if again := c.AwaitNode(node.Name); again.UID != node.UID || len(c.Claims()) != 1 {
		t.Errorf("the node was replaced:\n%s", h.Berth("node", "list"))
	}
}
