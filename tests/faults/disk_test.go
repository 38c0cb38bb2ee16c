//go:build linux

package faults

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// fill takes what is free of a file's disk when it begins, and so leaves the reserve that Berth gives up meanwhile.
func fill(file *os.File) {
	var disk unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &disk) != nil {
		return
	}
	for left, step := int64(disk.Bavail)*disk.Bsize, int64(64<<20); step >= 1<<10; {
		if found, err := file.Stat(); err != nil || step > left || unix.Fallocate(int(file.Fd()), 0, found.Size(), step) != nil {
			step /= 4
		} else {
			left -= step
		}
	}
}

// leaves reads a cluster's certificates, which must be whole, and returns when the first ends.
func leaves(t *testing.T, dir string) (end time.Time) {
	t.Helper()
	names, _ := fs.Glob(os.DirFS(dir), "*.pem")
	end = pki.Forever()
	for _, name := range names {
		var pair pki.Pair
		text, err := os.ReadFile(filepath.Join(dir, name))
		rig.Check(t, err)
		rig.Check(t, pair.UnmarshalText(text))
		if pair.Cert.NotAfter.Before(end) {
			end = pair.Cert.NotAfter
		}
	}
	if len(names) < 4 {
		t.Fatalf("the cluster has only the certificates %q", names)
	}
	return end
}

func TestDiskFills(t *testing.T) {
	t.Parallel()
	h, disk := rig.NewHost(t), t.TempDir()
	rig.Check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=1g"))
	t.Cleanup(func() { rig.Check(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	h.State = filepath.Join(disk, "state")
	d := h.Serve("{certificates: {lifetime: 1m}, limits: {startTime: 45s}}")
	demo := d.Create("demo")
	d.Berth("cluster", "create", "doomed")
	d.Berth("cluster", "stop", "doomed", "--wait")
	demo.Kubectl("create", "configmap", "doomed")
	slot, writes := filepath.Join(h.State, "clusters", d.Object("demo").Status.Instance, "slot-a"), demo.StartWriter()
	writes.AwaitMore()
	filler, err := os.Create(filepath.Join(disk, "filler"))
	rig.Check(t, err)
	defer filler.Close()

	t.Log("errors say so, and status and deletions work")
	fill(filler)
	awaitWords(h, "status", "the disk is full")
	rig.Eventually(t, func() error {
		if err := put(t.Context(), configMaps(demo.Config()), "refused", 10); !strings.Contains(fmt.Sprint(err), "the host's disk is full") {
			return fmt.Errorf("a write gives: %w", err)
		}
		return nil
	})
	d.Berth("cluster", "create", "late")
	awaitWords(h, "cluster get late", "the host's disk is full")
	demo.Kubectl("delete", "configmap", "doomed")
	d.Berth("cluster", "delete", "doomed", "--wait")

	t.Log("the reserve is taken too, until the certificates have ended")
	_, stop := flood(1, func(context.Context, int, int) error {
		fill(filler)
		time.Sleep(5 * time.Millisecond)
		return nil
	})
	defer stop()
	rig.Eventually(t, func() error {
		if end := leaves(t, slot); time.Until(end) > 0 {
			return fmt.Errorf("the certificates last until %s", end)
		}
		return nil
	})
	awaitWords(h, "status", "the disk is full")
	rig.Contains(t, strings.ToLower(d.Log()), "no space left")
	stop()

	t.Log("with room, all goes on unaided")
	rig.Check(t, filler.Truncate(0))
	writes.AwaitMore()
	writes.CheckKept()
	d.AwaitReason("late", api.ReasonServing)
	demo.Kubectl("create", "deployment", "web", "--image", "example.org/web")
	demo.Kubectl("wait", "deployment/web", "--for=jsonpath={.status.replicas}=1", "--timeout=3m")
}
