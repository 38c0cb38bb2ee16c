//go:build linux && conformance

package conformance

import (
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

// An assembler makes images, and reads each layer once.
type assembler struct {
	t      testing.TB
	layers map[string]v1.Layer
}

// serveImages starts a registry with the stand-ins, under the names and tags that the suite asks for. It returns its URL.
func serveImages(h *rig.Host, address, out string) string {
	t := h.T
	registry, r := h.ServeRegistry(address, filepath.Join(out, "registry.log"), nil, nil), assembler{t, map[string]v1.Layer{}}
	for _, reference := range strings.Fields(askSuite(t, "--list-images")) {
		name, mirrored := strings.CutPrefix(reference, "registry.k8s.io/")
		repository, tag, _ := strings.Cut(name, ":")
		if s, found := standIns()[path.Base(repository)]; found && mirrored {
			registry.Push(repository, tag, r.assemble(s, reference))
		}
	}
	return registry.URL
}

func (r assembler) assemble(s standIn, reference string) v1.Image {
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
