//go:build linux

// Package store keeps one cluster's volumes in a directory, and serves them to its nodes.
//
// A volume is a directory with a sparse raw disk and a record. It gets its name only when it is whole, and its file system is
// made before that. Nothing formats it afterwards, and nothing here mounts it.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/durable"
)

// ErrNoRoom reports that the disk has no more than Options.KeepFree left.
var ErrNoRoom = errors.New("the appliance's disk for volumes is full")

// Options describe a store.
type Options struct {
	// Dir is made with the first volume.
	Dir string
	// KeepFree is how many bytes of the disk volumes leave to others.
	KeepFree int64
	// Shared is true if another appliance may take the directory over, so that no write may linger in this machine's cache.
	Shared bool
	// MakeFS puts a file system on a new disk. Nil means ext4.
	MakeFS func(ctx context.Context, disk string) error
}

// Store reads its records afresh each time, since another appliance may have had them. It is safe for concurrent use.
type Store struct {
	options Options
	// mu is locked while a record or the directory changes.
	mu        sync.Mutex
	snapshots snapshots
}

// New touches no file.
func New(options Options) *Store {
	if options.MakeFS == nil {
		options.MakeFS = makeExt4
	}
	return &Store{options: options}
}

func (s *Store) dir(name string) volumeDir { return volumeDir(filepath.Join(s.options.Dir, name)) }

// names leaves out the volumes that are being made or removed.
func (s *Store) names() (names []string, err error) {
	entries, err := os.ReadDir(s.options.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list the volumes: %w", err)
	}
	for _, entry := range entries {
		if CheckName(entry.Name()) == nil {
			names = append(names, entry.Name())
		}
	}
	return names, nil
}

// List returns the volumes in the order of their names, the damaged ones too.
func (s *Store) List() (volumes []Info, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	names, err := s.names()
	for _, name := range names {
		volumes = append(volumes, s.dir(name).inspect())
	}
	return volumes, err
}

// CheckRoom returns ErrNoRoom while writes must wait. The directory must exist.
func (s *Store) CheckRoom() error {
	var disk unix.Statfs_t
	if err := unix.Statfs(s.options.Dir, &disk); err != nil {
		return fmt.Errorf("measure the free space for volumes: %w", err)
	}
	if int64(disk.Bavail)*disk.Bsize < s.options.KeepFree {
		return ErrNoRoom
	}
	return nil
}

// Create makes an empty volume. It fails if there is one of that name.
func (s *Store) Create(ctx context.Context, spec Spec) error {
	return s.add(record{Spec: spec}, func(disk *os.File) error {
		if spec.Block {
			return nil
		}
		return s.options.MakeFS(ctx, disk.Name())
	})
}

// Import makes a volume from a backup. What fill does not write stays a hole.
func (s *Store) Import(spec Spec, fill func(disk io.WriterAt) error) error {
	return s.add(record{Spec: spec, Used: true}, func(disk *os.File) error { return fill(importer{s, disk, spec.Size}) })
}

type importer struct {
	store *Store
	disk  *os.File
	size  int64
}

func (i importer) WriteAt(data []byte, offset int64) (int, error) {
	if offset < 0 || offset > i.size-int64(len(data)) {
		return 0, fmt.Errorf("%d bytes at %d lie outside the volume's %d", len(data), offset, i.size)
	}
	if err := i.store.CheckRoom(); err != nil {
		return 0, err
	}
	return i.disk.WriteAt(data, offset)
}

func (s *Store) add(r record, fill func(disk *os.File) error) error {
	if err := r.Check(); err != nil {
		return err
	}
	staging := s.dir(".new-" + r.Name)
	defer os.RemoveAll(string(staging)) // after the rename there is none
	err := cmp.Or(os.RemoveAll(string(staging)), s.makeDir(), s.CheckRoom())
	if err == nil {
		err = staging.create(r, fill)
	}
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		err = s.take(staging, r.Name)
	}
	if err != nil {
		return fmt.Errorf("create the volume %s: %w", r.Name, err)
	}
	return nil
}

func (s *Store) makeDir() error {
	// The two levels above it may be new too.
	parent := filepath.Dir(s.options.Dir)
	return cmp.Or(os.MkdirAll(s.options.Dir, 0o700), durable.SyncDir(parent), durable.SyncDir(filepath.Dir(parent)))
}

// take gives a whole volume its name. A rename replaces no directory that has files in it.
func (s *Store) take(from volumeDir, name string) error {
	if err := os.Rename(string(from), string(s.dir(name))); err != nil {
		return err
	}
	return durable.SyncDir(s.options.Dir)
}

// update changes a record. It writes nothing if change fails or changes nothing.
func (s *Store) update(name string, change func(*record) error) (record, error) {
	if err := CheckName(name); err != nil {
		return record{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	before, err := s.dir(name).read()
	if err != nil {
		return before, err
	}
	after := before
	if err := change(&after); err != nil || after == before {
		return before, err
	}
	return after, s.dir(name).write(after)
}

// grow lengthens the disk first, since one that is shorter than its record counts as damaged.
func (s *Store) grow(name string, size int64) error {
	_, err := s.update(name, func(r *record) error {
		if size <= r.Size {
			return nil
		}
		disk, err := s.dir(name).open(*r, os.O_RDWR)
		if err != nil {
			return err
		}
		defer disk.Close()
		r.Size = size
		if err := r.Check(); err != nil {
			return err
		}
		return cmp.Or(disk.Truncate(size), disk.Sync())
	})
	return err
}

// Delete destroys a volume that no node has attached, also a damaged one. One that is gone counts as deleted.
func (s *Store) Delete(name string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	s.mu.Lock()
	doomed := s.dir(".old-" + name)
	r, err := s.dir(name).read()
	if r.Node != "" {
		err = fmt.Errorf("node %s still has the volume %s", r.Node, name)
	} else if !errors.Is(err, errNewer) {
		err = cmp.Or(os.RemoveAll(string(doomed)), os.Rename(string(s.dir(name)), string(doomed)))
	}
	s.mu.Unlock()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(string(doomed))
}

// Clean removes what a crash has left of volumes that were being made or deleted. None may be made meanwhile.
func (s *Store) Clean() (errs error) {
	entries, _ := os.ReadDir(s.options.Dir) // there may be none
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, ".new-") || strings.HasPrefix(name, ".old-") {
			errs = errors.Join(errs, os.RemoveAll(string(s.dir(name))))
		}
	}
	return errs
}

// MoveTo gives another store on the same disk each volume that it has none of the same name for. It can be repeated.
func (s *Store) MoveTo(other *Store) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	other.mu.Lock()
	defer other.mu.Unlock()
	names, err := s.names()
	if len(names) > 0 {
		err = other.makeDir()
	}
	for _, name := range names {
		if _, missing := os.Lstat(string(other.dir(name))); err == nil && missing != nil {
			err = other.take(s.dir(name), name)
		}
	}
	if err != nil {
		return fmt.Errorf("move the volumes: %w", err)
	}
	return nil
}
