//go:build linux

package update

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

const (
	recordFile = "record.json"
	// The root on trial writes only reasonFile, so the root that it returns to can always read the record.
	reasonFile   = "reason"
	recordFormat = 1
)

// record is what outlasts the restarts of an update.
type record struct {
	Format int `json:"format"`
	// Attempt is nil unless a trial is about to start, is running, or has just ended.
	Attempt *attempt `json:"attempt,omitempty"`
	// Outcome says how the last one ended.
	Outcome string `json:"outcome,omitempty"`
	// Suspended are the objects that a drain suspended, and that are still to be resumed.
	Suspended []seller `json:"suspended,omitempty"`
}

type attempt struct {
	// Title names it for the operator.
	Title string `json:"title"`
	// Root is the hash of the root to try.
	Root string `json:"root"`
	// Migrates has the data copied before the trial, and put back after a failed one.
	Migrates bool `json:"migrates,omitempty"`
	// Timeout is how long the machine has to come back.
	Timeout time.Duration `json:"timeout"`
	// Online and Clusters are what has to come back: an address, and these as NAMESPACE/NAME.
	Online   bool     `json:"online,omitempty"`
	Clusters []string `json:"clusters,omitempty"`
	// Lasting are those of the Clusters that do not expire. If the root on trial never lists one, it has lost it.
	Lasting []string `json:"lasting,omitempty"`
}

func (u *Updater) path(name string) string { return filepath.Join(u.Dir, name) }

func (u *Updater) load() (r record, err error) {
	text, err := os.ReadFile(u.path(recordFile))
	if errors.Is(err, fs.ErrNotExist) {
		return r, nil
	}
	if err == nil {
		r, err = parseRecord(text)
	}
	if err != nil {
		return r, fmt.Errorf("read the record of updates: %w", err)
	}
	return r, nil
}

var errDamaged = errors.New("it is damaged")

func parseRecord(text []byte) (r record, err error) {
	switch err := json.Unmarshal(text, &r); {
	case r.Format > recordFormat:
		return record{}, fmt.Errorf("it has format %d and this Berth knows %d: boot the newer image", r.Format, recordFormat)
	case err != nil || r.Format != recordFormat:
		return record{}, errDamaged
	}
	return r, nil
}

func (u *Updater) change(edit func(*record)) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	r, err := u.load()
	if err != nil {
		return err
	}
	r.Format = recordFormat
	edit(&r)
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return u.write(recordFile, text)
}

func (u *Updater) write(name string, text []byte) error {
	err := os.MkdirAll(u.Dir, 0o700)
	if err == nil {
		err = renameio.WriteFile(u.path(name), text, 0o600, renameio.WithTempDir(u.Dir))
	}
	if err == nil {
		err = u.flush()
	}
	if err != nil {
		return fmt.Errorf("write the record of updates: %w", err)
	}
	return nil
}

// flush makes all that was written to the data partition outlast a power cut.
func (u *Updater) flush() error {
	dir, err := os.Open(filepath.Dir(u.Dir))
	if err != nil {
		return err
	}
	defer dir.Close()
	return unix.Syncfs(int(dir.Fd()))
}
