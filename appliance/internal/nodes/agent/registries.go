//go:build linux

package agent

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/distribution/reference"

	"github.com/berth/berth/appliance/internal/nodes/wire"
)

const (
	// loadedAddress is where containerd asks first about the name of a loaded image.
	loadedAddress = "127.0.0.1:10243"
	blobsDir      = wire.DataDir + "/containerd/io.containerd.content.v1.content/blobs"
)

// keepRegistries needs no restart of containerd, which reads these files at each pull.
func keepRegistries(dir string, state wire.State) (err error) {
	stale, _ := filepath.Glob(filepath.Join(dir, "*")) // the pattern is good
	for name, content := range registryFiles(dir, state) {
		path := filepath.Join(dir, name)
		stale = slices.DeleteFunc(stale, func(other string) bool { return strings.HasPrefix(path+"/", other+"/") })
		err = errors.Join(err, writeFile(path, []byte(content)))
	}
	for _, path := range stale {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}

// registryFiles returns containerd's files by their names in a directory. For a registry that has one, containerd does not read that of all.
func registryFiles(dir string, state wire.State) map[string]string {
	files, loaded := map[string]string{}, map[string]bool{}
	for _, name := range state.LoadedNames {
		host, _, _ := strings.Cut(name, "/")
		loaded[host] = true
	}
	access := func(host, table string) (text string) {
		registry := state.Registries[host]
		if registry.CA != "" {
			files[host+".crt"], text = registry.CA, fmt.Sprintf("ca = %q\n", filepath.Join(dir, host+".crt"))
		}
		// containerd sends the header to the registry's token server too.
		if registry.Username != "" {
			text += fmt.Sprintf("[%sheader]\nauthorization = \"Basic %s\"\n", table, base64.StdEncoding.EncodeToString([]byte(registry.Username+":"+registry.Password)))
		}
		return text
	}
	for _, host := range slices.Concat(slices.Collect(maps.Keys(state.Mirrors)), slices.Collect(maps.Keys(state.Registries)), slices.Collect(maps.Keys(loaded))) {
		var text string
		if state.Registries[host].PlainHTTP {
			text = fmt.Sprintf("server = %q\n", "http://"+host)
		}
		if text += access(host, ""); loaded[host] {
			text += fmt.Sprintf("[host.%q]\ncapabilities = [\"pull\", \"resolve\"]\n", "http://"+loadedAddress)
		}
		mirrors, own := state.Mirrors[host]
		if !own {
			mirrors = state.Mirrors["*"]
		}
		for _, mirror := range mirrors {
			parsed, err := url.Parse(mirror)
			if err != nil {
				continue
			}
			// containerd appends /v2 to a path that has it already, unless it is told not to.
			text += fmt.Sprintf("[host.%q]\ncapabilities = [\"pull\", \"resolve\"]\noverride_path = %t\n", mirror, strings.Contains(parsed.Path+"/", "/v2/"))
			text += access(strings.ToLower(parsed.Host), fmt.Sprintf("host.%q.", mirror))
		}
		files[filepath.Join(strings.Replace(host, "*", "_default", 1), "hosts.toml")] = text
	}
	return files
}

// serveLoadedImages answers as a registry would for the loaded images, so that a pod which always pulls finds them too.
// containerd has all their content, and asks only what a name stands for.
func (a *agent) serveLoadedImages(ctx context.Context) error {
	var listener net.Listener
	if err := listen(ctx, &listener, loadedAddress); err != nil {
		return err
	}
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		repository, version, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/v2/"), "/manifests/")
		mediaType, sum := a.findLoaded(r.Context(), r.URL.Query().Get("ns")+"/"+repository, version)
		manifest, err := os.ReadFile(filepath.Join(blobsDir, strings.Replace(sum, ":", "/", 1)))
		if err != nil {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", mediaType)
		w.Header().Set("Content-Length", strconv.Itoa(len(manifest)))
		w.Header().Set("Docker-Content-Digest", sum)
		_, _ = w.Write(manifest) // containerd may have gone
	})}
	go server.Serve(listener) //nolint:errcheck // it returns only when the listener is closed
	return nil
}

// findLoaded returns the type and the digest of a loaded image that has a tag or a digest, or nothing.
func (a *agent) findLoaded(ctx context.Context, repository, version string) (mediaType, sum string) {
	for _, name := range a.state.Load().LoadedNames {
		parsed, err := reference.ParseNamed(name)
		if err != nil || parsed.Name() != repository || name != repository+":"+version && !strings.Contains(version, ":") {
			continue
		}
		listed, _ := ctr(ctx, nil, "images", "list", fmt.Sprintf("name==%q", name)) // what cannot be listed is not found
		for line := range strings.Lines(listed) {
			if columns := strings.Fields(line); len(columns) > 2 && columns[0] == name && (columns[2] == version || !strings.Contains(version, ":")) {
				return columns[1], columns[2]
			}
		}
	}
	return "", ""
}
