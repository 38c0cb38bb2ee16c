package durable

import (
	"path/filepath"

	"github.com/google/renameio/v2"
)

// WriteFile replaces a file in one step, with one that only its owner may read.
func WriteFile(path string, content []byte) error {
	dir := filepath.Dir(path)
	if err := renameio.WriteFile(path, content, 0o600, renameio.WithTempDir(dir), renameio.IgnoreUmask()); err != nil {
		return err
	}
	return SyncDir(dir)
}
