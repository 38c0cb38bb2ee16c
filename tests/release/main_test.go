//go:build vm

// Package release uses what `make dist` wrote, and the module itself, as somebody without the checkout would.
package release

import (
	"path/filepath"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// released returns the files of the release that match a pattern, of which there must be one at least.
func released(t *testing.T, pattern string) []string {
	t.Helper()
	dir, err := filepath.Abs("../../out/dist")
	rig.Check(t, err)
	paths, _ := filepath.Glob(filepath.Join(dir, pattern))
	if len(paths) == 0 {
		t.Fatalf("the release has no %s: run `make test-release`", pattern)
	}
	return paths
}

// shell runs a script that must succeed, in a directory of its own.
func shell(h *rig.Host, script string, args ...string) string {
	h.T.Helper()
	cmd := h.Command("bash", append([]string{"-euo", "pipefail", "-c", script, "bash"}, args...)...)
	cmd.Dir = h.T.TempDir()
	return h.Output(cmd)
}

// hostsACluster starts a daemon by a command line, and uses it with the program that the line names.
func hostsACluster(h *rig.Host, serve ...string) {
	h.T.Helper()
	cmd := h.Command(serve[0], serve[1:]...)
	cmd.Dir = "/"
	d := h.Launch(cmd)
	d.AwaitReady()
	found := shell(h, `"$1" cluster create web --wait; "$1" cluster kubeconfig web >config; "$2" --kubeconfig config get namespaces`, serve[0], rig.Program("kubectl"))
	rig.Contains(h.T, found, "kube-system")
	d.Stop()
}
