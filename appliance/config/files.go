package config

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config/internal/userdata"
	"github.com/berth/berth/appliance/config/internal/yamltree"
	"github.com/berth/berth/internal/bounded"
)

// FilesDir is the one directory in which the image carries out write_files.
const FilesDir = "/etc/berth"

const (
	maxFiles     = 256
	maxFilesSize = 4 << 20
)

// Files are contents by their paths below FilesDir. They hold keys, so they are no part of a Config.
type Files map[string][]byte

// A writtenFile is an item of write_files.
type writtenFile struct {
	Path     string         `json:"path"`
	Content  *yamltree.Node `json:"content"`
	Encoding string         `json:"encoding"`
	Append   bool           `json:"append"`
	Source   struct {
		URI     string         `json:"uri"`
		Headers *yamltree.Node `json:"headers"`
	} `json:"source"`
	// Only root reads the files, and they are there before anything runs.
	Owner       *yamltree.Node `json:"owner"`
	Permissions *yamltree.Node `json:"permissions"`
	Defer       *yamltree.Node `json:"defer"`
}

func (in *reading) writeFiles(node *yamltree.Node) error {
	for _, item := range node.AsList() {
		// Seeds for other systems have files of every kind, and no fault in one of those may cost the machine its seed.
		name, below := strings.CutPrefix(path.Join("/", strings.TrimSpace(item.Get("path").Text)), FilesDir+"/")
		if !below {
			in.warn(item.At.Say("write_files: %.200q is ignored: Berth writes only below %s", item.Get("path").Text, FilesDir))
		} else if err := in.writeFile(name, item); err != nil {
			return err
		}
	}
	return nil
}

func (in *reading) writeFile(name string, item *yamltree.Node) error {
	var file writtenFile
	var decoder yamltree.Decoder
	if err := decoder.Decode(item, &file, "write_files"); err != nil {
		return err
	}
	content, err := file.read(in.fetch)
	if err == nil {
		if file.Append {
			content = slices.Concat(in.files[name], content)
		}
		err = in.files.add(name, content)
	}
	if err != nil {
		return item.At.Errorf("write_files: %.200s: %w", file.Path, err)
	}
	return nil
}

// read never quotes the content in an error.
func (f writtenFile) read(fetch func(address string) ([]byte, error)) (content []byte, err error) {
	switch {
	case f.Source.Headers != nil:
		return nil, errors.New("Berth sends no headers: put the file under content")
	case f.Source.URI != "" && fetch == nil:
		return nil, errors.New("nothing can be fetched here: put the file under content")
	case f.Source.URI != "":
		return fetch(f.Source.URI)
	case f.Content == nil:
		return []byte{}, nil
	case f.Content.Kind != yamltree.Scalar:
		return nil, errors.New(`expected text: write "content: |", and indent the lines below it`)
	}
	content = []byte(f.Content.Text)
	encoding := strings.NewReplacer("gzip", "gz", "base64", "b64").Replace(strings.ToLower(f.Encoding))
	if !slices.Contains([]string{"", "text/plain", "b64", "gz", "gz+b64"}, encoding) {
		return nil, fmt.Errorf("the encoding %.32q is not known: use b64, gzip or gzip+b64", f.Encoding)
	}
	if strings.HasSuffix(encoding, "b64") {
		if content, err = userdata.DecodeBase64(content); err != nil {
			return nil, errors.New("its content is not base64")
		}
	}
	if !strings.HasPrefix(encoding, "gz") {
		return content, nil
	}
	packed, err := gzip.NewReader(bytes.NewReader(content))
	if err != nil {
		return nil, errors.New("its content is not gzip")
	}
	return bounded.Read("its content", packed, maxFilesSize)
}

func (f Files) add(name string, content []byte) error {
	f[name] = content
	size := 0
	for other := range maps.Keys(f) {
		if size += len(f[other]); strings.HasPrefix(other, name+"/") || strings.HasPrefix(name, other+"/") {
			return fmt.Errorf("%.200s is written too, and one is the other's directory", path.Join(FilesDir, other))
		}
	}
	switch {
	case len(name) > 255 || !fs.ValidPath(name):
		return errors.New("its path is too long")
	case len(f) > maxFiles || size > maxFilesSize:
		return fmt.Errorf("there may be %d files, with %d MiB together", maxFiles, maxFilesSize>>20)
	}
	return nil
}
