//go:build linux

package mirror

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestStateSaysWhetherTheDataIsSafe(t *testing.T) {
	const replace = ". Connect a disk, and run `system mirror DISK`."
	for _, c := range []struct {
		second, disks, problem string
		disconnected           bool
	}{
		{second: "in_sync,write_error", disks: "/dev/sda and /dev/sdb"},
		{second: "spare", disks: "/dev/sda and /dev/sdb (20%)", problem: "The data is on one disk only, until /dev/sdb has been filled."},
		{second: "faulty,write_error", disks: "/dev/sda", problem: "The mirror has only /dev/sda, since /dev/sdb has failed" + replace},
		{second: "in_sync", disconnected: true, disks: "/dev/sda", problem: "The mirror has only /dev/sda, since its other disk is missing or out of date" + replace},
	} {
		dir := t.TempDir()
		err := os.WriteFile(filepath.Join(dir, "sync_completed"), []byte("250 / 1000\n"), 0o600)
		for name, flags := range map[string]string{"sda": "in_sync", "sdb": c.second} {
			member, partition := filepath.Join(dir, "dev-"+name+"7"), filepath.Join(dir, name, name+"7")
			err = errors.Join(err, os.Mkdir(member, 0o700), os.MkdirAll(partition, 0o700),
				os.Symlink(partition, member+"/block"), os.WriteFile(member+"/state", []byte(flags+"\n"), 0o600))
		}
		if c.disconnected {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, "sdb")))
		}
		if err != nil {
			t.Fatal(err)
		}
		if got := look(dir); got.String() != c.disks || got.Problem() != c.problem || got.Has("/dev/sdb") != (c.problem == "") {
			t.Errorf("%+v: got %q, %q", c, got, got.Problem())
		}
	}
}
