//go:build linux

package downloads

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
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
	d := New(t.TempDir(), func() (programs.Nodes, config.Downloads) {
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
	d := New(t.TempDir(), func() (programs.Nodes, config.Downloads) { return source, cfg })
	if got := get(d, cfg.Agent["aarch64"]+"/berth"); Check(source, cfg) != nil || got.Body.String() != "arm" {
		t.Errorf("got %d %q", got.Code, got.Body)
	}
	put("aarch64", "new")
	if got := get(d, cfg.Agent["aarch64"]+"/berth"); got.Body.String() != "arm" {
		t.Errorf("a file that was replaced gives %d %q", got.Code, got.Body)
	}
}

func TestCompression(t *testing.T) {
	dir, content := t.TempDir(), bytes.Repeat([]byte("a program "), 10_000)
	for _, arch := range []string{"x86_64", "aarch64"} {
		_ = os.Mkdir(filepath.Join(dir, arch), 0o755)
		if err := os.WriteFile(filepath.Join(dir, arch, "berth"), content, 0o755); err != nil {
			t.Fatal(err)
		}
	}
	source := programs.Nodes{Dir: dir, Kubernetes: programs.Kubernetes{Cache: programs.Cache(t.TempDir())}}
	scratch := filepath.Join(t.TempDir(), "scratch")
	start := func() *Downloads {
		return New(scratch, func() (programs.Nodes, config.Downloads) { return source, config.Downloads{Agent: map[string]string{}} })
	}
	ask := func(d *Downloads, encodings, ranges string) *httptest.ResponseRecorder {
		request, answer := httptest.NewRequest(http.MethodGet, "/downloads/"+sum(content)+"/berth", nil), httptest.NewRecorder()
		request.Header = http.Header{"Accept-Encoding": {encodings}, "Range": {ranges}}
		d.ServeHTTP(answer, request)
		return answer
	}
	if got := ask(start(), "gzip", ""); !bytes.Equal(got.Body.Bytes(), content) || got.Header().Get("Content-Encoding") != "" {
		t.Errorf("with no room for a copy, got %d with %v", got.Code, got.Header())
	}

	_ = os.Mkdir(scratch, 0o700)
	d := start()
	for _, encodings := range []string{"", "br", "gzip;q=0", "gzip; q=0.0, br"} {
		if got := ask(d, encodings, ""); !bytes.Equal(got.Body.Bytes(), content) {
			t.Errorf("Accept-Encoding %q gives %v", encodings, got.Header())
		}
	}
	// A download goes on after a restart of the daemon.
	first, rest := ask(d, "br, GZIP;q=0.5", "bytes=0-49"), ask(start(), "gzip", "bytes=50-")
	if size := first.Body.Len() + rest.Body.Len(); size > len(content)/10 || rest.Header().Get("Content-Encoding") != "gzip" {
		t.Errorf("got %d bytes with %v", size, rest.Header())
	}
	plain, err := gzip.NewReader(io.MultiReader(first.Body, rest.Body))
	if err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(plain); err != nil || !bytes.Equal(got, content) {
		t.Errorf("the two parts give %d bytes (%v)", len(got), err)
	}
	if left, _ := os.ReadDir(scratch); len(left) > 0 || d.Busy() {
		t.Errorf("the files %v are left, and Busy is %t", left, d.Busy())
	}
}
