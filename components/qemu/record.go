//go:build linux

package qemu

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

const format = 1

// The files in a guest's directory.
const (
	recordFile  = "guest.json"
	diskFile    = "disk.qcow2"
	consoleFile = "console.log"
	logFile     = "qemu.log"
	seedDir     = "seed"
)

// A record is what a later daemon needs to adopt a guest.
type record struct {
	Format int `json:"format"`
	// Status has no StartedAt until QEMU runs.
	Status Status `json:"status"`
	// Subnet picks the guest's subnet and its user id.
	Subnet int `json:"subnet"`
	// Boot is the boot of the host in which the guest was started.
	Boot string `json:"boot"`
	// Secret is the bearer token of root in the guest.
	Secret string `json:"secret"`
}

type savedNetwork struct {
	Format  int     `json:"format"`
	Network Network `json:"network"`
}

// load leaves into as it is if there is no such file.
func load(path string, into any) error {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("read a guest's record: %w", err)
	}
	var stamp struct{ Format int }
	if json.Unmarshal(text, &stamp) == nil && stamp.Format > format {
		return fmt.Errorf("%s has format %d and this Berth knows formats up to %d: run the newer Berth that wrote it", path, stamp.Format, format)
	}
	if err := json.Unmarshal(text, into); err != nil {
		return fmt.Errorf("%s is damaged (%w): restore it, or remove it to give up what it describes", path, err)
	}
	return nil
}

func save(path string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		err = renameio.WriteFile(path, text, 0o600, renameio.WithTempDir(filepath.Dir(path)))
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}
