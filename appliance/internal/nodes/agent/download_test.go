//go:build linux

package agent

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/programs"
)

// A breakingConn ends after it has read some bytes.
type breakingConn struct {
	net.Conn
	limited io.Reader
}

func (c breakingConn) Read(data []byte) (int, error) { return c.limited.Read(data) }

func TestDownloadGoesOnWhereItBrokeOff(t *testing.T) {
	const perConnection = 16 << 10
	var content []byte
	for i := range 4000 {
		content = fmt.Appendf(content, "%x%s", sha256.Sum256([]byte(fmt.Sprint(i))), strings.Repeat(" ", 200))
	}
	pin, dir := wire.Program{Name: "berth", SHA256: fmt.Sprintf("%x", sha256.Sum256(content))}, t.TempDir()
	_ = os.Mkdir(filepath.Join(dir, "x86_64"), 0o755)
	if err := os.WriteFile(filepath.Join(dir, "x86_64", "berth"), content, 0o755); err != nil {
		t.Fatal(err)
	}
	source := programs.Nodes{Dir: dir, Kubernetes: programs.Kubernetes{Cache: programs.Cache(t.TempDir())}}
	for name, row := range map[string]struct {
		scratch, before string
		mostAttempts    int
	}{
		"compressed":            {t.TempDir(), "", 20},
		"not compressed":        {filepath.Join(dir, "missing"), "", 80},
		"after a damaged start": {t.TempDir(), gzipMagic + "damaged", 40},
	} {
		t.Run(name, func(t *testing.T) {
			server := httptest.NewServer(downloads.New(row.scratch, func() (programs.Nodes, config.Downloads) {
				return source, config.Downloads{Agent: map[string]string{}}
			}))
			defer server.Close()
			dial := func(context.Context, string, string) (net.Conn, error) {
				conn, err := net.Dial("tcp", server.Listener.Addr().String())
				return breakingConn{conn, io.LimitReader(conn, perConnection)}, err
			}
			d, parts := &daemon{http: &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}}, t.TempDir()
			root, err := os.OpenRoot(t.TempDir())
			if err != nil {
				t.Fatal(err)
			}
			defer root.Close()
			if err := os.WriteFile(filepath.Join(parts, pin.SHA256), []byte(row.before), 0o600); err != nil {
				t.Fatal(err)
			}
			for attempt := 0; attempt == 0 || err != nil; attempt++ {
				if attempt == row.mostAttempts {
					t.Fatalf("after %d attempts: %v", attempt, err)
				}
				err = d.download(t.Context(), pin, parts, root)
			}
			if err := d.download(t.Context(), pin, parts, root); err != nil {
				t.Errorf("a download that is complete gives %v", err)
			}
			if got, err := root.ReadFile(pin.Name); err != nil || !bytes.Equal(got, content) {
				t.Errorf("the program has %d bytes (%v)", len(got), err)
			}
		})
	}
}

func TestOneProgramIsDownloadedOnce(t *testing.T) {
	cache, content := t.TempDir(), strings.Repeat("all of Kubernetes ", 10_000)
	dir := filepath.Join(cache, "nodes", "aarch64", "1.50.0")
	configtest.SaveIn(t, dir, "kubernetes", content)
	for _, name := range []string{"kubelet", "kube-proxy"} {
		configtest.Must(t, os.Symlink("kubernetes", filepath.Join(dir, name)))
	}
	served := downloads.New(t.TempDir(), func() (programs.Nodes, config.Downloads) {
		return programs.Nodes{Kubernetes: programs.Kubernetes{Cache: programs.Cache(cache)}}, config.Downloads{Agent: map[string]string{}}
	})
	pins, err := served.Kubernetes(t.Context(), "1.50.0", "aarch64")
	configtest.Must(t, err)
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		served.ServeHTTP(w, r)
	}))
	defer server.Close()
	dial := func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("tcp", server.Listener.Addr().String())
	}
	d, parts := &daemon{http: &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}}, t.TempDir()
	root, err := os.OpenRoot(t.TempDir())
	configtest.Must(t, err)
	defer root.Close()

	configtest.Must(t, d.downloadAll(t.Context(), pins, parts, root))
	if sent := len(configtest.Load(t, filepath.Join(parts, pins[0].SHA256))); requests.Load() != 1 || sent > len(content)/10 {
		t.Errorf("%d requests brought %d bytes", requests.Load(), sent)
	}
	for _, name := range []string{"kubelet", "kube-proxy"} {
		if got, err := root.ReadFile(name); err != nil || string(got) != content {
			t.Errorf("%s has %d bytes (%v)", name, len(got), err)
		}
		// The first release's agent asks for each name, and leaves the encoding to Go.
		answer, err := d.http.Get(server.URL + wire.DownloadsPath + pins[0].SHA256 + "/" + name)
		configtest.Must(t, err)
		if got, err := io.ReadAll(answer.Body); err != nil || string(got) != content {
			t.Errorf("an earlier agent gets %d bytes of %s (%v)", len(got), name, err)
		}
		answer.Body.Close()
	}
}
