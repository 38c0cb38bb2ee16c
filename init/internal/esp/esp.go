// Package esp keeps the kernel images on a mounted EFI system partition. Their names alone say which one boots.
//
// systemd-boot takes the image whose name sorts highest. One named NAME+1.efi has one try: the loader renames it to
// NAME+0-1.efi before it starts it, and from then on prefers any other. So whatever ends a trial leads back to the old
// root, unless the new one has taken the counter off. A version in os-release would outrank the names, so it has none.
package esp

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/berth/berth/init/internal/release"
	"github.com/berth/berth/internal/fsutil"
)

// Dir is where the partition is mounted.
type Dir string

func (d Dir) kernel(name string) string  { return filepath.Join(string(d), "EFI/Linux", name) }
func (d Dir) release(hash string) string { return filepath.Join(string(d), "EFI/berth", hash+".json") }

// staged is a name that the loader does not list.
const staged = "staged.tmp"

// Entry is a kernel image.
type Entry struct {
	// Hash is the root hash that it asks for.
	Hash string
	// Proven is false during its trial, and after one that failed.
	Proven bool
	Path   string
	serial int
}

// Entries returns the running kernel image, and the one for the other root if there is one.
func (d Dir) Entries(running string) (own Entry, other *Entry, err error) {
	files, err := os.ReadDir(d.kernel(""))
	if err != nil {
		return own, nil, fmt.Errorf("list the kernel images: %w", err)
	}
	pattern := regexp.MustCompile(`^(?:berth|update-(\d+))-([0-9a-f]{64})(\+[-\d]+)?\.efi$`)
	for _, file := range files {
		match := pattern.FindStringSubmatch(file.Name())
		if match == nil {
			continue
		}
		e := Entry{Hash: match[2], Proven: match[3] == "", Path: d.kernel(file.Name())}
		e.serial, _ = strconv.Atoi(match[1]) // the flashed image has none
		if e.Hash == running {
			own = e
		} else {
			other = &e
		}
	}
	if own.Path == "" {
		return own, nil, errors.New("the boot partition does not have the running kernel image: flash the image again")
	}
	return own, other, nil
}

// Remove takes an image away, so that nothing boots its root any more.
func (d Dir) Remove(e Entry) error {
	if err := os.Remove(e.Path); err != nil {
		return err
	}
	if err := os.Remove(d.release(e.Hash)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Stage stores an image where the loader does not see it yet.
func (d Dir) Stage(hash string, image io.Reader) (Entry, error) {
	return Entry{Hash: hash, Path: d.kernel(staged)}, store(d.kernel(staged), image)
}

// Try has the next boot, and only that one, take e in place of own.
func (d Dir) Try(e, own Entry) error {
	e.serial = own.serial + 1
	return d.rename(e, "+1")
}

// Keep ends an image's trial, so that every boot takes it.
func (d Dir) Keep(e Entry) error { return d.rename(e, "") }

// Reject uses up an image's try, in case the firmware did not let the loader do so.
func (d Dir) Reject(e Entry) error { return d.rename(e, "+0-1") }

func (d Dir) rename(e Entry, counter string) error {
	return os.Rename(e.Path, d.kernel(fmt.Sprintf("update-%d-%s%s.efi", e.serial, e.Hash, counter)))
}

// Describe notes which release a root holds, for a rollback to it.
func (d Dir) Describe(hash string, r release.Release) error {
	text, err := json.Marshal(r)
	if err == nil {
		err = os.MkdirAll(filepath.Dir(d.release(hash)), 0o700)
	}
	if err != nil {
		return err
	}
	return store(d.release(hash), bytes.NewReader(text))
}

// Release returns what Describe noted.
func (d Dir) Release(hash string) (release.Release, error) { return release.Load(d.release(hash)) }

func (d Dir) restored() string { return filepath.Join(string(d), "EFI/berth/restored") }

// Restored reports whether NoteRestored was last called with this sum.
func (d Dir) Restored(sum string) bool { return fsutil.Attribute(d.restored()) == sum }

// NoteRestored records that a seed's backup is done with.
func (d Dir) NoteRestored(sum string) error {
	if err := os.MkdirAll(filepath.Dir(d.restored()), 0o700); err != nil {
		return err
	}
	return store(d.restored(), strings.NewReader(sum))
}

func store(path string, from io.Reader) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, from)
	return errors.Join(err, file.Sync(), file.Close())
}
