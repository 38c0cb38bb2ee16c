//go:build linux

package target

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"filippo.io/age"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/backup"
)

// A Series is the backups of one cluster that take each other's place. Only one Add may run on it at a time.
//
// A backup with volumes is an index. Its chunks are stored first, then their list, and the index last. They are removed in
// the opposite order, so that every index has all its chunks wherever a crash comes.
type Series struct {
	Target       Target
	Folder, Name string
	Recipients   []age.Recipient
	// Keep is how many stay. Zero keeps all.
	Keep int
	// Progress, if set, is called for each chunk of a backup, and while chunks are removed.
	Progress func()
}

// A Source takes a backup.
type Source func(context.Context) (*backup.Contents, error)

// Add stores a backup, and only then removes the oldest. A location beside an error means that only the removal failed.
func (s Series) Add(ctx context.Context, source Source) (location string, err error) {
	// Listing first spares the new one whatever the clock says, and finds a target that is away before the cluster is read.
	earlier, partial, err := s.list(ctx)
	if err != nil {
		return "", err
	}
	_ = s.remove(ctx, s.Folder, partial) // the next backup tries again
	chunks, err := s.openChunks(ctx)
	if err != nil {
		return "", err
	}
	name, location, err := s.store(ctx, source, chunks)
	if errors.Is(err, unix.ENOSPC) {
		// After another failure the chunks stay, so that the next attempt goes on from there. Here they would keep the disk full.
		chunks.forgetUse()
		return "", errors.Join(err, s.sweep(ctx, chunks))
	} else if err != nil {
		return "", err
	}
	if err := s.remove(ctx, s.Folder, s.expired(earlier, name)); err != nil {
		return location, fmt.Errorf("remove an old backup: %w", err)
	}
	return location, s.sweep(ctx, chunks)
}

// Newest returns the time of the last backup, which is zero if there is none.
func (s Series) Newest(ctx context.Context) (at time.Time, err error) {
	whole, _, err := s.list(ctx)
	if len(whole) > 0 {
		at, _ = backup.TimeOf(s.Name, whole[len(whole)-1])
	}
	return at, err
}

// list returns the backups in the order of their times, and what a crash has left of others.
func (s Series) list(ctx context.Context) (whole, partial []string, err error) {
	err = s.Target.list(ctx, s.Folder, func(name string) {
		if backup.InSeries(s.Name, name) {
			whole = append(whole, name)
		} else if rest, ok := strings.CutSuffix(name, backup.Partial); ok && backup.InSeries("."+s.Name, strings.TrimSuffix(rest, filepath.Ext(rest))) {
			partial = append(partial, name)
		}
	})
	slices.Sort(whole)
	return whole, partial, err
}

func (s Series) store(ctx context.Context, source Source, chunks *chunkFolder) (name, location string, err error) {
	contents, err := source(ctx)
	if err != nil {
		return "", "", err
	}
	defer contents.Close()
	now, encrypted := time.Now(), len(s.Recipients) > 0
	name, write := backup.FileName(s.Name, now, encrypted), contents.Write
	if len(contents.Disks) > 0 {
		name = backup.IndexName(s.Name, now, encrypted)
		write = func(to io.Writer) error { return chunks.writeIndex(ctx, to, name, contents) }
	}
	location, err = s.Target.put(ctx, s.Folder, name, backup.Encrypt(s.Recipients, write))
	return name, location, err
}

// expired returns the earlier backups that the newest pushes out.
func (s Series) expired(earlier []string, newest string) []string {
	earlier = slices.DeleteFunc(earlier, func(other string) bool { return other == newest })
	if s.Keep == 0 || len(earlier) < s.Keep {
		return nil
	}
	// Those from a clock that was ahead would otherwise stay for good.
	ahead, _ := slices.BinarySearch(earlier, newest)
	return slices.Concat(earlier[ahead:], earlier[:ahead])[:len(earlier)+1-s.Keep]
}

// sweep looks at the target again for the backups that stay, since a write that failed may have landed all the same.
func (s Series) sweep(ctx context.Context, chunks *chunkFolder) error {
	if chunks.empty() {
		return nil
	}
	kept, _, err := s.list(ctx)
	if err == nil {
		err = chunks.keepOnly(ctx, slices.DeleteFunc(kept, func(name string) bool { return !backup.IsIndex(name) }))
	}
	if err != nil {
		return fmt.Errorf("remove the chunks of old backups: %w", err)
	}
	return nil
}

func (s Series) remove(ctx context.Context, folder string, names []string) error {
	if len(names) == 0 {
		return nil
	}
	s.progress()
	return s.Target.remove(ctx, folder, names)
}

func (s Series) progress() {
	if s.Progress != nil {
		s.Progress()
	}
}
