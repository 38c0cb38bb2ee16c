//go:build linux

package process

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/internal/sleep"
)

const (
	// maxLog is the size at which a log is rotated. One older file is kept.
	maxLog = 10 << 20
	// maxTail bounds how far back a log's last lines are looked for.
	maxTail = 4 << 20
)

// RotateLog moves a full log's contents to path.1. It copies and truncates, because the writer keeps its file open.
func RotateLog(path string) error {
	if info, err := os.Stat(path); err != nil || info.Size() < maxLog {
		return nil //nolint:nilerr // a log that was never written needs no rotation
	}
	older, err := os.OpenFile(path+".1", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err == nil {
		err = errors.Join(CopyLog(context.Background(), older, path, -1, false), older.Close())
	}
	// On a full disk the copy fails, and that is when the truncation matters most.
	if err := errors.Join(err, os.Truncate(path, 0)); err != nil {
		return fmt.Errorf("rotate %s: %w", path, err)
	}
	return nil
}

// LastLine returns the end of a log, for an error message.
func LastLine(path string) string {
	var line strings.Builder
	if err := CopyLog(context.Background(), &line, path, 1, false); err != nil {
		return err.Error()
	}
	return strings.ToValidUTF8(strings.TrimSpace(line.String()[:min(line.Len(), 500)]), "")
}

// CopyLog writes a log's last tail lines to w, or all of it if tail is negative.
// With follow it goes on, across rotations, until ctx ends.
func CopyLog(ctx context.Context, w io.Writer, path string, tail int, follow bool) error {
	log, opened, err := openLog(path)
	if err != nil {
		return err
	}
	defer func() { log.Close() }()
	offset := int64(0)
	if tail >= 0 {
		if offset, err = tailOffset(log, opened.Size(), tail); err != nil {
			return err
		}
	}
	for {
		copied, err := io.Copy(w, io.NewSectionReader(log, offset, math.MaxInt64-offset))
		if offset += copied; err != nil || !follow {
			return err
		}
		if !sleep.For(ctx, 250*time.Millisecond) {
			return nil
		}
		if now, err := os.Lstat(path); err == nil && (!os.SameFile(now, opened) || now.Size() < offset) {
			log.Close()
			if log, opened, err = openLog(path); err != nil {
				return err
			}
			offset = 0
		}
	}
}

// openLog opens nothing but a plain file, since a confined program may own the directory.
func openLog(path string) (*os.File, os.FileInfo, error) {
	log, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := log.Stat()
	if err != nil || !info.Mode().IsRegular() {
		log.Close()
		return nil, nil, errors.Join(err, fmt.Errorf("%s is not a plain file", path))
	}
	return log, info, nil
}

func tailOffset(log *os.File, size int64, lines int) (int64, error) {
	if lines == 0 {
		return size, nil
	}
	start := max(size-maxTail, 0)
	end, err := io.ReadAll(io.NewSectionReader(log, start, size-start))
	if err != nil {
		return 0, err
	}
	cut := len(bytes.TrimSuffix(end, []byte("\n")))
	for ; lines > 0 && cut >= 0; lines-- {
		cut = bytes.LastIndexByte(end[:cut], '\n')
	}
	return start + int64(cut) + 1, nil
}
