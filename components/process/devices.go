//go:build linux

package process

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// addDevices gives a confined program device nodes of its own, since those of the host may be closed to its user.
func addDevices(spec Spec) error {
	if len(spec.Devices) == 0 {
		return nil
	}
	// The root directory allows no devices, so they get a mount that does.
	const dir = "/dev/granted"
	if err := errors.Join(os.Mkdir(dir, 0o755), unix.Mount("devices", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NOEXEC, "mode=755,size=4k")); err != nil {
		return fmt.Errorf("mount a directory for device nodes: %w", err)
	}
	for path, number := range spec.Devices {
		node := filepath.Join(dir, filepath.Base(path))
		err := errors.Join(unix.Mknod(node, unix.S_IFCHR|0o600, int(number)), os.Chown(node, spec.User, spec.User),
			os.MkdirAll(filepath.Dir(path), 0o755), os.Symlink(node, path))
		if err != nil {
			return fmt.Errorf("make device %s: %w", path, err)
		}
	}
	return nil
}
