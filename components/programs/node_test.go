//go:build linux

package programs

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/fsutil"
)

func hexSum(content string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(content))) }

func TestNodeProgramsFromTheReleaseSite(t *testing.T) {
	t.Setenv("PATH", "") // no micromamba
	// Each program holds its own path, and version 1.50.1 has a kube-proxy that is not the published one.
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if program, wantsSum := strings.CutSuffix(r.URL.Path, ".sha256"); wantsSum {
			fmt.Fprintln(w, hexSum(program))
		} else if program != "/v1.50.1/bin/linux/arm64/kube-proxy" {
			fmt.Fprint(w, program)
		}
	}))
	defer site.Close()
	n := Nodes{Kubernetes: Kubernetes{Cache: Cache(t.TempDir()), ReleaseURL: site.URL}}

	if _, err := n.Install(t.Context(), "1.50.1", "aarch64", nil); !strings.Contains(fmt.Sprint(err), "kube-proxy has sha256") || fsutil.Exists(n.cached("aarch64/1.50.1")) {
		t.Errorf("a program that is not the published one gives %v, or is kept", err)
	}
	for _, step := range []string{"fetched", "cached"} {
		for arch, goarch := range map[string]string{"x86_64": "amd64", "aarch64": "arm64"} {
			var want []NodeFile
			for _, name := range []string{"kubelet", "kube-proxy"} {
				want = append(want, NodeFile{name, hexSum("/v1.50.0/bin/linux/" + goarch + "/" + name), n.cached(arch + "/1.50.0/" + name)})
			}
			if got, err := n.Install(t.Context(), "1.50.0", arch, nil); err != nil || !slices.Equal(got, want) {
				t.Errorf("%s for %s: got %v, %v, want %v", step, arch, got, err, want)
			}
		}
		site.Close()
	}

	// The pin is the sum of what was fetched, so a node refuses a file that has changed since.
	if err := os.WriteFile(n.cached("x86_64/1.50.0/kubelet"), []byte("changed"), 0o755); err != nil {
		t.Fatal(err)
	}
	if got, err := n.Install(t.Context(), "1.50.0", "x86_64", nil); err != nil || got[0].SHA256 != hexSum("/v1.50.0/bin/linux/amd64/kubelet") {
		t.Errorf("a changed program gives %v, %v", got, err)
	}
}

func TestConfiguredNodeFilesComeFirst(t *testing.T) {
	n := Nodes{Kubernetes: Kubernetes{Cache: Cache(t.TempDir())}, Dir: t.TempDir()}
	for name, find := range map[string]func(string) (NodeFile, error){"runtime-1.tar.zst": n.Runtime, "berth": n.Agent} {
		if _, err := find("aarch64"); !errors.Is(err, ErrMissing) || !strings.Contains(err.Error(), n.cached("aarch64")) {
			t.Errorf("a missing %s gives %v", name, err)
		}
		for _, dir := range []string{n.cached("aarch64"), filepath.Join(n.Dir, "aarch64")} {
			path := filepath.Join(dir, name)
			if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(path, []byte(path), 0o644)); err != nil {
				t.Fatal(err)
			}
			if got, err := find("aarch64"); err != nil || got != (NodeFile{name, hexSum(path), path}) {
				t.Errorf("got %v, %v, want %s", got, err, path)
			}
		}
	}
}

func TestUnknownNodeKindsAreRefused(t *testing.T) {
	k, requests := releaseSite(t)
	n := Nodes{Kubernetes: k}
	for _, arch := range []string{"", "amd64", "riscv64", "../guest"} {
		_, errRuntime := n.Runtime(arch)
		_, errAgent := n.Agent(arch)
		_, errInstall := n.Install(t.Context(), "1.50.0", arch, nil)
		if got := fmt.Sprint(errRuntime, errAgent, errInstall); strings.Count(got, "use x86_64 or aarch64") != 3 {
			t.Errorf("the architecture %q gives %s", arch, got)
		}
	}
	for _, version := range []string{"", "..", "v1.50.0", "1.50.0/../.."} {
		if _, err := n.Install(t.Context(), version, "x86_64", nil); !strings.Contains(fmt.Sprint(err), "not a version") {
			t.Errorf("the version %q gives %v", version, err)
		}
	}
	if requests.Load() != 0 {
		t.Errorf("%d requests were made", requests.Load())
	}
}

// writeOneProgram lays out a version as `make kubernetes` does, apart from its checksums.
func writeOneProgram(t *testing.T, dir, content string) {
	t.Helper()
	err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, oneProgram), []byte(content), 0o755))
	for _, name := range append(fetched(), nodePrograms()...) {
		err = errors.Join(err, os.Symlink(oneProgram, filepath.Join(dir, name)))
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestOneProgramServesControlPlanesAndNodes(t *testing.T) {
	k, requests := releaseSite(t)
	n := Nodes{Kubernetes: k}
	own, other := "x86_64", "aarch64"
	if runtime.GOARCH == "arm64" {
		own, other = other, own
	}
	dirs := map[string]string{own: k.cached("1.50.0"), other: n.cached(other + "/1.50.0")}
	for arch, dir := range dirs {
		writeOneProgram(t, dir, arch)
	}
	if dir, err := k.Install(t.Context(), "1.50.0", nil); dir != dirs[own] || err != nil {
		t.Errorf("control planes get %s, %v", dir, err)
	}
	for arch, dir := range dirs {
		path := filepath.Join(dir, oneProgram)
		want := []NodeFile{{"kubelet", hexSum(arch), path}, {"kube-proxy", hexSum(arch), path}}
		if got, err := n.Install(t.Context(), "1.50.0", arch, nil); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s nodes get %v, %v, want %v", arch, got, err, want)
		}
	}
	if requests.Load() != 0 {
		t.Errorf("%d requests were made", requests.Load())
	}
}
