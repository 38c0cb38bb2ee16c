//go:build linux

package process

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// Mount shows a program one of the host's files or directories.
type Mount struct {
	Source string
	// Target is where the program sees it. Empty means at the same path, even if its user could not walk there on the host.
	Target   string
	Writable bool
}

// A tree is a copy of a mount that is not attached anywhere yet.
type tree struct {
	file   *os.File
	target string
}

// confineThread gives the calling thread the program's view of the machine, and shuts its ways back to privilege.
func confineThread(spec Spec) error {
	if err := unix.Unshare(unix.CLONE_FS | unix.CLONE_NEWNS | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS); err != nil {
		return fmt.Errorf("make namespaces: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	unix.Umask(0o022)
	trees, err := copyTrees(spec.Mounts)
	defer func() {
		for _, t := range trees {
			t.file.Close()
		}
	}()
	if err != nil {
		return err
	}
	if err := enterEmptyRoot(); err != nil {
		return fmt.Errorf("make a root directory: %w", err)
	}
	if err := furnish(spec, trees); err != nil {
		return fmt.Errorf("populate the root directory: %w", err)
	}
	if err := addDevices(spec); err != nil {
		return err
	}
	unix.Umask(0o077)
	if err := unix.Sethostname([]byte(spec.Hostname)); err != nil {
		return fmt.Errorf("set the host name: %w", err)
	}
	// The kernel refuses the first number past its last capability.
	for capability := uintptr(0); ; capability++ {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			break
		} else if err != nil {
			return fmt.Errorf("drop capabilities: %w", err)
		}
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("set no_new_privs: %w", err)
	}
	return nil
}

func copyTrees(mounts []Mount) (trees []tree, err error) {
	add := func(source, target string, attributes uint64) error {
		fd, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
		if err == nil {
			trees = append(trees, tree{file: os.NewFile(uintptr(fd), source), target: target})
			err = unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attributes | unix.MOUNT_ATTR_NOSUID})
		}
		if err != nil {
			return fmt.Errorf("mount %s: %w", source, err)
		}
		return nil
	}
	// Distributions differ in which of these they have.
	for _, path := range []string{
		"/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs", "/etc/pki/ca-trust",
		"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom",
	} {
		if err := add(path, path, unix.MOUNT_ATTR_RDONLY); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return trees, err
		}
	}
	for _, m := range mounts {
		attributes := uint64(unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_RDONLY)
		if m.Writable {
			attributes = unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC
		}
		if err := add(m.Source, cmp.Or(m.Target, m.Source), attributes); err != nil {
			return trees, err
		}
	}
	return trees, nil
}

func enterEmptyRoot() error {
	// Any directory serves as the mount point: the mount is private, and the old tree goes away.
	if err := unix.Mount("root", "/proc", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755,size=1m"); err != nil {
		return err
	}
	if err := unix.Chdir("/proc"); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return err
	}
	return unix.Chdir("/")
}

func furnish(spec Spec, trees []tree) error {
	for _, m := range []struct{ target, fsType, options string }{
		{"/proc", "proc", "hidepid=2"},
		{"/tmp", "tmpfs", "mode=1777,size=64m"},
		{"/dev/shm", "tmpfs", "mode=1777"},
	} {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.fsType, m.target, m.fsType, unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, m.options); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	for _, t := range trees {
		if err := t.attach(); err != nil {
			return fmt.Errorf("mount %s: %w", t.target, err)
		}
	}
	for path, content := range map[string]string{
		"/etc/passwd":      fmt.Sprintf("berth:x:%d:%[1]d::/tmp:/bin/sh\n", spec.User),
		"/etc/group":       fmt.Sprintf("berth:x:%d:\n", spec.User),
		"/etc/hosts":       "127.0.0.1 localhost " + spec.Hostname + "\n",
		"/etc/resolv.conf": "nameserver " + netns.ResolverAddress + "\n",
	} {
		if err := writeWithParents(path, content); err != nil {
			return err
		}
	}
	return nil
}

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

func (t tree) attach() error {
	info, err := t.file.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.MkdirAll(t.target, 0o755)
	} else if _, missing := os.Stat(t.target); missing != nil {
		err = writeWithParents(t.target, "")
	}
	if err != nil {
		return err
	}
	return unix.MoveMount(int(t.file.Fd()), "", unix.AT_FDCWD, t.target, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}

func writeWithParents(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}
