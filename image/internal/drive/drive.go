// Package drive opens a whole disk, or a file that stands for one, for writing. It refuses a disk that is in use.
package drive

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
)

// A Drive is an open disk. Reads and writes must be of whole sectors.
type Drive struct {
	*os.File
	Size int64
	// Model is the maker's name for the disk, where the system tells it.
	Model string
	// SectorSize is the logical one. A file has none.
	SectorSize int
}

// Open opens a disk or an existing file. It never creates one, so that a mistyped device is an error.
func Open(path string) (d *Drive, err error) {
	if info, statErr := os.Stat(path); statErr == nil && info.Mode().IsRegular() && !strings.HasPrefix(path, `\\.\`) {
		d = &Drive{Size: info.Size()}
		d.File, err = os.OpenFile(path, os.O_RDWR, 0)
	} else {
		d, err = openDevice(path)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("there is no disk or file %s: %s", path, listHint)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w: run this as root or as an administrator", err)
	case err != nil:
		return nil, err
	}
	return d, nil
}

// Flush returns when the disk has what was written, and later reads come from the disk instead of a cache.
func (d *Drive) Flush() error {
	if err := d.flush(); err != nil {
		return fmt.Errorf("flush what was written: %w", err)
	}
	return nil
}

func notWholeDisk(path string) error { return fmt.Errorf("%s is not a whole disk: %s", path, listHint) }

func mounted(path string, places []string, remedy string) error {
	return fmt.Errorf("%s is mounted at %s: if it is the right disk, %s", path, strings.Join(places, ", "), remedy)
}
