//go:build linux

package update

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/fsutil"
)

// The directories in an Updater's Dir.
const (
	// beforeDir is whole, or absent.
	beforeDir = "before"
	// scratchDir holds nothing to keep.
	scratchDir = "scratch"

	// reserve is left free for the database.
	reserve = 256 << 20
)

// diskDirs returns the directories below Stored that hold tenants' disks and daily backups. They are large, no update migrates them,
// and to put an older copy back would lose what was written to them.
func diskDirs() []string { return []string{"berth/guests", "berth/volumes", "berth/daily"} }

// copyTree copies a directory with its owners and holes, but without some paths below it. The copy appears whole or not at all.
func (u *Updater) copyTree(from, to string, without []string) error {
	scratch := u.path(scratchDir)
	if err := errors.Join(os.RemoveAll(scratch), os.MkdirAll(u.Dir, 0o700), os.MkdirAll(filepath.Dir(to), 0o755)); err != nil {
		return err
	}
	if err := u.copyWithout(from, scratch, without); err != nil {
		return errors.Join(err, os.RemoveAll(scratch))
	}
	if err := u.flush(); err != nil {
		return err
	}
	if err := os.Rename(scratch, to); err != nil {
		return err
	}
	return u.flush()
}

// copyWithout makes the directories on the way to the left-out paths itself, since cp cannot leave anything out.
func (u *Updater) copyWithout(from, to string, without []string) error {
	if len(without) == 0 {
		_, err := u.Run("/usr/bin/cp", "--archive", "--no-target-directory", from, to)
		return err
	}
	var stat unix.Stat_t
	entries, err := os.ReadDir(from)
	if err := errors.Join(err, unix.Stat(from, &stat), os.Mkdir(to, 0o700)); err != nil {
		return err
	}
	for _, entry := range entries {
		if slices.Contains(without, entry.Name()) {
			continue
		}
		var below []string
		for _, path := range without {
			if rest, ok := strings.CutPrefix(path, entry.Name()+"/"); ok {
				below = append(below, rest)
			}
		}
		if err := u.copyWithout(filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name()), below); err != nil {
			return err
		}
	}
	return errors.Join(os.Chown(to, int(stat.Uid), int(stat.Gid)), unix.Chmod(to, stat.Mode&^unix.S_IFMT))
}

// carryDisks moves the disks, as they are now, into the copy that is about to be put back.
func (u *Updater) carryDisks() error {
	for _, dir := range diskDirs() {
		from, to := filepath.Join(u.Stored, dir), filepath.Join(u.path(beforeDir), dir)
		if !fsutil.Exists(from) {
			continue
		}
		if err := errors.Join(os.RemoveAll(to), os.MkdirAll(filepath.Dir(to), 0o700)); err != nil {
			return err
		}
		if err := os.Rename(from, to); err != nil {
			return err
		}
	}
	return u.flush()
}

// restore puts the copy from before a trial back, if there is one. After a power cut, the same call finishes.
func (u *Updater) restore() (restored bool, err error) {
	if !fsutil.Exists(u.path(beforeDir)) {
		return false, nil
	}
	if fsutil.Exists(u.Stored) {
		if err := errors.Join(u.carryDisks(), os.RemoveAll(u.path(scratchDir))); err != nil {
			return false, err
		}
		if err := os.Rename(u.Stored, u.path(scratchDir)); err != nil {
			return false, err
		}
	}
	return true, os.Rename(u.path(beforeDir), u.Stored)
}

// tidy removes what an attempt left. The copy goes by a rename, so that a part of it is never taken for the whole.
func (u *Updater) tidy() error {
	if err := os.RemoveAll(u.path(scratchDir)); err != nil {
		return err
	}
	if err := os.Rename(u.path(beforeDir), u.path(scratchDir)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return errors.Join(os.RemoveAll(u.path(scratchDir)), os.RemoveAll(u.path(reasonFile)))
}

// stranded returns the versions of Kubernetes that are in use, and that only the running root has.
func (u *Updater) stranded(inUse, carried []string) []string {
	return slices.DeleteFunc(slices.Clone(u.Release.Kubernetes), func(version string) bool {
		return !slices.Contains(inUse, version) || slices.Contains(carried, version) || fsutil.Exists(filepath.Join(u.KubernetesCache, version))
	})
}

func (u *Updater) checkSpace(need int64) error {
	var space unix.Statfs_t
	if err := unix.Statfs(u.Stored, &space); err != nil {
		return err
	}
	if free := int64(space.Bavail) * space.Bsize; need > 0 && free < need+reserve {
		return fmt.Errorf("it needs %s free on the data partition, which has %s: delete a cluster, or enlarge the disk and restart",
			humanize.IBytes(uint64(need+reserve)), humanize.IBytes(uint64(free)))
	}
	return nil
}

// usage estimates what a copy of a directory takes. A file that goes away meanwhile takes nothing.
func usage(dir string) (size int64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat unix.Stat_t
		if unix.Lstat(path, &stat) == nil {
			size += max(stat.Blocks*512, stat.Size)
		}
		return nil
	})
	return size
}
