//go:build vm

package boot_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
)

// neighbours returns the machine's router, and a native machine behind that which can be a node.
func (m *machine) neighbours(t *testing.T) (router *rig.Host, desk *rig.Machine) {
	router, desk = rig.NewHost(t), rig.NewMachine(rig.NewHost(t))
	var err error
	router.Namespace, err = netns.OfProcess(os.Getpid())
	rig.Check(t, err)
	t.Cleanup(router.Close)
	rig.Check(t, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	subnet := fmt.Sprint("192.168.", m.number)
	router.Cable(fmt.Sprint("desk", m.number), subnet+".1/24", desk.Host, subnet+".2/24")
	desk.RouteVia(subnet + ".1")
	return router, desk
}

// The node lives through the cuts.
func TestVolumeOutlivesPowerCuts(t *testing.T) {
	m := newMachine(t, 14)
	router, desk := m.neighbours(t)
	m.serveDHCP(t)
	m.flash(t, "disk")
	m.cidata(t, "seed", m.userData(t, "store", "ntp: {enabled: false}\nberth:\n  clusters: [{name: web}]\n"+slowStart))
	hardware := []string{m.drive("disk", "virtio-blk-pci"), m.drive("seed", "virtio-blk-pci")}
	m.powerOn(t, hardware...)
	m.awaitSSH(t)
	c := &rig.Cluster{Host: router, Name: "web", Kubeconfig: m.kubeconfig(t, "web")}
	router.Remote = m.write(t, "admin.kubeconfig", m.ssh("kubeconfig").must(t))
	c.Berth("cluster", "load-image", "web", c.ProbeImage(rig.StatefulImage))
	c.Join(desk, "desk")
	c.AwaitNode("desk")
	lines := c.StartLines()
	lines.AwaitNext()
	lines.AwaitMore(desk)

	for range 2 {
		m.cutPower()
		t.Logf("the power is cut at %d lines", lines.SyncedOn(desk))
		m.powerOn(t, hardware...)
		m.expect(t, "Cluster +web +Ready")
		lines.AwaitMore(desk)
		lines.CheckUndisturbed()
	}
	c.Unmounted("lines", func() { lines.SyncedOn(desk) })
	lines.AwaitNext()

	const dataPartition = 7
	var volume string
	c.Unmounted("lines", func() {
		status := c.Object("web").Status
		volume = fmt.Sprintf("/lib/berth/volumes/%s/%s/disk.img", status.Instance, status.Volumes[0].Name)
	})
	m.ssh("system poweroff").must(t)
	m.awaitOff(t)
	run("", "debugfs", "-R", "dump "+volume+" "+m.path("volume"), fmt.Sprint(m.path("disk"), "?offset=", offset(t, m.path("disk"), dataPartition))).must(t)
	router.CheckFileSystem(m.path("volume"))
}
