package oci

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/distribution/reference"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

const (
	containerdName = "io.containerd.image.name"
	referenceName  = "org.opencontainers.image.ref.name"
	// maxDepth is how many indexes may lead to an image.
	maxDepth = 3
)

var errSeveral = errors.New("it has several images, so --name cannot say which one it names")

func (f *files) renameDocker(added string) ([]byte, error) {
	var images tarball.Manifest
	if f.present[dockerIndex] {
		if err := f.decode(dockerIndex, &images); err != nil {
			return nil, err
		}
	}
	if added != "" && len(images) > 1 {
		return nil, errSeveral
	}
	for i, image := range images {
		if err := f.need(append([]string{image.Config}, image.Layers...)...); err != nil {
			return nil, err
		}
		names, err := f.addNames(append(image.RepoTags, added))
		if err != nil {
			return nil, err
		}
		images[i].RepoTags = names
		f.runsOn(f.architectureOf(image.Config))
	}
	return json.Marshal(images)
}

// renameOCI also names each image by its digest.
func (f *files) renameOCI(added string) ([]byte, error) {
	var index v1.IndexManifest
	if err := f.decode(ociIndex, &index); err != nil {
		return nil, err
	}
	var named []v1.Descriptor
	for _, image := range index.Manifests {
		if added != "" && image.Digest != index.Manifests[0].Digest {
			return nil, errSeveral
		}
		// Tools write a whole name or just a tag there.
		name := image.Annotations[referenceName]
		if !strings.ContainsAny(name, "/:") {
			name = ""
		}
		names, err := f.addNames([]string{cmp.Or(image.Annotations[containerdName], name), added})
		if err := cmp.Or(err, f.need(blobOf(image))); err != nil {
			return nil, err
		}
		if len(names) > 0 {
			f.runsOn(f.architecturesBelow(image, maxDepth))
		}
		for _, name := range names {
			parsed, _ := reference.ParseNamed(name) // it is a full name
			for _, name := range []string{name, parsed.Name() + "@" + image.Digest.String()} {
				entry := image
				entry.Annotations = map[string]string{}
				maps.Copy(entry.Annotations, image.Annotations)
				entry.Annotations[containerdName] = name
				named = append(named, entry)
			}
		}
	}
	index.Manifests = named
	return json.Marshal(index)
}

// addNames notes those that are not empty, and returns their full forms.
func (f *files) addNames(names []string) (full []string, err error) {
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return name == "" }) {
		whole, err := FullName(name)
		if err != nil {
			return nil, err
		}
		f.Names, full = append(f.Names, name), append(full, whole)
	}
	return full, nil
}

func blobOf(d v1.Descriptor) string { return path.Join("blobs", d.Digest.Algorithm, d.Digest.Hex) }

// architectureOf returns nil if a configuration does not say, and for another system a word that is no architecture.
func (f *files) architectureOf(config string) []string {
	var platform v1.Platform
	if f.decode(config, &platform) != nil || platform.Architecture == "" {
		return nil
	} else if platform.OS != "" && platform.OS != "linux" {
		return []string{platform.OS + "/" + platform.Architecture}
	}
	return []string{platform.Architecture}
}

// architecturesBelow counts only what the archive has, since a tool that saves one platform keeps the index of all.
func (f *files) architecturesBelow(d v1.Descriptor, depth int) (found []string) {
	var document struct {
		Manifests []v1.Descriptor
		Config    v1.Descriptor
	}
	if depth == 0 || f.decode(blobOf(d), &document) != nil {
		return nil
	}
	for _, child := range document.Manifests[:min(len(document.Manifests), maxNames)] {
		// Attestations are images for no system.
		if child.Platform == nil || child.Platform.OS != "unknown" {
			found = append(found, f.architecturesBelow(child, depth-1)...)
		}
	}
	found = append(found, f.architectureOf(blobOf(document.Config))...)
	slices.Sort(found)
	return slices.Compact(found)
}

// runsOn narrows the archive's architectures to those of one more image.
func (f *files) runsOn(architectures []string) {
	if f.Architectures == nil {
		f.Architectures = architectures
	} else if architectures != nil {
		f.Architectures = slices.DeleteFunc(f.Architectures, func(arch string) bool { return !slices.Contains(architectures, arch) })
	}
}
