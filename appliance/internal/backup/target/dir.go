//go:build linux

package target

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/reserve"
	"github.com/berth/berth/internal/durable"
)

// keepFree is what backups leave free on the disk of the state directory, since PostgreSQL stops when that is full.
const keepFree = 256 << 20

// Dir is a target in a directory, which is made if it is missing.
type Dir struct {
	Path string
	// State is the daemon's state directory.
	State string
}

func (d Dir) put(_ context.Context, folder, name string, write func(io.Writer) error) (string, error) {
	dir := filepath.Join(d.Path, folder)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", fmt.Errorf("make the directory for backups: %w", err)
	}
	path := filepath.Join(dir, name)
	err := backup.WriteFile(path, func(file io.Writer) error {
		if SameDisk(dir, d.State) {
			file = KeepingRoom(file, dir)
		}
		return write(file)
	})
	if err != nil {
		return "", err
	}
	return path, durable.SyncDir(filepath.Dir(dir))
}

func (d Dir) get(_ context.Context, folder, name string) (io.ReadCloser, error) {
	return os.Open(filepath.Join(d.Path, folder, name))
}

func (d Dir) list(_ context.Context, folder string, visit func(name string)) error {
	dir, err := os.Open(filepath.Join(d.Path, folder))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	defer dir.Close() // it may be nil
	for err == nil {
		var names []string
		names, err = dir.Readdirnames(1024)
		for _, name := range names {
			visit(name)
		}
	}
	if !errors.Is(err, io.EOF) {
		return fmt.Errorf("list the backups: %w", err)
	}
	return nil
}

func (d Dir) remove(_ context.Context, folder string, names []string) error {
	dir := filepath.Join(d.Path, folder)
	for _, name := range names {
		if err := os.Remove(filepath.Join(dir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return durable.SyncDir(dir)
}

// SameDisk reports whether two paths exist on one file system.
func SameDisk(a, b string) bool {
	var first, second unix.Stat_t
	return unix.Stat(a, &first) == nil && unix.Stat(b, &second) == nil && first.Dev == second.Dev
}

// Room returns an error unless the disk of dir can take so many bytes and still leave room for PostgreSQL.
func Room(dir string, bytes int64) error {
	free, err := reserve.FreeDisk(dir)
	if err == nil && free-bytes < keepFree {
		err = fmt.Errorf("%w: the disk of %s must keep %d MiB for the database; free some of it", unix.ENOSPC, dir, keepFree>>20)
	}
	return err
}

// KeepingRoom returns a writer that fails when the disk of dir has no more Room.
func KeepingRoom(to io.Writer, dir string) io.Writer { return sparing{to, dir} }

type sparing struct {
	to  io.Writer
	dir string
}

func (s sparing) Write(data []byte) (int, error) {
	if err := Room(s.dir, int64(len(data))); err != nil {
		return 0, err
	}
	return s.to.Write(data)
}
