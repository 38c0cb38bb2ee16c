//go:build linux

// Package volumes breaks the nodes, the daemon and the disk under volumes that are in use, and checks that what was synced is
// kept. Package nodes tests their ordinary use. The test that boots a guest needs the tag vm.
package volumes

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(linkVariable); role != "" {
		runLink(role)
		return
	}
	rig.Main(m)
}

// A world is an internet that knows its cables, so that it can cut them.
type world struct {
	internet *rig.Internet
	cables   int
}

func newWorld(t testing.TB) *world { return &world{internet: rig.NewInternet(t)} }

// An appliance is a host in a world.
type appliance struct {
	*rig.Host
	address, volumesDir string
}

func (w *world) appliance(h *rig.Host) appliance {
	w.cables++
	return appliance{w.internet.Connect(h), fmt.Sprintf("11.0.%d.2", w.cables), h.T.TempDir()}
}

func (a appliance) config() string {
	return fmt.Sprintf("links: {addresses: [%s]}\nvolumes: {dir: %q}\n", a.address, a.volumesDir)
}

// disks returns the files of the appliance's volumes.
func (a appliance) disks() []string {
	disks, err := filepath.Glob(filepath.Join(a.volumesDir, "*", "*", "disk.img"))
	rig.Check(a.T, err)
	return disks
}

func (a appliance) onlyDisk() string {
	a.T.Helper()
	disks := a.disks()
	if len(disks) != 1 {
		a.T.Fatalf("the appliance has the disks %q, want one", disks)
	}
	return disks[0]
}

func loadImage(c *rig.Cluster) {
	c.Berth("cluster", "load-image", c.Name, c.ProbeImage(rig.StatefulImage))
}

// A node is a machine behind NAT.
type node struct {
	rig.Agent
	name string
	// plug raises or lowers its router's uplink, so the machine itself notices nothing.
	plug func(up bool)
}

// join does not wait for the node.
func (w *world) join(c *rig.Cluster, name string) *node {
	w.cables++
	cable := fmt.Sprint("wan", w.cables)
	return &node{c.Join(rig.NewMachine(w.internet.BehindNAT()), name), name, func(up bool) { w.internet.SetLink(cable, up) }}
}

// cutPower leaves the machine no last word, which its dying processes would otherwise have.
func (n *node) cutPower() {
	n.plug(false)
	n.Kill()
}
