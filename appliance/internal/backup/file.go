package backup

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/berth/berth/internal/durable"
)

const (
	timeLayout = "20060102T150405.000Z"
	extension  = ".berth"
	// indexMark comes before the extension of a backup that needs its folder of chunks.
	indexMark = ".index"
	// Partial ends the name of a file that is being written. A dot and the final name begin it.
	Partial = ".partial"
)

// FileName returns the name of a backup in a series. Those of one series sort by time.
func FileName(series string, at time.Time, encrypted bool) string {
	name := series + "-" + at.UTC().Format(timeLayout) + extension
	if encrypted {
		name += ".age"
	}
	return name
}

// IndexName is FileName for an index.
func IndexName(series string, at time.Time, encrypted bool) string {
	return strings.Replace(FileName(series, at, encrypted), extension, indexMark+extension, 1)
}

// IsIndex reports whether a name in a series is that of an index.
func IsIndex(name string) bool { return strings.Contains(name, indexMark+extension) }

// InSeries reports whether FileName or IndexName gives this name.
func InSeries(series, name string) bool {
	_, in := TimeOf(series, name)
	return in
}

// TimeOf returns the time in a name of a series.
func TimeOf(series, name string) (time.Time, bool) {
	rest, begins := strings.CutPrefix(name, series+"-")
	stamp, ends := strings.CutSuffix(strings.TrimSuffix(rest, ".age"), extension)
	at, err := time.Parse(timeLayout, strings.TrimSuffix(stamp, indexMark))
	return at, begins && ends && err == nil
}

// WriteFile gives path what write writes, for its owner alone. Until all of that is on disk, path stays as it was.
func WriteFile(path string, write func(io.Writer) error) error {
	dir := filepath.Dir(path)
	file, err := os.CreateTemp(dir, "."+filepath.Base(path)+".*"+Partial)
	if err != nil {
		return fmt.Errorf("write into %s: %w", dir, errors.Unwrap(err))
	}
	defer os.Remove(file.Name()) // after the rename there is none
	if err = write(file); err == nil {
		err = file.Sync()
	}
	if err := errors.Join(err, file.Close()); err != nil {
		if failed, ok := errors.AsType[*os.PathError](err); ok && failed.Path == file.Name() {
			// The name of the partial file would be another each time, and is gone.
			return fmt.Errorf("write into %s: %w", dir, failed.Err)
		}
		return err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	return durable.SyncDir(dir)
}
