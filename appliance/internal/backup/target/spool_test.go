//go:build linux && !unit

package target

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(data []byte) (int, error) { return f(data) }

func (s Spool) copy(ctx context.Context, to io.Writer, write func(context.Context, io.Writer) error) error {
	from, done, err := s.Open(ctx, write)
	if err != nil {
		return err
	}
	defer done()
	_, err = io.Copy(to, from)
	return err
}

// disk returns a directory with so much room beyond the database's reserve.
func disk(t *testing.T, room int) string {
	t.Helper()
	dir := t.TempDir()
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", keepFree+room)))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// openFilesIn returns the content of the files that this process has open in a directory.
func openFilesIn(t *testing.T, dir string) (content []byte) {
	t.Helper()
	descriptors, err := filepath.Glob("/proc/self/fd/*")
	must(t, err)
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, dir+"/") {
			data, err := os.ReadFile(path)
			must(t, err)
			content = append(content, data...)
		}
	}
	return content
}

func TestSpoolEndsTheBackupBeforeItsReaderBegins(t *testing.T) {
	dir, secret := disk(t, 26<<20), bytes.Repeat([]byte("a secret"), 2<<20)
	var got bytes.Buffer
	ended := false
	// The copy goes to the same disk, which has no room for both.
	copied, err := os.Create(filepath.Join(dir, "copy"))
	must(t, err)
	defer copied.Close()
	must(t, Spool{Dir: dir}.copy(t.Context(), io.MultiWriter(writerFunc(func(data []byte) (int, error) {
		if got.Len() == 0 {
			names, _ := os.ReadDir(dir)
			if held := openFilesIn(t, dir); !ended || len(names) != 1 || len(held) < len(secret) || bytes.Contains(held, []byte("a secret")) {
				t.Errorf("the backup has ended: %t; the directory has %v, and %d bytes that must be encrypted", ended, names, len(held))
			}
		}
		return got.Write(data)
	}), KeepingRoom(copied, dir)), func(_ context.Context, to io.Writer) error {
		_, err := to.Write(secret)
		ended = true
		return err
	}))
	must(t, copied.Close())
	if !bytes.Equal(got.Bytes(), secret) || len(openFilesIn(t, dir)) > 0 {
		t.Errorf("%d of %d bytes arrived, or the file is still open", got.Len(), len(secret))
	}

	broken := errors.New("broken")
	got.Reset()
	must(t, os.Remove(copied.Name()))
	err = Spool{Dir: dir}.copy(t.Context(), &got, func(_ context.Context, to io.Writer) error {
		_, err := to.Write(secret[:1<<20])
		return errors.Join(err, broken)
	})
	if !errors.Is(err, broken) || got.Len() > 0 || len(openFilesIn(t, dir)) > 0 {
		t.Errorf("a backup that fails gives %v and %d bytes, or its file is still open", err, got.Len())
	}
}

func TestSpoolWithoutRoom(t *testing.T) {
	dir, content := disk(t, 1<<20), bytes.Repeat([]byte("x"), 2<<20)
	ended := make(chan error, 4)
	write := func(_ context.Context, to io.Writer) error {
		_, err := to.Write(content)
		ended <- err
		return err
	}
	var got bytes.Buffer
	if must(t, Spool{Dir: dir, DirectLimit: time.Minute}.copy(t.Context(), &got, write)); !bytes.Equal(got.Bytes(), content) {
		t.Errorf("%d of %d bytes arrived", got.Len(), len(content))
	}

	t.Log("a reader that stalls holds the backup only up to the limit")
	stalled := writerFunc(func(data []byte) (int, error) {
		for len(ended) < cap(ended) {
			time.Sleep(time.Millisecond)
		}
		return len(data), nil
	})
	if err := (Spool{Dir: dir, DirectLimit: 50 * time.Millisecond}).copy(t.Context(), stalled, write); !strings.Contains(fmt.Sprint(err), "make room") {
		t.Errorf("got %v", err)
	}
}
