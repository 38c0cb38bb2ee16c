package programs

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"runtime"
)

const maxArchive = 256 << 20

// Archive is a published tar.gz.
type Archive struct {
	URL, SHA256 string
}

// A release is a version of one program that its makers publish in an archive.
type release struct{ program, version string }

// dir is where the release lies, in the image's directory or in a cache.
func (r release) dir(under string) string { return filepath.Join(under, r.program, r.version) }

func (r release) path(under string) string { return filepath.Join(r.dir(under), r.program) }

// fetch puts the program into the cache, which the caller has locked. Report may be nil.
func (r release) fetch(ctx context.Context, cache Cache, scratch string, from Archive, report Progress) error {
	if from.URL == "" {
		return fmt.Errorf("its maker publishes no build for %s", runtime.GOARCH)
	}
	archive := filepath.Join(scratch, "archive")
	got, err := downloadFile(ctx, from.URL, archive, maxArchive, func(done, total int64) {
		if report != nil {
			report(r.program+" "+r.version, done, total)
		}
	})
	if err != nil {
		return err
	} else if got != from.SHA256 {
		return fmt.Errorf("%s has sha256 %s, not %s", from.URL, got, from.SHA256)
	}
	if err := extract(archive, r.program, filepath.Join(scratch, r.program)); err != nil {
		return fmt.Errorf("unpack %s: %w", from.URL, err)
	}
	return publish(scratch, filepath.Join(scratch, "version"), r.dir(string(cache)), []string{r.program})
}

// extract copies one file out of a tar.gz whose sum has been checked.
func extract(archive, name, to string) error {
	file, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer file.Close()
	plain, err := gzip.NewReader(file)
	if err != nil {
		return err
	}
	for entries := tar.NewReader(plain); ; {
		entry, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return fmt.Errorf("it holds no %s", name)
		} else if err != nil {
			return err
		}
		if entry.Typeflag != tar.TypeReg || path.Clean(entry.Name) != name {
			continue
		}
		out, err := os.Create(to)
		if err != nil {
			return err
		}
		_, err = io.Copy(out, entries)
		return errors.Join(err, out.Close())
	}
}
