//go:build linux

package rig

import (
	"os"
	"path/filepath"
	"testing"
)

// firstRelease is the commit that tests/first-release builds, and the version that it reports.
const firstRelease = "94cb0bc"

// FirstRelease returns the path of one of the first release's files.
func FirstRelease(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(cacheDir(), "releases", firstRelease, name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v: `tests/first-release %s` builds it", err, name)
	}
	return path
}

// ServeFirstRelease installs the first release on the host and starts its daemon. Until Upgrade, Berth runs its commands too.
func (h *Host) ServeFirstRelease(config string) *Daemon {
	h.T.Helper()
	built := FirstRelease(h.T, "berth")
	dir, err := os.MkdirTemp("", "bin")
	Check(h.T, err)
	Check(h.T, os.Chmod(dir, 0o755)) // PostgreSQL's user runs the binary too
	h.berth = filepath.Join(dir, "berth")
	h.install(built)
	d := h.Serve(config)
	if d.Status.Version != firstRelease {
		h.T.Fatalf("the daemon has the version %s, want %s", d.Status.Version, firstRelease)
	}
	return d
}

// Upgrade replaces the first release with the binary under test, as a package does, and has the daemon execute it.
func (d *Daemon) Upgrade() {
	d.T.Helper()
	before := d.Status
	d.install(Binary())
	d.Reexecute()
	if now := d.Status; now.Version == firstRelease || now.PID != before.PID || now.Appliance != before.Appliance {
		d.T.Fatalf("the daemon was %+v, and is %+v", before, now)
	}
}

// install makes a new file, so a running daemon keeps the one that it executed.
func (h *Host) install(binary string) { h.Output(h.Command("install", binary, h.berth)) }
