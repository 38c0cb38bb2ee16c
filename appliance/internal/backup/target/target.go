//go:build linux

// Package target is where the daemon keeps backups: a directory or an S3 bucket.
package target

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"filippo.io/age"

	"github.com/berth/berth/appliance/internal/backup"
)

// A Target keeps files in folders.
type Target interface {
	// put stores all that write writes, or nothing, and returns where.
	put(ctx context.Context, folder, name string, write func(io.Writer) error) (location string, err error)
	list(ctx context.Context, folder string) (names []string, err error)
	remove(ctx context.Context, folder, name string) error
}

// A Series is the backups of one cluster that take each other's place.
type Series struct {
	Target       Target
	Folder, Name string
	Recipients   []age.Recipient
	// Keep is how many stay. Zero keeps all.
	Keep int
}

// Add stores a backup, and only then removes the oldest. A location beside an error means that only the removal failed.
func (s Series) Add(ctx context.Context, write func(io.Writer) error) (location string, err error) {
	// Listing first spares the new one whatever the clock says, and finds a target that is away before the cluster is read.
	earlier, err := s.Target.list(ctx, s.Folder)
	if err != nil {
		return "", err
	}
	name := backup.FileName(s.Name, time.Now(), len(s.Recipients) > 0)
	if location, err = s.Target.put(ctx, s.Folder, name, backup.Encrypt(s.Recipients, write)); err != nil {
		return "", err
	}
	earlier = slices.DeleteFunc(earlier, func(other string) bool { return other == name || !backup.InSeries(s.Name, other) })
	slices.Sort(earlier)
	// Those from a clock that was ahead would otherwise stay for good.
	ahead, _ := slices.BinarySearch(earlier, name)
	earlier = slices.Concat(earlier[ahead:], earlier[:ahead])
	for ; s.Keep > 0 && len(earlier) >= s.Keep; earlier = earlier[1:] {
		if err := s.Target.remove(ctx, s.Folder, earlier[0]); err != nil {
			return location, fmt.Errorf("remove an old backup: %w", err)
		}
	}
	return location, nil
}
