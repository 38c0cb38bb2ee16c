//go:build linux

package rig

import (
	"os/exec"
	"path/filepath"
	"testing"
)

// FirstGuest returns a guest image that is laid out like the first release's, and holds nothing but its programs for nodes.
// Each is a text file with its own name.
func FirstGuest(t testing.TB) string {
	t.Helper()
	build := exec.Command("sh", "-ec", `dir=root/usr/lib/berth/node/kubernetes-1.34.3; mkdir -p $dir
		for name in kubelet kube-proxy; do echo $name >$dir/$name; done
		truncate --size 40M raw; mke2fs -q -F -t ext4 -b 4096 -d root -E offset=$((32 << 20)) raw 8M
		qemu-img convert -c -f raw -O qcow2 -o compression_type=zstd raw guest.qcow2`)
	build.Dir = t.TempDir()
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("make a guest image: %v: %s", err, output)
	}
	return filepath.Join(build.Dir, "guest.qcow2")
}
