//go:build linux

package volumes

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/tests/internal/rig"
)

// A fragileDisk is a file system whose page cache can be lost, as in a power cut.
type fragileDisk struct {
	*rig.Host
	image, dir string
}

func mountFragileDisk(h *rig.Host, dir string) *fragileDisk {
	d := &fragileDisk{h, h.File(""), dir}
	h.Output(h.Command("mke2fs", "-q", "-t", "ext4", "-N", "1024", "-J", "size=4", d.image, "16G"))
	d.mount()
	h.T.Cleanup(func() { rig.Check(h.T, unix.Unmount(dir, unix.MNT_DETACH)) })
	return d
}

func (d *fragileDisk) mount() { d.Output(d.Command("mount", "-o", "loop", d.image, d.dir)) }

// loseCache mounts a copy afterwards, since other mount namespaces keep the old file system alive.
func (d *fragileDisk) loseCache() {
	// These are EXT4_IOC_SHUTDOWN and EXT4_GOING_FLAGS_NOLOGFLUSH.
	const shutdown, withoutFlush = 0x8004587d, 2
	t, old := d.T, d.image
	unsynced, err := os.CreateTemp(d.dir, ".unsynced")
	rig.Check(t, err)
	_, err = unsynced.WriteString("only in the cache")
	rig.Check(t, cmp.Or(err, unix.IoctlSetPointerInt(int(unsynced.Fd()), shutdown, withoutFlush), unsynced.Close()))
	d.image = d.File("")
	d.Output(d.Command("cp", "--sparse=always", old, d.image))
	rig.Check(t, cmp.Or(unix.Unmount(d.dir, unix.MNT_DETACH), os.Remove(old)))
	d.mount()
	if text, _ := os.ReadFile(unsynced.Name()); len(text) > 0 {
		t.Fatalf("%s has outlived the page cache", filepath.Base(unsynced.Name()))
	}
}

func numberFrom(t *testing.T, variable string, otherwise int) int {
	number, err := strconv.Atoi(cmp.Or(os.Getenv(variable), fmt.Sprint(otherwise)))
	rig.Check(t, err)
	return number
}

func TestKillsLoseNoLine(t *testing.T) {
	t.Parallel()
	kills, seed := numberFrom(t, "BERTH_TEST_KILLS", 4), numberFrom(t, "BERTH_TEST_SEED", 1)
	random, w := rand.New(rand.NewPCG(uint64(seed), 0)), newWorld(t)
	a := w.appliance(rig.NewHost(t))
	disk := mountFragileDisk(a.Host, a.volumesDir)
	d := a.Serve(a.config())
	c := a.Create("web")
	loadImage(c)
	n, lines := w.join(c, "desk"), c.StartLines()
	lines.AwaitNext()
	lines.AwaitMore(n.Machine)

	type fault struct {
		victim               string
		daemon, cache, agent bool
	}
	faults := []fault{
		{victim: "the daemon", daemon: true},
		{victim: "the agent", agent: true},
		{victim: "the daemon and its page cache", daemon: true, cache: true},
		{victim: "the daemon, its page cache and the agent", daemon: true, cache: true, agent: true},
	}
	for round := range kills {
		if round%len(faults) == 0 {
			random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
		}
		f := faults[round%len(faults)]
		time.Sleep(time.Duration(random.Int64N(int64(2 * time.Second))))
		began := time.Now()
		if f.daemon {
			d.Kill()
		}
		if f.cache {
			disk.loseCache()
		}
		if f.agent {
			n.Signal("KILL")
			<-n.Ended
		}
		time.Sleep(time.Duration(random.Int64N(int64(time.Second))))
		if f.daemon {
			d = a.Serve(a.config())
		}
		if f.agent {
			n.Agent = n.StartAgent("berth node run")
		}
		lines.AwaitMore(n.Machine)
		t.Logf("kill %d of seed %d hit %s: the writer went on after %.1f s, and has %d lines", round+1, seed, f.victim, time.Since(began).Seconds(), lines.Synced)
		lines.CheckUndisturbed()
	}

	c.Unmounted("lines", func() {
		lines.SyncedOn(n.Machine)
		a.CheckFileSystem(a.onlyDisk())
	})
	lines.AwaitNext()
}
