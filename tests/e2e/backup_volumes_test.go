//go:build linux

package e2e

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// anyChunk matches the name of a chunk, and not that of a list or of a file that is being written.
const anyChunk = "[0-9a-f][0-9a-f]*"

// diskOf returns the file of a cluster's volume.
func diskOf(d *rig.Daemon, cluster, volume string) string {
	return filepath.Join(d.State, "volumes", d.Object(cluster).Status.Instance, volume, "disk.img")
}

// scribble writes random bytes into a disk, as its node would.
func scribble(t testing.TB, disk string, offset int64, size int) {
	t.Helper()
	file, err := os.OpenFile(disk, os.O_WRONLY, 0)
	rig.Check(t, err)
	_, err = io.CopyN(io.NewOffsetWriter(file, offset), rand.Reader, int64(size))
	rig.Check(t, errors.Join(err, file.Close()))
}

func sumOf(t testing.TB, path string) [sha256.Size]byte {
	t.Helper()
	return sha256.Sum256(readAll(t, path))
}

// awaitVolumes waits until a cluster's status has so many volumes, all of them whole, and all kept or none.
func awaitVolumes(d *rig.Daemon, cluster string, count int, kept bool) {
	d.T.Helper()
	rig.Eventually(d.T, func() error {
		all := d.Object(cluster).Status.Volumes
		if len(all) != count || slices.ContainsFunc(all, func(v api.ClusterVolume) bool { return v.Kept != kept || v.Problem != "" }) {
			return fmt.Errorf("the volumes are %#v", all)
		}
		return nil
	})
}

// awaitSchedule returns the outcome of a schedule for a cluster, once that is as wanted.
func awaitSchedule(d *rig.Daemon, cluster, schedule string, ok func(api.ScheduleStatus) bool) (found api.ScheduleStatus) {
	d.T.Helper()
	rig.Eventually(d.T, func() error {
		if found = d.Object(cluster).Status.Backups.Schedules[schedule]; !ok(found) {
			return fmt.Errorf("schedule %s has %+v", schedule, found)
		}
		return nil
	})
	return found
}

// awaitBackups returns the outcomes of a schedule's next good backups. The first may have begun before the call.
func awaitBackups(d *rig.Daemon, cluster, schedule string, count int) (seen []api.ScheduleStatus) {
	d.T.Helper()
	for last := d.Object(cluster).Status.Backups.Schedules[schedule]; len(seen) < count; seen = append(seen, last) {
		last = awaitSchedule(d, cluster, schedule, func(s api.ScheduleStatus) bool { return s.Location != last.Location && s.Problem == "" })
	}
	return seen
}

