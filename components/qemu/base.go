//go:build linux

package qemu

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	basePrefix = "base-"
	// baseKept is how long a copy outlasts the start of its last guest, so that a series of short rentals copies once.
	baseKept = time.Hour
)

// baseFiles holds a copy of each image and Berth binary that a guest was started with, named by its sha256.
// An update replaces the originals, while a disk is valid only on top of its own image, and saved memory only beside its own binary.
type baseFiles struct {
	disk hostDisk

	mu   sync.Mutex
	used []baseUse
}

// A baseUse remembers an original's sum, which takes long to compute.
type baseUse struct {
	original os.FileInfo
	sum      string
	at       time.Time
}

func (b *baseFiles) path(sum string) string { return filepath.Join(string(b.disk), basePrefix+sum) }

// keep copies a file unless that was done before, and returns its sum.
func (b *baseFiles) keep(ctx context.Context, path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	at := slices.IndexFunc(b.used, func(u baseUse) bool {
		return os.SameFile(u.original, info) && u.original.ModTime().Equal(info.ModTime())
	})
	if at < 0 {
		hash := sha256.New()
		if _, err := io.Copy(hash, io.NewSectionReader(file, 0, info.Size())); err != nil {
			return "", err
		}
		at, b.used = len(b.used), append(b.used, baseUse{original: info, sum: hex.EncodeToString(hash.Sum(nil))})
	}
	use := &b.used[at]
	use.at = time.Now()
	if _, err := os.Stat(b.path(use.sum)); err == nil {
		return use.sum, nil
	}
	// Each guest's QEMU reads it as a user of its own.
	if err := b.disk.store(ctx, b.path(use.sum), 0o444, file, nil); err != nil {
		return "", fmt.Errorf("keep a copy of %s: %w", path, err)
	}
	return use.sum, nil
}

// prune removes the copies that are not needed and were not used lately, and any that a crash left unfinished.
func (b *baseFiles) prune(needed []string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used = slices.DeleteFunc(b.used, func(u baseUse) bool { return time.Since(u.at) > baseKept })
	for _, use := range b.used {
		needed = append(needed, use.sum)
	}
	entries, err := os.ReadDir(string(b.disk))
	for _, entry := range entries {
		if sum, ok := strings.CutPrefix(entry.Name(), basePrefix); ok && !entry.IsDir() && !slices.Contains(needed, sum) {
			err = errors.Join(err, os.Remove(b.path(sum)))
		}
	}
	return err
}
