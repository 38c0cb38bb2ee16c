//go:build linux

package downloads

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/renameio/v2"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/programs"
)

func sum(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

func get(d *Downloads, path string) *httptest.ResponseRecorder {
	answer := httptest.NewRecorder()
	d.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/downloads/"+path, nil))
	return answer
}

func TestOwnBinaryIsServedUnderItsSum(t *testing.T) {
	own, err := os.ReadFile(ownBinary)
	if err != nil {
		t.Fatal(err)
	}
	d := New(func() (programs.Nodes, config.Downloads) {
		return programs.Nodes{Kubernetes: programs.Kubernetes{Cache: programs.Cache(t.TempDir())}}, config.Downloads{}
	})
	if got := get(d, sum(own)+"/berth"); sum(got.Body.Bytes()) != sum(own) || !strings.Contains(got.Header().Get("Cache-Control"), "immutable") {
		t.Errorf("got %d with %v", got.Code, got.Header())
	}
	if pins, err := d.Agent(); err != nil || pins.X8664+pins.AArch64 != sum(own) {
		t.Errorf("the pins are %+v (%v)", pins, err)
	}
	for _, path := range []string{sum(nil) + "/berth", sum(own) + "/kubelet", sum(own), sum(own) + "/../../../etc/passwd"} {
		if got := get(d, path); got.Code != http.StatusNotFound {
			t.Errorf("%s gives %d", path, got.Code)
		}
	}
}

func TestConfiguredAgent(t *testing.T) {
	dir := t.TempDir()
	put := func(arch, content string) {
		_ = os.Mkdir(filepath.Join(dir, arch), 0o755)
		if err := renameio.WriteFile(filepath.Join(dir, arch, "berth"), []byte(content), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	source := programs.Nodes{Dir: dir, Kubernetes: programs.Kubernetes{Cache: programs.Cache(t.TempDir())}}
	cfg := config.Downloads{Dir: dir, Agent: map[string]string{"x86_64": sum([]byte("intel")), "aarch64": sum([]byte("arm"))}}
	put("x86_64", "intel")
	if err := Check(source, cfg); err == nil || !strings.Contains(err.Error(), "aarch64") {
		t.Errorf("a missing file gives %v", err)
	}
	put("aarch64", "other")
	if err := Check(source, cfg); err == nil || !strings.Contains(err.Error(), "correct the file or the sum") {
		t.Errorf("a wrong file gives %v", err)
	}
	put("aarch64", "arm")
	d := New(func() (programs.Nodes, config.Downloads) { return source, cfg })
	if got := get(d, cfg.Agent["aarch64"]+"/berth"); Check(source, cfg) != nil || got.Body.String() != "arm" {
		t.Errorf("got %d %q", got.Code, got.Body)
	}
	put("aarch64", "new")
	if got := get(d, cfg.Agent["aarch64"]+"/berth"); got.Body.String() != "arm" {
		t.Errorf("a file that was replaced gives %d %q", got.Code, got.Body)
	}
}
