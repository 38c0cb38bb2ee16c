//go:build linux

// Package previews runs a real chart on local nodes, and clones it.
package previews

import (
	"archive/tar"
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const (
	// The appliance, the registry and a visitor are each on the internet.
	applianceAddress = "11.0.1.2"
	registryAddress  = "11.0.2.2:5000"
	proxyAddress     = "127.0.0.1:3128"
	domain           = "previews.example.org"
)

// A world is a Berth with a shared port and a private registry, and the directory of a project that has a chart.
type world struct {
	*rig.Daemon
	visitor *rig.Host
	ca      *pki.Pair
	project string
}

func newWorld(t testing.TB) *world {
	internet := rig.NewInternet(t)
	host, elsewhere := internet.Connect(rig.NewHost(t)), internet.Connect(rig.NewHost(t))
	ca, err := pki.NewCA("team")
	rig.Check(t, err)
	w := &world{visitor: internet.Connect(rig.NewHost(t)), ca: ca, project: t.TempDir()}
	elsewhere.ServeRegistry(registryAddress, filepath.Join(t.TempDir(), "log"), ca, url.UserPassword("team", "pass word")).Push("cache/library/redis", "7", redisImage(host))
	w.Daemon = host.Serve(fmt.Sprintf(`{listen: ":7443", sharedPort: {url: "https://%s", certFile: %q, keyFile: %[2]q},
		nodes: {mirrors: {docker.io: ["https://%[3]s/v2/cache"]}, registries: {%[3]q: {ca: %[4]q, username: team, password: pass word}}}}`,
		domain, host.Certificate(ca, domain, "*."+domain), registryAddress, ca.CertPEM()))

	pem, err := os.ReadFile(host.Certificate(ca, "shop.example.com"))
	rig.Check(t, err)
	rig.Check(t, os.CopyFS(filepath.Join(w.project, "chart"), os.DirFS("testdata/chart")))
	values := fmt.Sprintf("{image: 'shop:main', redisImage: 'redis:7', host: shop.example.com, secret: from-the-chart, pem: %q}", pem)
	rig.Check(t, os.WriteFile(filepath.Join(w.project, "chart", "values.yaml"), []byte(values), 0o644))
	// Every name leads to the appliance.
	serveProxy(host)
	serveProxy(w.visitor)
	curlrc := fmt.Sprintf("noproxy *\nsilent\nshow-error\nmax-time 120\ncacert %q\nconnect-to \"::%s:\"\n", host.File(string(ca.CertPEM())), applianceAddress)
	rig.Check(t, os.WriteFile(filepath.Join(w.project, ".curlrc"), []byte(curlrc), 0o644))
	for name, target := range map[string]string{
		"berth": rig.Binary(), "kubectl": rig.Program("kubectl"), "helm": rig.Tool(t, "helm"), "main.tar": host.ProbeImage("shop:main"),
	} {
		rig.Check(t, os.Symlink(target, filepath.Join(w.project, name)))
	}
	return w
}

// serveProxy stands in for DNS, for the programs that take HTTPS_PROXY.
func serveProxy(h *rig.Host) {
	go accept.Each(h.Listen(proxyAddress), func(near net.Conn) {
		go func() {
			defer near.Close()
			_, errAsked := http.ReadRequest(bufio.NewReader(near))
			if far, err := h.Dial(h.T.Context(), "tcp", applianceAddress+":443"); errAsked == nil && err == nil {
				fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
				duplex.Join(near, far)
			}
		}()
	})
}

// redisImage has Debian's server, which is also its program for checking files, and the libraries that it needs.
func redisImage(h *rig.Host) v1.Image {
	program, layer := rig.Tool(h.T, "redis-check-rdb"), new(bytes.Buffer)
	files, sources := tar.NewWriter(layer), map[string]string{"/redis-server": program}
	for _, library := range regexp.MustCompile(`/\S+`).FindAllString(h.Output(h.Command("ldd", program)), -1) {
		sources[library] = library
	}
	for name, source := range sources {
		content, err := os.ReadFile(source)
		rig.Check(h.T, err)
		rig.Check(h.T, files.WriteHeader(&tar.Header{Name: name[1:], Mode: 0o755, Size: int64(len(content))}))
		_, err = files.Write(content)
		rig.Check(h.T, err)
	}
	rig.Check(h.T, files.Close())
	packed, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(layer.Bytes())), nil })
	rig.Check(h.T, err)
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{Entrypoint: []string{"/redis-server"}},
	})
	rig.Check(h.T, err)
	image, err = mutate.AppendLayers(image, packed)
	rig.Check(h.T, err)
	return image
}

// shell runs a script in the project's directory on a host.
func (w *world) shell(on *rig.Host, script string, env ...string) rig.Result {
	cmd := on.Command("bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.Env = w.project, append(append(cmd.Env, "PATH="+w.project+":/usr/bin:/bin", "CURL_HOME="+w.project, "HTTPS_PROXY=http://"+proxyAddress, "NO_PROXY="+applianceAddress), env...)
	return on.Run(cmd)
}

// curl returns what a visitor gets, with the headers, or what went wrong.
func (w *world) curl(arguments string) string {
	got := w.shell(w.visitor, "curl --include "+arguments)
	return got.Stdout + got.Stderr
}

func (w *world) await(words, arguments string) {
	w.T.Helper()
	rig.Eventually(w.T, func() error {
		if got := w.curl(arguments); !strings.Contains(got, words) {
			return fmt.Errorf("curl %s gives %q, want %q", arguments, got, words)
		}
		return nil
	})
}
