//go:build linux

package qemu

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// allocate makes a file take more of its file system, and leaves its contents alone.
func allocate(t *testing.T, path string, size int64) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	must(t, err)
	must(t, errors.Join(unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size), file.Close()))
}

func TestTheLargestGuestGivesWayToAFullDisk(t *testing.T) {
	s := withBootSector(t, sayOK)
	must(t, unix.Mount("tmpfs", s.Dir, "tmpfs", 0, "size=100m"))
	t.Cleanup(func() { must(t, unix.Unmount(s.Dir, unix.MNT_DETACH)) })
	d := s.configured(t)
	must(t, errors.Join(d.Start(t.Context(), small("modest")), d.Start(t.Context(), small("greedy")), d.CheckSpace()))

	other := filepath.Join(s.Dir, "other")
	allocate(t, other, 95<<20)
	if err := d.CheckSpace(); err == nil || !strings.Contains(err.Error(), "needs 20") {
		t.Errorf("on a full disk: %v", err)
	}
	for _, g := range d.all() {
		g.evictIfLargest(func(cause error) { t.Errorf("guest %s did not fill the disk, and %v", g.id, cause) })
	}
	must(t, os.Remove(other))

	allocate(t, d.find("modest").file(diskFile), 20<<20)
	allocate(t, d.find("greedy").file(diskFile), 75<<20)
	if end := d.await(t, "greedy", ended).End; end.Reason != Exited || !strings.Contains(end.Detail, "its own was the largest") {
		t.Errorf("the end is %+v", end)
	}
	eventually(t, "free space", func() bool { return d.CheckSpace() == nil })
	if status, _ := d.Get("modest"); status.End != nil {
		t.Errorf("the smaller guest ended too: %+v", status.End)
	}
}
