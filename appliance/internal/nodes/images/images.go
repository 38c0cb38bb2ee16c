//go:build linux

// Package images keeps the archives that a cluster's nodes import.
package images

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/oci"
)

// The limits of one cluster's archives.
const (
	MaxBytes    = 8 << 30
	maxArchives = 64
	// diskReserve is left to the database.
	diskReserve = 1 << 30

	format = 1
)

// ErrRefused marks an archive that is at fault, ErrNotFound a name that no archive has, and ErrClosed a change after Close.
var (
	ErrRefused  = errors.New("the archive is refused")
	ErrNotFound = errors.New("no such image")
	ErrClosed   = errors.New("the store of images is closed")
)

// Store is one cluster's archives. It is safe for concurrent use.
type Store struct {
	Dir string

	// writing admits one change at a time, so that uploads together keep to the limits. Readers need no lock.
	writing sync.Mutex
	// files guards closed, and is held while Dir is changed. An upload does not hold it, so Close waits for no client.
	files  sync.Mutex
	closed bool
}

// Close makes each change that is not finished fail, so that Dir can be moved or removed.
func (s *Store) Close() {
	s.files.Lock()
	defer s.files.Unlock()
	s.closed = true
}

func (s *Store) unlessClosed(change func() error) error {
	s.files.Lock()
	defer s.files.Unlock()
	if s.closed {
		return ErrClosed
	}
	return change()
}

type index struct {
	Format int         `json:"format"`
	Images []api.Image `json:"images"`
}

// LoadID tells one load of an archive from another, so that nodes import it again each time.
func LoadID(image api.Image) string { return fmt.Sprint(image.SHA256, "-", image.LoadedAt.UnixNano()) }

// Path returns the file of an archive that List gave, by its sha256 or its LoadID.
func (s *Store) Path(id string) string {
	sum, _, _ := strings.Cut(id, "-")
	return filepath.Join(s.Dir, sum+".tar")
}

func (s *Store) indexFile() string { return filepath.Join(s.Dir, "index.json") }

// List returns the archives, oldest first.
func (s *Store) List() ([]api.Image, error) {
	var stored index
	text, err := os.ReadFile(s.indexFile())
	if errors.Is(err, fs.ErrNotExist) {
		return []api.Image{}, nil
	} else if err != nil {
		return nil, fmt.Errorf("list the images: %w", err)
	}
	if json.Unmarshal(text, &stored) != nil || stored.Format > format {
		return nil, fmt.Errorf("%s is damaged or has a newer format: run the Berth that wrote it, or remove its directory", s.indexFile())
	}
	return append([]api.Image{}, stored.Images...), nil
}

// Options say what else is known of an archive.
type Options struct {
	// Name, if set, is one more for its image.
	Name string
	// Architectures are those of the cluster's nodes, of which it must suit one.
	Architectures []string
}

// Add stores an archive, with its images' names in the form that kubelets look for. Older ones go once newer ones have all their names. An archive that is refused changes nothing.
func (s *Store) Add(archive io.Reader, options Options) (api.Image, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	all, err := s.List()
	if err != nil {
		return api.Image{}, err
	}
	var disk unix.Statfs_t
	var pending *renameio.PendingFile
	err = s.unlessClosed(func() (err error) {
		if err = errors.Join(os.MkdirAll(s.Dir, 0o700), unix.Statfs(s.Dir, &disk)); err == nil {
			pending, err = renameio.NewPendingFile(s.Path("new"), renameio.WithTempDir(s.Dir))
		}
		return err
	})
	if err != nil {
		return api.Image{}, fmt.Errorf("store the archive: %w", err)
	}
	defer pending.Cleanup() //nolint:errcheck // it does nothing after the rename

	room := max(min(MaxBytes, int64(disk.Bavail)*disk.Bsize-diskReserve), 0)
	hash, limited := sha256.New(), &io.LimitedReader{R: archive, N: room + 1}
	received := io.TeeReader(limited, hash)
	contents, err := oci.Copy(pending, received, options.Name)
	if err == nil {
		_, err = io.Copy(io.Discard, received)
	}
	if fit := contents.Architectures; err == nil && fit != nil && options.Architectures != nil && !slices.ContainsFunc(fit, func(arch string) bool { return slices.Contains(options.Architectures, arch) }) {
		err = fmt.Errorf("its images are for %v, and the cluster's nodes are %v: build or pull them with --platform linux/%s", fit, options.Architectures, options.Architectures[0])
	}
	// The same archive under another name is another file.
	hash.Write([]byte(options.Name))
	if limited.N == 0 {
		return api.Image{}, fmt.Errorf("%w: there is room for %d MiB; a cluster keeps up to %d, and 1 GiB of the disk stays free", ErrRefused, room>>20, MaxBytes>>20)
	} else if failed, ok := errors.AsType[*fs.PathError](err); ok {
		return api.Image{}, fmt.Errorf("store the archive: %w", failed)
	} else if err != nil {
		return api.Image{}, fmt.Errorf("%w: %w", ErrRefused, err)
	}
	image := api.Image{SHA256: hex.EncodeToString(hash.Sum(nil)), Names: contents.Names, Architectures: contents.Architectures, Size: room + 1 - limited.N, LoadedAt: time.Now()}
	all, total := current(append(all, image))
	if len(all) > maxArchives || total > MaxBytes {
		return api.Image{}, fmt.Errorf("%w: a cluster keeps up to %d archives and %d GiB; make room with `berth cluster unload-image`", ErrRefused, maxArchives, MaxBytes>>30)
	}
	return image, s.unlessClosed(func() error {
		err := pending.CloseAtomicallyReplace()
		if err == nil {
			err = os.Rename(s.Path("new"), s.Path(image.SHA256))
		}
		if err != nil {
			return fmt.Errorf("store the archive: %w", err)
		}
		return s.write(all)
	})
}

