//go:build linux

package programs

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
)

// releaseSite has version 1.50.0 whole, and 1.50.1 with a scheduler that is not the published one.
func releaseSite(t *testing.T) (Kubernetes, *atomic.Int32) {
	t.Setenv("PATH", "") // no micromamba
	var requests atomic.Int32
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		name, wantsSum := strings.CutSuffix(path.Base(r.URL.Path), ".sha256")
		switch version := strings.Split(r.URL.Path, "/")[1]; {
		case version != "v1.50.0" && version != "v1.50.1":
			http.NotFound(w, r)
		case wantsSum:
			fmt.Fprintf(w, "%X\n", sha256.Sum256([]byte(name)))
		case version == "v1.50.1" && name == "kube-scheduler":
			fmt.Fprint(w, "something else")
		default:
			fmt.Fprint(w, name)
		}
	}))
	t.Cleanup(site.Close)
	return Kubernetes{Cache: Cache(t.TempDir()), ReleaseURL: site.URL}, &requests
}

func TestInstallFromTheReleaseSite(t *testing.T) {
	k, requests := releaseSite(t)
	finished := map[string]bool{}
	dir, err := k.Install(t.Context(), "1.50.0", func(step string, done, total int64) { finished[step] = done == total })
	if err != nil || len(finished) != 4 || !finished["kubectl 1.50.0"] {
		t.Fatalf("got %v after the steps %v", err, finished)
	}
	requests.Store(0)
	if again, err := k.Install(t.Context(), "1.50.0", nil); again != dir || err != nil || requests.Load() != 0 {
		t.Errorf("a second install gives %s, %v after %d requests", again, err, requests.Load())
	}
	if checked, err := VerifySums(dir); !checked || err != nil {
		t.Errorf("the checksums give %v, %v", checked, err)
	}
	if err := os.WriteFile(filepath.Join(dir, "kube-apiserver"), []byte("changed"), 0o755); err != nil {
		t.Fatal(err)
	}
	if _, err := VerifySums(dir); !strings.Contains(fmt.Sprint(err), "kube-apiserver has changed") {
		t.Errorf("a changed program gives %v", err)
	}
}

func TestFailedInstallLeavesNoVersion(t *testing.T) {
	k, _ := releaseSite(t)
	for version, want := range map[string]string{"1.50.1": "kube-scheduler has sha256", "1.50.2": "404"} {
		if _, err := k.Install(t.Context(), version, func(string, int64, int64) {}); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s gives %v, want %q", version, err, want)
		}
		if _, err := k.Find(version); !errors.Is(err, ErrMissing) {
			t.Errorf("%s is found: %v", version, err)
		}
	}
}

func TestConfiguredPathWins(t *testing.T) {
	k, requests := releaseSite(t)
	dir := t.TempDir()
	k.Paths = map[string]string{"1.50.0": dir}
	for _, step := range []struct {
		mode os.FileMode
		want string
	}{{0o700, "chmod 755"}, {0o755, dir + "<nil>"}} {
		for _, name := range members() {
			if err := errors.Join(os.WriteFile(filepath.Join(dir, name), nil, step.mode), os.Chmod(filepath.Join(dir, name), step.mode)); err != nil {
				t.Fatal(err)
			}
		}
		if got := fmt.Sprint(k.Install(t.Context(), "1.50.0", nil)); !strings.Contains(got, step.want) || requests.Load() != 0 {
			t.Errorf("got %q after %d requests, want %q", got, requests.Load(), step.want)
		}
	}
}
