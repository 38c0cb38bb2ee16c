// Package oci writes and reads archives of container images.
package oci

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"

	reference "github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// Write writes an image that holds only a static program, as its entrypoint /program. The archive is in the format of
// `docker save`, and depends on nothing but the arguments. arch is spelled as in GOARCH.
func Write(w io.Writer, name, arch string, program []byte) error {
	tag, err := reference.NewTag(name)
	if err != nil {
		return fmt.Errorf("name the image: %w", err)
	}
	image, err := imageOf(arch, program)
	if err == nil {
		err = tarball.Write(tag, image, w)
	}
	if err != nil {
		return fmt.Errorf("write the image %s: %w", name, err)
	}
	return nil
}

func imageOf(arch string, program []byte) (v1.Image, error) {
	var files bytes.Buffer
	archive := tar.NewWriter(&files)
	if err := archive.WriteHeader(&tar.Header{Name: "program", Mode: 0o755, Size: int64(len(program))}); err != nil {
		return nil, err
	}
	_, err := archive.Write(program)
	if err := errors.Join(err, archive.Close()); err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(files.Bytes())), nil
	}, tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{Entrypoint: []string{"/program"}},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}
