//go:build linux

// Package logbook keeps PID 1's log: in memory until there is a disk, and in a file from then on.
package logbook

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/berth/berth/components/process"
)

// maxEarly bounds the log of a machine that never gets a disk. The first lines stay, as they hold the cause.
const maxEarly = 1 << 20

// A Book is an io.Writer for any goroutine. The zero value is ready.
type Book struct {
	mu    sync.Mutex
	early []byte
	file  *os.File
}

func (b *Book) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.file != nil {
		rotated := process.RotateLog(b.file.Name())
		n, err := b.file.Write(line)
		return n, errors.Join(rotated, err)
	}
	if len(b.early)+len(line) <= maxEarly {
		b.early = append(b.early, line...)
	}
	return len(line), nil
}

// Attach appends what was written so far to a file, and goes on there.
func (b *Book) Attach(path string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return fmt.Errorf("open the log: %w", err)
	}
	_, err = file.Write(b.early)
	b.file, b.early = file, nil
	return err
}

// Detach closes the file, so that its disk can be unmounted.
func (b *Book) Detach() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.file != nil {
		b.file.Close()
		b.file = nil
	}
}
