package oci

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// The limits of an archive's contents.
const (
	maxIndex   = 1 << 20
	maxEntries = 65536
	maxNames   = 64
)

// ErrArchive marks an archive that containerd would not import, or only without a name.
var ErrArchive = errors.New("this is not an archive of named images")

// Names reads an archive in Docker's or the OCI's layout to its end, and returns the names of its images.
func Names(archive io.Reader) (names []string, err error) {
	var (
		docker tarball.Manifest
		index  v1.IndexManifest
	)
	present := map[string]bool{}
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, fmt.Errorf("%w: read it as tar: %w", ErrArchive, err)
		}
		name := path.Clean(header.Name)
		if present[name] = true; len(present) > maxEntries || len(name) > 1024 {
			return nil, fmt.Errorf("%w: it has more than %d files, or a path of more than 1024 bytes", ErrArchive, maxEntries)
		}
		switch contents := json.NewDecoder(io.LimitReader(entries, maxIndex)); name {
		case "manifest.json":
			err = contents.Decode(&docker)
		case "index.json":
			err = contents.Decode(&index)
		}
		if err != nil {
			return nil, fmt.Errorf("%w: read its %s, of up to 1 MiB: %w", ErrArchive, name, err)
		}
	}
	var needed []string
	// Where there are both, containerd goes by the OCI index.
	if present["oci-layout"] {
		for _, manifest := range index.Manifests {
			needed = append(needed, path.Join("blobs", manifest.Digest.Algorithm, manifest.Digest.Hex))
			if name := manifest.Annotations["io.containerd.image.name"]; name != "" {
				names = append(names, name)
			} else if name := manifest.Annotations["org.opencontainers.image.ref.name"]; path.Dir(name) != "." {
				names = append(names, name)
			}
		}
	} else {
		for _, image := range docker {
			needed, names = append(append(needed, image.Config), image.Layers...), append(names, image.RepoTags...)
		}
	}
	for _, file := range needed {
		if !present[path.Clean(file)] {
			return nil, fmt.Errorf("%w: it lacks %.200q, so it may be cut short", ErrArchive, file)
		}
	}
	slices.Sort(names)
	if names = slices.Compact(names); len(names) == 0 || len(names) > maxNames || slices.ContainsFunc(names, func(name string) bool { return len(name) > 512 }) {
		return nil, fmt.Errorf("%w: expected 1 to %d names, as `docker save NAME:TAG` writes them", ErrArchive, maxNames)
	}
	return names, nil
}
