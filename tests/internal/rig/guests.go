//go:build linux

package rig

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/berth/berth/components/oci"
)

// ProbeImage builds an archive of the program in testdata/probe, and returns its path.
func (h *Host) ProbeImage(name string) string {
	path := filepath.Join(h.T.TempDir(), "probe")
	build := exec.Command("go", "build", "-trimpath", "-ldflags=-s -w", "-o", path, "github.com/berth/berth/tests/internal/rig/testdata/probe")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	h.Output(build)
	program, err := os.ReadFile(path)
	Check(h.T, err)
	var archive bytes.Buffer
	Check(h.T, oci.Write(&archive, name, runtime.GOARCH, program))
	return h.File(archive.String())
}

// WithBlankImage gives a host a cache whose guest image is empty, so that its guests never boot.
func (h *Host) WithBlankImage() *Host {
	image := h.useOwnCache()
	h.Output(h.Command("qemu-img", "create", "-f", "qcow2", image, "1M"))
	// The daemon would wait 20 s for this image to boot under KVM, and then store the same.
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	Check(h.T, err)
	verdict := fmt.Appendf(nil, `{"format": 1, "boot": %q, "image": %q, "accelerator": "tcg"}`, bytes.TrimSpace(boot), image)
	Check(h.T, os.WriteFile(filepath.Join(filepath.Dir(image), "accelerator.json"), verdict, 0o644))
	return h
}

// WithFailingImage gives a host a guest image that QEMU cannot open, so that the probe of KVM fails at once on any machine.
func (h *Host) WithFailingImage() *Host {
	image := h.useOwnCache()
	h.Output(h.Command("qemu-img", "create", "-f", "qcow2", image, "1M"))
	Check(h.T, os.Truncate(image, 32))
	return h
}

// WithChangedImage gives a host a copy of the guest image, whose root file system debugfs has changed by some commands.
func (h *Host) WithChangedImage(edits string) *Host {
	h.T.Helper()
	const rootOffset = 32 << 20
	image := h.useOwnCache()
	raw := image + ".raw"
	defer os.Remove(raw)
	Check(h.T, os.Symlink(filepath.Join(cacheDir(), "nodes"), filepath.Join(image, "../../nodes")))
	h.Output(h.Command("qemu-img", "convert", "-O", "raw", filepath.Join(cacheDir(), "guest", "guest.qcow2"), raw))
	// debugfs exits with 0 whatever happens, and writes nothing but its version to standard error if all is well.
	if result := h.Run(h.Command("debugfs", "-w", "-f", h.File(edits), fmt.Sprint(raw, "?offset=", rootOffset))); strings.Count(result.Stderr, "\n") != 1 {
		h.T.Fatalf("cannot change the guest image, so run make guest: %s", result.Stderr)
	}
	h.Output(h.Command("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, image))
	return h
}

// useOwnCache gives a host a cache with nothing but Kubernetes and dumbpipe, and returns the path that its guest image would have.
func (h *Host) useOwnCache() (image string) {
	cache, err := os.MkdirTemp("", "cache")
	Check(h.T, err)
	Check(h.T, os.Chmod(cache, 0o755))
	Check(h.T, os.Mkdir(filepath.Join(cache, "guest"), 0o755))
	for _, shared := range []string{"kubernetes", "dumbpipe"} {
		Check(h.T, os.Symlink(filepath.Join(cacheDir(), shared), filepath.Join(cache, shared)))
	}
	h.Env = append(h.Env, "BERTH_CACHE_DIR="+cache)
	return filepath.Join(cache, "guest", "guest.qcow2")
}

// ShowGuests has a failing test print what the guests wrote on their consoles. It is called after each Serve.
func (h *Host) ShowGuests() {
	h.T.Cleanup(func() {
		logs, _ := filepath.Glob(filepath.Join(h.State, "guests", "*", "console.log"))
		for _, path := range logs {
			if text, _ := os.ReadFile(path); h.T.Failed() {
				h.T.Logf("the end of a guest's console:\n%s", text[max(len(text)-6000, 0):])
			}
		}
	})
}
