// Package durable returns from a write only when a power cut can no longer undo it.
package durable

import (
	"errors"
	"os"
	"runtime"
)

// SyncDir puts the names in a directory on disk, where the system has a way to.
func SyncDir(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	return Sync(path)
}

// Sync puts a file's contents on disk.
func Sync(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
