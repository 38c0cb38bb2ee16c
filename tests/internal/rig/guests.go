//go:build linux

package rig

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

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
