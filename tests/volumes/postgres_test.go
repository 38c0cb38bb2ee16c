//go:build linux

package volumes

import (
	"path/filepath"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// Most of its time goes to the two waits until a node counts as lost. The second appliance is tried during the first of them.
func TestPostgres(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	a := w.appliance(rig.NewHost(t))
	a.Serve(a.config())
	c := a.Create("web")
	loadImage(c)
	nodes, machines := map[string]*node{}, map[string]*rig.Machine{}
	join := func(c *rig.Cluster, name string) {
		nodes[name] = w.join(c, name)
		machines[name] = nodes[name].Machine
	}
	join(c, "one")
	db := startDatabase(c, "db", "")
	db.awaitNext(machines)
	join(c, "two")
	db.Output(db.client("pgbench", "--initialize", "--quiet"))
	c.AwaitNode("two")
	moved := func(from *node) {
		t.Helper()
		if db.awaitNext(machines); db.machine == from.Machine {
			t.Fatalf("the pod is on node %s again", from.name)
		}
	}

	t.Log("its node is drained")
	drained := db.startLoad("drained")
	c.Kubectl("drain", "one")
	moved(nodes["one"])
	db.checkKept(drained)
	c.Kubectl("uncordon", "one")

	t.Log("a backup is taken under writes, and then its node is killed")
	killed, backup := db.startLoad("killed"), filepath.Join(t.TempDir(), "backup")
	backedUp := db.committed(killed)
	a.Berth("cluster", "backup", "web", "--to", backup)
	db.awaitCommits(killed)
	nodes["two"].cutPower()

	t.Log("the backup restores on a second appliance")
	other := w.appliance(rig.NewHost(t))
	second := other.Serve(other.config())
	other.Berth("cluster", "restore", "web", "--from", backup, "--wait")
	restored := *db
	restored.Cluster = other.Reach("web")
	loadImage(restored.Cluster)
	join(restored.Cluster, "elsewhere")
	restored.awaitNext(machines)
	restored.checkKept(drained)
	if got := restored.committed(killed); got < backedUp {
		t.Errorf("the backup has %d of the %d transactions from before it", got, backedUp)
	}
	nodes["elsewhere"].cutPower()
	second.Stop()

	t.Log("the pod of the killed node has moved")
	moved(nodes["two"])
	db.checkKept(killed)

	t.Log("its node is cut off, and comes back while its old pod still waits to write")
	join(c, "three")
	c.AwaitNode("three")
	cut := db.startLoad("cut")
	nodes["one"].plug(false)
	moved(nodes["one"])
	after := db.startLoad("after")
	select {
	case <-cut.ended:
		t.Error("the old pod has ended while its node was cut off")
	default:
	}
	nodes["one"].plug(true)
	db.checkKept(cut)
	db.awaitCommits(after)

	t.Log("the old pod has left no trace on the disk")
	c.Unmounted("db", func() { a.CheckFileSystem(a.onlyDisk()) })
	db.awaitNext(machines)
	db.checkKept(drained, killed, cut, after)
}
