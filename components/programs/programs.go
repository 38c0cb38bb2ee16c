// Package programs finds the programs that Berth runs, and fetches those that the host lacks into a cache.
//
// The first source that has a program wins: a path in the configuration, the image's own copy, the cache,
// the host's own, conda-forge when micromamba is on the PATH, and its maker's release.
package programs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

// ErrMissing reports a program that is not on this machine but might be fetched.
var ErrMissing = errors.New("not installed")

// Progress is told how a fetch is going. Total is zero where it is not known. Calls do not overlap.
type Progress func(step string, done, total int64)

// Cache is the directory that fetched programs are kept in. Appliances may share one.
type Cache string

// lock gives the caller the cache to itself, with an empty scratch directory, until it calls unlock.
func (c Cache) lock(ctx context.Context) (scratch string, unlock func(), err error) {
	if err := os.MkdirAll(string(c), 0o755); err != nil {
		return "", nil, fmt.Errorf("make the cache: %w; run as root, or set BERTH_CACHE_DIR", err)
	}
	lock := flock.New(filepath.Join(string(c), "lock"))
	if _, err := lock.TryLockContext(ctx, 200*time.Millisecond); err != nil {
		return "", nil, fmt.Errorf("lock the cache: %w; run as root, or set BERTH_CACHE_DIR", err)
	}
	scratch = filepath.Join(string(c), "partial")
	unlock = func() {
		os.RemoveAll(scratch)
		lock.Close()
	}
	if err := errors.Join(os.RemoveAll(scratch), os.Mkdir(scratch, 0o700)); err != nil {
		unlock()
		return "", nil, fmt.Errorf("prepare the cache: %w", err)
	}
	return scratch, unlock, nil
}

// findOrFetch calls fetch, with the cache to itself, if find says that a program is missing.
func findOrFetch[T any](ctx context.Context, cache Cache, find func() (T, error), fetch func(scratch string, missing error) error) (T, error) {
	found, missing := find()
	if !errors.Is(missing, ErrMissing) {
		return found, missing
	}
	scratch, unlock, err := cache.lock(ctx)
	if err != nil {
		return found, err
	}
	defer unlock()
	// Whoever held the lock may have fetched it.
	if found, err := find(); !errors.Is(err, ErrMissing) {
		return found, err
	}
	if err := fetch(scratch, missing); err != nil {
		return found, err
	}
	return find()
}

// conda installs packages from conda-forge under prefix. micromamba checks each against the channel's sha256.
func conda(ctx context.Context, scratch, prefix, step string, report Progress, packages ...string) error {
	micromamba, err := exec.LookPath("micromamba")
	if err != nil {
		return errors.New("micromamba is not on the PATH")
	}
	downloads := filepath.Join(scratch, "packages")
	args := []string{"create", "--yes", "--log-level", "error", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"}
	command := exec.CommandContext(ctx, micromamba, append(args, packages...)...)
	command.Env = append(os.Environ(), "CONDA_PKGS_DIRS="+downloads, "MAMBA_ROOT_PREFIX="+filepath.Join(scratch, "root"), "MAMBA_REGISTER_ENVS=false")
	var complaint strings.Builder
	command.Stderr = &complaint
	finished := make(chan error, 1)
	go func() { finished <- command.Run() }()
	for tick := time.Tick(250 * time.Millisecond); ; {
		report(step, treeSize(downloads), 0)
		select {
		case err := <-finished:
			if err != nil {
				return fmt.Errorf("micromamba: %w: %.300s", err, strings.Join(strings.Fields(complaint.String()), " "))
			}
			return nil
		case <-tick:
		}
	}
}

func treeSize(dir string) (size int64) {
	// Files come and go during the walk, and the sum is only for show.
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		if info, err := os.Lstat(path); err == nil {
			size += info.Size()
		}
		return nil
	})
	return size
}

// realProgram follows links, which lead nowhere in a confined process's root, and checks the program at their end.
func realProgram(path string) (string, error) {
	path, err := filepath.EvalSymlinks(path)
	if err == nil {
		err = checkPrograms(filepath.Split(path))
	}
	if err != nil {
		return "", err
	}
	return path, nil
}

// checkPrograms returns an error unless dir holds each name as a file that any user may run.
func checkPrograms(dir string, names ...string) error {
	for _, name := range names {
		path := filepath.Join(dir, name)
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		if !info.Mode().IsRegular() || info.Mode().Perm()&0o005 != 0o005 {
			return fmt.Errorf("%s cannot be run by other users than its owner: run chmod 755 on it", path)
		}
	}
	return nil
}
