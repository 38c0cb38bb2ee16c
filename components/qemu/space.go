//go:build linux

package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/durable"
)

const (
	// maxReserve bounds the tenth of the file system that guests' sparse disks must leave to PostgreSQL and the clusters.
	maxReserve = 4 << 30
	// partSuffix marks a file that is still being written.
	partSuffix = ".part"
	maxChunk   = 64 << 20
)

// A hostDisk is the directory of the guests, as a part of the host's file system.
type hostDisk string

func (d hostDisk) space() (free, reserve int64, err error) {
	var system unix.Statfs_t
	if err := unix.Statfs(string(d), &system); err != nil {
		return 0, 0, fmt.Errorf("measure the guests' file system: %w", err)
	}
	return int64(system.Bavail) * system.Bsize, min(int64(system.Blocks)*system.Bsize/10, maxReserve), nil
}

// CheckSpace returns an error if the host's disk is too full for one more guest.
func (h *Host) CheckSpace() error {
	free, reserve, err := h.disk.space()
	if err == nil && free < 2*reserve {
		err = fmt.Errorf("the host's disk has %d MiB free, and a new guest needs %d", free>>20, 2*reserve>>20)
	}
	return err
}

// store writes a large file, which appears whole and durable or not at all. It leaves the reserve alone.
// complete, if it is not nil, says at the end of the content whether that was all of it.
func (d hostDisk) store(ctx context.Context, path string, mode fs.FileMode, content io.Reader, complete func() error) error {
	file, err := os.OpenFile(path+partSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return err
	}
	err = errors.Join(d.fill(ctx, file, content), file.Chmod(mode), file.Close())
	if err == nil && complete != nil {
		err = complete()
	}
	if err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	return durable.SyncDir(filepath.Dir(path))
}

// fill flushes after each chunk, since one flush of gigabytes at the end could not be cut short.
func (d hostDisk) fill(ctx context.Context, file *os.File, content io.Reader) error {
	for ctx.Err() == nil {
		free, reserve, err := d.space()
		if err != nil {
			return err
		} else if free <= reserve {
			return fmt.Errorf("the host's disk is nearly full, with %d MiB free", free>>20)
		}
		if _, err := io.CopyN(file, content, min(free-reserve, maxChunk)); errors.Is(err, io.EOF) {
			return file.Sync()
		} else if err := errors.Join(err, file.Sync()); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// A spaceGuard pauses one guest while its disk grows into the reserve, and lets it go on when there is room.
type spaceGuard struct {
	disk hostDisk
	file string
	// stored is how much of the host's disk the file took at the last look.
	stored int64
}

func allocated(path string) int64 {
	var file unix.Stat_t
	_ = unix.Stat(path, &file) // a missing file takes nothing
	return file.Blocks * 512
}

// look returns whether the guest is paused now. It also resumes one that QEMU paused for a failed write, or that a crashed daemon left paused.
func (s *spaceGuard) look(vm *vm) (paused bool, err error) {
	before := s.stored
	s.stored = allocated(s.file)
	free, reserve, errSpace := s.disk.space()
	paused, err = vm.paused()
	switch err := errors.Join(err, errSpace); {
	case err != nil:
		return paused, err
	case !paused && free < reserve && s.stored > before:
		return true, vm.pause()
	case paused && free >= reserve+reserve/4: // the margin keeps it from being paused again at once
		return false, vm.resume()
	}
	return paused, nil
}
