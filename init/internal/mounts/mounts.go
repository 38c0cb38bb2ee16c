//go:build linux

// Package mounts makes the mounts that the initrd and PID 1 need.
package mounts

import (
	"cmp"
	"os"

	"github.com/u-root/u-root/pkg/mount"
	"golang.org/x/sys/unix"
)

// Inert are the flags of a file system that holds no program and no device.
const Inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// Mount describes one mount.
type Mount struct {
	// Source is a device. It is empty for a file system that has none.
	Source  string
	Path    string
	Type    string
	Options string
	Flags   uintptr
}

// Make mounts each in turn, and creates the mount points that are missing.
func Make(mounts ...Mount) error {
	for _, m := range mounts {
		mkdir := func() error { return os.MkdirAll(m.Path, 0o755) }
		if _, err := mount.Mount(cmp.Or(m.Source, m.Type), m.Path, m.Type, m.Options, m.Flags, mkdir); err != nil {
			return err
		}
	}
	return nil
}
