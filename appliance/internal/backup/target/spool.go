//go:build linux

package target

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"filippo.io/age"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/backup"
)

// A Spool stands between a backup and its reader, so that a slow reader keeps no snapshot of the database open.
// PostgreSQL cannot reclaim any row while one is.
type Spool struct {
	// Dir is where the backup waits: in a file without a name, encrypted with a key that is only in memory.
	Dir string
	// DirectLimit is how long a backup may take that goes straight to its reader, because Dir has no room for it.
	DirectLimit time.Duration
}

// Open runs write to its end, and returns what it wrote. If Dir has no room, it runs write a second time, beside the reader.
func (s Spool) Open(ctx context.Context, write func(context.Context, io.Writer) error) (_ io.Reader, done func(), err error) {
	key, err := age.GenerateX25519Identity()
	if err != nil {
		return nil, nil, fmt.Errorf("make a key for the backup's temporary file: %w", err)
	}
	file, err := s.fill(backup.Encrypt([]age.Recipient{key.Recipient()}, func(to io.Writer) error { return write(ctx, to) }))
	if errors.Is(err, unix.ENOSPC) {
		// A backup is wanted most when the disk is nearly full.
		direct, done := s.openDirectly(ctx, write)
		return direct, done, nil
	} else if err != nil {
		return nil, nil, err
	}
	plain, err := age.Decrypt(&draining{file: file}, key)
	if err != nil {
		file.Close()
		return nil, nil, fmt.Errorf("read the backup's temporary file: %w", err)
	}
	return plain, func() { file.Close() }, nil
}

func (s Spool) fill(write func(io.Writer) error) (*os.File, error) {
	file, err := os.CreateTemp(s.Dir, ".backup-*")
	if err != nil {
		return nil, fmt.Errorf("make the backup's temporary file: %w", err)
	}
	if err = os.Remove(file.Name()); err == nil {
		err = write(KeepingRoom(file, s.Dir))
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// openDirectly goes through a pipe, so that write ends at the limit even while the reader takes nothing.
func (s Spool) openDirectly(ctx context.Context, write func(context.Context, io.Writer) error) (_ io.Reader, done func()) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.DirectLimit, fmt.Errorf(
		"the disk of %s has no room to hold the backup, and it was not read within %s: make room, or send it somewhere faster", s.Dir, s.DirectLimit))
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { writer.CloseWithError(context.Cause(ctx)) })
	var writing sync.WaitGroup
	writing.Go(func() {
		err := write(ctx, writer)
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		writer.CloseWithError(err)
	})
	return reader, func() {
		cancel()
		writing.Wait()
	}
}

// draining reads a file from its start and frees what it has read, so that a copy to the same disk does not need the room twice.
type draining struct {
	file   *os.File
	offset int64
}

func (d *draining) Read(into []byte) (int, error) {
	n, err := d.file.ReadAt(into, d.offset)
	const step = 4 << 20
	if passed := (d.offset + int64(n)) / step; passed > d.offset/step {
		// Where the file system cannot do this, the room comes back at the end.
		_ = unix.Fallocate(int(d.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, passed*step)
	}
	d.offset += int64(n)
	return n, err
}
