//go:build linux

package volumes

import (
	"context"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

func leaseEnd(g *rig.Group, of *rig.Daemon) (end time.Time) {
	conn := g.Provider.Database("berth_group_rack")
	defer conn.Close(context.Background())
	rig.Check(of.T, conn.QueryRow(of.T.Context(), `SELECT lease_until FROM appliances WHERE id = $1`, of.Status.Appliance).Scan(&end))
	return end
}

func TestTakeovers(t *testing.T) {
	t.Parallel()
	g, w := rig.NewGroup(t), newWorld(t)
	left, right := w.appliance(g.Hosts[0]), w.appliance(g.Hosts[1])
	apart := right
	right.volumesDir = left.volumesDir
	first := left.Serve(g.Config(0, "") + left.config())
	second := right.Serve(g.Config(1, "maxClusters: 0") + right.config())
	viaFirst, viaSecond := first.Create("web"), second.Reach("web")
	instance := first.Object("web").Status.Instance
	loadImage(viaFirst)
	writer, lines := w.join(viaFirst, "one"), viaFirst.StartLines()
	lines.AwaitNext()

	// takeOver leaves the old daemon and the old node alive throughout. Nothing but they could write before the next node joins.
	takeOver := func(from, to *rig.Daemon, c *rig.Cluster, next string, harm, heal func()) {
		lines.AwaitMore(writer.Machine)
		harm()
		to.AwaitTakeover(c)
		end, synced := leaseEnd(g, from), lines.SyncedOn(writer.Machine)
		heal()
		from.AwaitNoMembers(instance)
		loadImage(c)
		disk, err := os.Stat(left.onlyDisk())
		if rig.Check(t, err); !disk.ModTime().Before(end) {
			t.Errorf("the disk was written at %s, and the lease ended at %s", disk.ModTime(), end)
		}
		successor := w.join(c, next)
		lines.Cluster = c
		lines.AwaitNext()
		lines.AwaitMore(successor.Machine)
		// The answer to one sync may have been on its way.
		if now := lines.SyncedOn(writer.Machine); now > synced+1 {
			t.Errorf("the old node had synced %d lines at the takeover, and now has %d", synced, now)
		}
		writer.cutPower()
		writer = successor
	}
	t.Log("an appliance is cut off from the database")
	takeOver(first, second, viaSecond, "two", func() { g.Plug(0, false) }, func() { g.Plug(0, true) })
	t.Log("a daemon is frozen, and continues after the takeover")
	takeOver(second, first, viaFirst, "three", func() { second.Signal(syscall.SIGSTOP) }, func() { second.Signal(syscall.SIGCONT) })

	t.Log("on an appliance with a directory of its own, the pod waits and says why")
	second.Stop()
	second = apart.Serve(g.Config(1, "maxClusters: 0") + apart.config())
	first.Kill()
	lines.SyncedOn(writer.Machine)
	writer.cutPower()
	second.AwaitTakeover(viaSecond)
	last := w.join(viaSecond, "four")
	viaSecond.AwaitKubectl("not on this appliance", "describe", "pod", "lines-0")
	rig.Contains(t, second.Berth("cluster", "get", "web", "-o", "json"), "not on this appliance")
	if made := apart.disks(); len(made) > 0 || lines.SyncedOn(last.Machine) > 0 {
		t.Fatalf("the pod has started on an empty volume: %q", made)
	}

	t.Log("it starts once the files are there")
	second.Output(second.Command("mv", left.volumesDir+"/"+instance, apart.volumesDir))
	lines.Cluster = viaSecond
	lines.AwaitNext()
	viaSecond.Unmounted("lines", func() { second.CheckFileSystem(apart.onlyDisk()) })
}
