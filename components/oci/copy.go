package oci

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"

	"github.com/distribution/reference"
)

// The limits of an archive's contents.
const (
	maxIndex   = 1 << 20
	maxEntries = 65536
	maxNames   = 64
	// maxDocuments bounds the manifests and configurations together, which are kept in memory.
	maxDocuments = 32 << 20
)

// The files that name an archive's images, in Docker's layout and in the OCI's.
const dockerIndex, ociIndex = "manifest.json", "index.json"

// ErrArchive marks an archive that containerd would not import, or only without a name.
var ErrArchive = errors.New("this is not an archive of named images")

// Contents describes an archive's images.
type Contents struct {
	// Names are as the archive has them.
	Names []string
	// Architectures are those that all of them run on under Linux. It is nil if the archive does not say.
	Architectures []string
}

// FullName returns the name by which a kubelet looks for an image, such as docker.io/library/app:latest for app.
func FullName(name string) (string, error) {
	parsed, err := reference.ParseDockerRef(name)
	if err != nil {
		return "", fmt.Errorf("%.200q is not a name that a pod can use: %w", name, err)
	}
	return parsed.String(), nil
}

// Copy reads an archive in Docker's or the OCI's layout, and writes it so that containerd gives each image its full name.
// A name that is not empty is added for the archive's one image.
func Copy(to io.Writer, archive io.Reader, name string) (Contents, error) {
	out, files := tar.NewWriter(to), files{present: map[string]bool{}, documents: map[string][]byte{}}
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err == nil {
			err = files.copy(out, header, entries)
		}
		if err != nil {
			return Contents{}, fmt.Errorf("%w: read it as tar: %w", ErrArchive, err)
		}
	}
	// Where there are both, containerd goes by the OCI index.
	file, rename := dockerIndex, files.renameDocker
	if files.present["oci-layout"] {
		file, rename = ociIndex, files.renameOCI
	}
	index, err := rename(name)
	slices.Sort(files.Names)
	switch files.Names = slices.Compact(files.Names); {
	case err != nil:
		return Contents{}, fmt.Errorf("%w: %w", ErrArchive, err)
	case len(files.Names) == 0 || len(files.Names) > maxNames:
		return Contents{}, fmt.Errorf("%w: expected 1 to %d names, as `docker save NAME:TAG` writes them; --name gives one", ErrArchive, maxNames)
	}
	if err := out.WriteHeader(&tar.Header{Name: file, Mode: 0o644, Size: int64(len(index))}); err != nil {
		return Contents{}, err
	}
	_, err = out.Write(index)
	return files.Contents, errors.Join(err, out.Close())
}

// files is what has been seen of an archive.
type files struct {
	Contents
	present map[string]bool
	// documents are the small files that look like JSON.
	documents map[string][]byte
	size      int
}

// copy leaves the indexes out.
func (f *files) copy(out *tar.Writer, header *tar.Header, content io.Reader) error {
	name := path.Clean(header.Name)
	if f.present[name] = true; len(f.present) > maxEntries || len(name) > 1024 {
		return fmt.Errorf("it has more than %d files, or a path of more than 1024 bytes", maxEntries)
	}
	isIndex := name == dockerIndex || name == ociIndex
	if isIndex && header.Size > maxIndex {
		return fmt.Errorf("its %s has more than 1 MiB", name)
	}
	if header.Size <= maxIndex {
		text, err := io.ReadAll(content)
		if err != nil {
			return err
		}
		if content = bytes.NewReader(text); isIndex || f.size < maxDocuments && bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
			f.documents[name], f.size = text, f.size+len(text)
		}
	}
	if isIndex {
		return nil
	}
	if err := out.WriteHeader(header); err != nil {
		return err
	}
	_, err := io.Copy(out, content)
	return err
}

func (f *files) decode(name string, into any) error {
	if err := json.Unmarshal(f.documents[path.Clean(name)], into); err != nil {
		return fmt.Errorf("read its %.200s, of up to 1 MiB: %w", name, err)
	}
	return nil
}

func (f *files) need(names ...string) error {
	for _, name := range names {
		if !f.present[path.Clean(name)] {
			return fmt.Errorf("it lacks %.200q, so it may be cut short", name)
		}
	}
	return nil
}
