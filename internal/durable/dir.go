// Package durable returns from a write only when a power cut can no longer undo it.
package durable

import (
	"os"
	"runtime"
)

// SyncDir puts the names in a directory on disk, where the system has a way to.
func SyncDir(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
