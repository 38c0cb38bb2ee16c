//go:build linux && conformance

package conformance

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/berth/berth/tests/internal/rig"
)

// A standIn takes the place of an image on registry.k8s.io. Its fields are lists of words, and build.sh makes its layers.
type standIn struct{ layers, entrypoint, command string }

// standIns has every image that a conformance test runs, by the last part of its name.
func standIns() map[string]standIn {
	return map[string]standIn{
		"agnhost":           {"busybox tools agnhost", "/agnhost", "pause"},
		"busybox":           {"busybox", "", "sh"},
		"etcd":              {"busybox servers", "", "etcd"},
		"glibc-dns-testing": {"busybox tools", "", "bash"},
		"kitten":            {"busybox tools agnhost kitten", "/agnhost", "test-webserver"},
		"nautilus":          {"busybox tools agnhost nautilus", "/agnhost", "test-webserver"},
		"nginx":             {"busybox servers", "", "nginx"},
		"nonewprivs":        {"busybox nonewprivs", "", "nnp"},
		"pause":             {"pause", "/pause", ""},
		"sample-apiserver":  {"busybox sample-apiserver", "/sample-apiserver", ""},
	}
}

// A registry is a running docker-registry.
type registry struct {
	t      testing.TB
	url    string
	client http.Client
	layers map[string]v1.Layer
}

// serveImages starts a registry with the stand-ins, under the names and tags that the suite asks for. It returns its URL.
func serveImages(h *rig.Host, address, out string) string {
	t := h.T
	program, err := exec.LookPath("docker-registry")
	rig.Check(t, err)
	log, err := os.Create(filepath.Join(out, "registry.log"))
	rig.Check(t, err)
	defer log.Close()
	server := h.Command(program, "serve", h.File(fmt.Sprintf("{version: 0.1, storage: {filesystem: {rootdirectory: %q}}, http: {addr: %q}}", t.TempDir(), address)))
	server.Stdout, server.Stderr = log, log
	h.Start(server)
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	rig.Eventually(t, func() error {
		_, _, err := h.Get(address, "", "http://"+address+"/v2/")
		return err
	})

	r := registry{t: t, url: "http://" + address, client: http.Client{Transport: &http.Transport{DialContext: h.Dial}}, layers: map[string]v1.Layer{}}
	for _, reference := range strings.Fields(askSuite(t, "--list-images")) {
		name, mirrored := strings.CutPrefix(reference, "registry.k8s.io/")
		repository, tag, _ := strings.Cut(name, ":")
		if s, found := standIns()[path.Base(repository)]; found && mirrored {
			r.push(repository, tag, r.assemble(s, reference))
		}
	}
	return r.url
}

func (r *registry) assemble(s standIn, reference string) v1.Image {
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{
		Entrypoint: strings.Fields(s.entrypoint), Cmd: strings.Fields(s.command), Env: []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin"},
		// Two tags of one image must differ, or a pod's status could name either.
		Labels: map[string]string{"stands-in-for": reference},
	}})
	rig.Check(r.t, err)
	for _, name := range strings.Fields(s.layers) {
		if r.layers[name] == nil {
			r.layers[name], err = tarball.LayerFromFile(built(r.t, "layers/"+name+".tar.gz"))
			rig.Check(r.t, err)
		}
		image, err = mutate.AppendLayers(image, r.layers[name])
		rig.Check(r.t, err)
	}
	return image
}

// push speaks the protocol itself, since the library's client would bring Docker's command line into Berth's module.
func (r *registry) push(repository, tag string, image v1.Image) {
	base := r.url + "/v2/" + repository
	upload := func(digest v1.Hash, content io.Reader) {
		location := r.create(http.MethodPost, base+"/blobs/uploads/", "", nil)
		r.create(http.MethodPut, location+"&digest="+digest.String(), "application/octet-stream", content)
	}
	manifest, err := image.Manifest()
	rig.Check(r.t, err)
	for _, described := range manifest.Layers {
		layer, err := image.LayerByDigest(described.Digest)
		rig.Check(r.t, err)
		content, err := layer.Compressed()
		rig.Check(r.t, err)
		upload(described.Digest, content) // the client closes it
	}
	text, err := image.RawConfigFile()
	rig.Check(r.t, err)
	upload(manifest.Config.Digest, bytes.NewReader(text))
	text, err = image.RawManifest()
	rig.Check(r.t, err)
	r.create(http.MethodPut, base+"/manifests/"+tag, string(manifest.MediaType), bytes.NewReader(text))
}

// create sends a request that must succeed, and returns the location of what it made.
func (r *registry) create(method, url, contentType string, body io.Reader) string {
	request, err := http.NewRequestWithContext(r.t.Context(), method, url, body)
	rig.Check(r.t, err)
	request.Header.Set("Content-Type", contentType)
	response, err := r.client.Do(request)
	rig.Check(r.t, err)
	defer response.Body.Close()
	if answer, _ := io.ReadAll(response.Body); response.StatusCode/100 != 2 {
		r.t.Fatalf("%s %s: %s: %s", method, url, response.Status, answer)
	}
	return response.Header.Get("Location")
}