// current returns the archives that have a name which no later one has for the same architecture, and their size.
func current(all []api.Image) (kept []api.Image, total int64) {
	taken := map[[2]string]bool{}
	for _, image := range slices.Backward(all) {
		needed, architectures := false, image.Architectures
		if architectures == nil {
			architectures = []string{runtime.GOARCH}
		}
		for _, name := range image.Names {
			for _, arch := range architectures {
				key := [2]string{fullName(name), arch}
				needed, taken[key] = needed || !taken[key], true
			}
		}
		if needed {
			kept, total = append(kept, image), total+image.Size
		}
	}
	slices.Reverse(kept)
	return kept, total
}

// fullName leaves a name that no pod can use as it is.
func fullName(name string) string {
	full, _ := oci.FullName(name)
	return cmp.Or(full, name)
}

// CopyTo gives another cluster's directory the same archives. They take no more room, and outlast these.
func (s *Store) CopyTo(dir string) error {
	return s.unlessClosed(func() error {
		all, err := s.List()
		if err != nil {
			return err
		}
		return s.LinkTo(dir, all)
	})
}

// LinkTo is CopyTo for some archives, which need not be in this store's list.
func (s *Store) LinkTo(dir string, some []api.Image) error {
	if len(some) == 0 {
		return nil
	}
	other, err := &Store{Dir: dir}, os.MkdirAll(dir, 0o700)
	for _, image := range some {
		err = errors.Join(err, os.Link(s.Path(image.SHA256), other.Path(image.SHA256)))
	}
	if err != nil {
		return fmt.Errorf("copy the loaded images: %w", err)
	}
	return other.write(some)
}

// Remove drops the archives that hold an image's name. Nodes that have imported them keep the images.
func (s *Store) Remove(name string) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	return s.unlessClosed(func() error {
		all, err := s.List()
		if err != nil {
			return err
		}
		count := len(all)
		if all = slices.DeleteFunc(all, func(image api.Image) bool {
			return slices.ContainsFunc(image.Names, func(other string) bool { return fullName(other) == fullName(name) })
		}); len(all) == count {
			return ErrNotFound
		}
		return s.write(all)
	})
}

// write replaces the index, and then removes each file that it does not name, also one that a crash left.
func (s *Store) write(all []api.Image) error {
	text, _ := json.Marshal(index{Format: format, Images: all}) // nothing in it can fail
	if err := renameio.WriteFile(s.indexFile(), text, 0o600); err != nil {
		return fmt.Errorf("write the list of images: %w", err)
	}
	files, err := os.ReadDir(s.Dir)
	for _, file := range files {
		path := filepath.Join(s.Dir, file.Name())
		if path != s.indexFile() && !slices.ContainsFunc(all, func(image api.Image) bool { return s.Path(image.SHA256) == path }) {
			err = errors.Join(err, os.Remove(path))
		}
	}
	return err
}
