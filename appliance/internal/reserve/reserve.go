//go:build linux

// Package reserve holds some of the state directory's disk back, and gives that up when the disk is nearly full.
// PostgreSQL needs room even to delete.
package reserve

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/sleep"
)

const (
	size = 128 << 20
	// With the reserve, the disk counts as full below fullBelow, and no longer from Enough on.
	fullBelow = 192 << 20
	// Enough is what has to be free for a full disk to be used again.
	Enough = 256 << 20
)

// Reserve is for one directory.
type Reserve struct {
	Dir string
	Log *slog.Logger

	// file has no name, so that a crash gives its space back and no copy of the directory has it.
	file *os.File
	// held is zero if the file system cannot set space aside.
	held int64
	full atomic.Bool
}

// Full reports whether only what frees space should be written. Any goroutine may call it.
func (r *Reserve) Full() bool { return r.full.Load() }

// Keep looks at the disk until ctx ends.
func (r *Reserve) Keep(ctx context.Context) {
	defer r.release()
	for ok := true; ok; ok = sleep.For(ctx, time.Second/2) {
		r.look()
	}
}

// FreeDisk returns the bytes that any user may still write to a directory's disk.
func FreeDisk(dir string) (int64, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return 0, fmt.Errorf("measure the free disk space: %w", err)
	}
	return int64(disk.Bavail * uint64(disk.Bsize)), nil
}

func (r *Reserve) look() {
	free, err := FreeDisk(r.Dir)
	if err != nil {
		return
	}
	free += r.held
	switch {
	case free < fullBelow:
		r.release()
		if !r.full.Swap(true) {
			r.Log.Error("the disk is full, so clusters take only deletions and small changes", "dir", r.Dir)
		}
	case free >= Enough:
		if r.full.Swap(false) {
			r.Log.Info("the disk has free space again, so clusters take all writes", "dir", r.Dir)
		}
		if r.file == nil {
			r.take()
		}
	}
}

func (r *Reserve) take() {
	file, err := os.CreateTemp(r.Dir, ".reserve")
	if err != nil {
		return
	}
	r.file = file
	// A file system that cannot set space aside goes without, and is not asked again.
	if err := errors.Join(os.Remove(file.Name()), unix.Fallocate(int(file.Fd()), 0, 0, size)); err == nil {
		r.held = size
	} else if !errors.Is(err, unix.EOPNOTSUPP) {
		r.release()
	}
}

func (r *Reserve) release() {
	if r.file != nil {
		r.file.Close()
		r.file, r.held = nil, 0
	}
}