func TestBackupsHaveVolumes(t *testing.T) {
	d, key, dir := serve(t, ""), newAgeKey(t), t.TempDir()
	identity, recipient := d.File(key.String()), key.Recipient().String()
	early, whole, partial := filepath.Join(dir, "early"), filepath.Join(dir, "whole"), filepath.Join(dir, "partial")
	refused := func(on *rig.Daemon, name, file string, words ...string) {
		t.Helper()
		on.Fails(on.Command(rig.Binary(), "cluster", "restore", name, "--from", file, "--identity", identity), words...)
	}
	web := d.Create("web")
	d.Berth("cluster", "backup", "web", "--to", early)
	const claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s}, spec: {accessModes: [ReadWriteOnce], volumeMode: %s, resources: {requests: {storage: %s}}}}"
	web.ApplyFlow(fmt.Sprintf(claim, "data", "Filesystem", "64Mi"), fmt.Sprintf(claim, "vast", "Block", "20Gi"))
	volumeOf := func(claim string) string {
		web.AwaitKubectl("Bound", "get", "pvc", claim)
		return web.Kubectl("get", "pvc", claim, "-o", "jsonpath={.spec.volumeName}")
	}
	data, vast := volumeOf("data"), volumeOf("vast")
	scribble(t, diskOf(d, "web", data), 40<<20, 3<<20)
	scribble(t, diskOf(d, "web", vast), 20<<30-100, 100)
	first := sumOf(t, diskOf(d, "web", data))

	t.Log("one file has the volumes, without their holes")
	d.Berth("cluster", "backup", "web", "--to", whole, "--recipient", recipient)
	plain := d.Berth("cluster", "backup", "web", "--to", "-")
	if !strings.HasPrefix(plain, "berth-backup 2\n") || len(plain) < 3<<20 || len(plain) > 4<<20 || !bytes.HasPrefix(readAll(t, early), []byte("berth-backup 1\n")) {
		t.Errorf("the backup begins with %.15q and has %d bytes, or the one without volumes has a new format", plain, len(plain))
	}

	t.Log("a schedule sends only what has changed, and removes what no backup needs")
	d.Berth("config", "apply", d.File(fmt.Sprintf("backups: [{name: often, every: 1s, keep: 2, recipients: [%s], directory: %q}]", recipient, dir)))
	folder := filepath.Join(filepath.Dir(awaitBackups(d, "web", "often", 1)[0].Location), "often.chunks")
	chunks := func() map[string]uint64 {
		paths, _ := filepath.Glob(filepath.Join(folder, anyChunk))
		inodes := map[string]uint64{}
		for _, path := range paths {
			var stat syscall.Stat_t
			rig.Check(t, syscall.Stat(path, &stat))
			inodes[path] = stat.Ino
			if !bytes.HasPrefix(readAll(t, path), []byte("age-encryption.org/")) {
				t.Errorf("%s is not encrypted", path)
			}
		}
		return inodes
	}
	before := chunks()
	scribble(t, diskOf(d, "web", data), 41<<20, 10)
	second := sumOf(t, diskOf(d, "web", data))
	awaitBackups(d, "web", "often", 3)
	after, sent := chunks(), []string{}
	for path, inode := range after {
		if before[path] != inode {
			sent = append(sent, path)
		}
	}
	if len(sent) != 1 || len(after) != len(before) {
		t.Fatalf("there were %d chunks and are %d, of which %d are new", len(before), len(after), len(sent))
	}

	t.Log("no backup is taken while a volume is missing, unless the volumes are left out")
	gone := filepath.Dir(diskOf(d, "web", vast))
	rig.Check(t, os.Rename(gone, gone+".away"))
	scheduled := awaitSchedule(d, "web", "often", func(s api.ScheduleStatus) bool { return strings.Contains(s.Problem, "not on this appliance") }).Location
	d.Berth("config", "apply", d.File("backups: []"))
	awaitSchedule(d, "web", "often", func(s api.ScheduleStatus) bool { return s == api.ScheduleStatus{} })
	d.BerthFails("cluster backup web --to -", vast, "--without-volumes")
	d.Berth("cluster", "backup", "web", "--to", partial, "--without-volumes")
	rig.Check(t, os.Rename(gone+".away", gone))

	t.Log("a second appliance refuses what is not whole or does not fit, and keeps nothing of it, also after a crash")
	other := rig.NewHost(t).Serve("volumes: {limit: 1Gi}")
	refused(other, "moved", whole, "volumes.limit")
	other.Berth("config", "apply", other.File("volumes: {limit: 30Gi}"))
	refused(other, "moved", d.File(plain[:len(plain)-1]), "cut or changed")
	rig.Check(t, os.Rename(sent[0], sent[0]+".away"))
	refused(other, "moved", scheduled, sent[0]+" is missing")
	rig.Check(t, os.Rename(sent[0]+".away", sent[0]))
	other = crashRestore(other, d.File(plain), "LOCK backed_up")
	hasOnly(other, 0)
	if left, _ := os.ReadDir(filepath.Join(other.State, "volumes")); len(left) > 0 {
		t.Errorf("the restores have left %v", left)
	}

	t.Log("it restores the schedule's backup, with the holes")
	other.Berth("cluster", "restore", "moved", "--from", scheduled, "--identity", identity, "--wait")
	awaitVolumes(other, "moved", 2, false)
	var stat syscall.Stat_t
	if rig.Check(t, syscall.Stat(diskOf(other, "moved", vast), &stat)); sumOf(t, diskOf(other, "moved", data)) != second || stat.Size != 20<<30 || stat.Blocks == 0 || stat.Blocks*512 > 64<<10 {
		t.Errorf("one volume differs, or the other has %d blocks of %d bytes", stat.Blocks, stat.Size)
	}
	other.Stop()

	t.Log("in place, a backup's volumes replace the present ones once the user agrees")
	refused(d, "web", whole, "this replaces these volumes", "default/data", "--yes")
	if sumOf(t, diskOf(d, "web", data)) != second {
		t.Error("a restore that was refused has changed the volume")
	}
	d.Berth("cluster", "restore", "web", "--from", whole, "--identity", identity, "--yes")
	if sumOf(t, diskOf(d, "web", data)) != first {
		t.Error("the volume is not the backup's")
	}

	t.Log("a backup without volumes keeps the present ones, also those that it does not know, and through a crash")
	scribble(t, diskOf(d, "web", data), 41<<20, 10)
	third := sumOf(t, diskOf(d, "web", data))
	d.Berth("cluster", "restore", "web", "--from", partial, "--wait")
	d = crashRestore(d, early, "SELECT FROM instances FOR UPDATE")
	if awaitVolumes(d, "web", 2, true); sumOf(t, diskOf(d, "web", data)) != third {
		t.Error("the volume has changed")
	}
	hasOnly(d, 1)
	if instances, _ := os.ReadDir(filepath.Join(d.State, "volumes")); len(instances) != 1 {
		t.Errorf("the instances %v have volumes", instances)
	}
}
