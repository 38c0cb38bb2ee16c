//go:build linux

package agent

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/internal/fsutil"
)

const (
	// carriedDir is where Berth's own guest image has the programs.
	carriedDir  = "/usr/lib/berth/node"
	programsDir = wire.DataDir + "/programs"
	// fetchTimeout allows for a daemon that has to fetch the programs itself first.
	fetchTimeout = 15 * time.Minute
)

// An installer finds or downloads the node's programs.
type installer struct {
	daemon *daemon
	log    *slog.Logger
	// carried has the programs that the machine came with.
	carried string
	// lastRuntime is the sha256 of the runtime that it last downloaded.
	lastRuntime string
}

// find returns a directory of programs.
func (in *installer) find(ctx context.Context, name, kind string) (string, error) {
	dir := filepath.Join(programsDir, name)
	for _, dir := range []string{filepath.Join(in.carried, name), dir} {
		if fsutil.Exists(dir) {
			return dir, nil
		}
	}
	pins, err := in.pins(ctx, kind)
	if err != nil {
		return "", err
	}
	return dir, in.install(ctx, dir, kind, pins)
}

// pins asks the daemon what it has of a kind of programs.
func (in *installer) pins(ctx context.Context, kind string) ([]wire.Program, error) {
	return call[[]wire.Program](ctx, in.daemon, fetchTimeout, wire.ProgramsPath+downloads.Arch()+"/"+kind, nil)
}

// install gives a directory its name only when it is whole and checked. Until then it keeps what it has downloaded.
func (in *installer) install(ctx context.Context, dir, kind string, pins []wire.Program) error {
	staging, parts := filepath.Join(programsDir, "partial"), filepath.Join(programsDir, "downloads")
	if err := errors.Join(os.RemoveAll(staging), os.MkdirAll(staging, 0o755), os.MkdirAll(parts, 0o700)); err != nil {
		return err
	}
	root, err := os.OpenRoot(staging)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := in.daemon.downloadAll(ctx, pins, parts, root); err != nil {
		return err
	}
	for _, pin := range pins {
		if kind == "runtime" {
			archive := filepath.Join(staging, pin.Name)
			if err := errors.Join(Unpack(archive, staging), os.Remove(archive)); err != nil {
				return fmt.Errorf("unpack %s: %w", pin.Name, err)
			}
		}
	}
	return errors.Join(os.RemoveAll(dir), os.Rename(staging, dir), os.RemoveAll(parts))
}

func store(root *os.Root, name string, mode os.FileMode, content io.Reader) error {
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Sync(), file.Close())
}

// Unpack writes the plain files of a runtime's archive into a directory.
func Unpack(path, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	archive, err := os.Open(path)
	if err != nil {
		return err
	}
	defer archive.Close()
	plain, err := zstd.NewReader(archive)
	if err != nil {
		return err
	}
	defer plain.Close()
	for files := tar.NewReader(plain); ; {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil && header.Typeflag == tar.TypeReg {
			err = store(root, header.Name, header.FileInfo().Mode().Perm(), files)
		}
		if err != nil {
			return err
		}
	}
}
