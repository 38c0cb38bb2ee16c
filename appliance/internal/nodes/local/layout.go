//go:build linux

package local

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/fsutil"
)

// A layout is what a node's first process makes its world from.
type layout struct {
	Name, Group string
	// Root is an empty directory of the host's.
	Root     string
	Mounts   []process.Mount
	Resolver netip.Addr
}

// enter gives the calling process a root directory with the host's programs and devices, and none of its other files.
func (l layout) enter() error {
	root, err := process.RootGroup()
	if err != nil {
		return err
	}
	cgroups, err := root.Child(l.Group).Become()
	if err != nil {
		return err
	}
	if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""), unix.Mount("root", l.Root, "tmpfs", 0, "mode=755")); err != nil {
		return fmt.Errorf("make a root directory: %w", err)
	}
	var system []process.Mount
	// Distributions differ in which of these they have.
	for _, path := range []string{"/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/ssl", "/etc/pki"} {
		if fsutil.Exists(path) {
			system = append(system, process.Mount{Source: path, Target: path})
		}
	}
	system = append(system, process.Mount{Source: "/dev", Target: "/dev", Writable: true}, process.Mount{Source: "/sys", Target: "/sys", Writable: true})
	for _, mounts := range [][]process.Mount{system, cgroups, l.Mounts} {
		for _, m := range mounts {
			if err := bind(m.Source, filepath.Join(l.Root, m.Target), m.Writable); err != nil {
				return err
			}
		}
	}
	if err := errors.Join(l.furnish(), unix.Sethostname([]byte(l.Name))); err != nil {
		return err
	}
	// Mounts below a kubelet's directories must reach the containers that ask for them.
	err = errors.Join(unix.Chdir(l.Root), unix.PivotRoot(".", "."), unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/"), unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""))
	if err != nil {
		return fmt.Errorf("enter the root directory: %w", err)
	}
	return nil
}

func (l layout) furnish() (err error) {
	for _, dir := range []string{"proc", "run", "tmp", "etc"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(l.Root, dir), 0o755))
	}
	sum := sha256.Sum256([]byte(l.Name))
	for name, content := range map[string]string{
		"passwd": "root:x:0:0::/tmp:/bin/sh\n", "group": "root:x:0:\n", "hosts": "127.0.0.1 localhost " + l.Name + "\n",
		"resolv.conf": fmt.Sprintf("nameserver %s\n", l.Resolver), "machine-id": fmt.Sprintf("%x\n", sum[:16]),
	} {
		err = errors.Join(err, os.WriteFile(filepath.Join(l.Root, "etc", name), []byte(content), 0o644))
	}
	err = errors.Join(err, unix.Mount("proc", filepath.Join(l.Root, "proc"), "proc", 0, ""))
	// A kubelet sets these for the whole machine, which would then restart after any fault in its kernel. It gets copies.
	for _, name := range []string{"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops", "kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes"} {
		setting, copied := filepath.Join(l.Root, "proc/sys", name), filepath.Join(l.Root, "etc", filepath.Base(name))
		if value, missing := os.ReadFile(setting); missing == nil {
			err = errors.Join(err, os.WriteFile(copied, value, 0o644), bind(copied, setting, true))
		}
	}
	if err != nil {
		return fmt.Errorf("populate the root directory: %w", err)
	}
	return nil
}

func bind(source, target string, writable bool) error {
	info, err := os.Stat(source)
	switch {
	case err != nil:
	case info.IsDir():
		err = os.MkdirAll(target, 0o755)
	case !fsutil.Exists(target):
		err = errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, nil, 0o644))
	}
	if err == nil {
		err = unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
	}
	// The host may have its state directory on a mount that forbids programs and devices, which images have.
	attributes := unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_NOEXEC | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID}
	if !writable {
		attributes.Attr_set = unix.MOUNT_ATTR_RDONLY
	}
	if err == nil {
		err = unix.MountSetattr(unix.AT_FDCWD, target, 0, &attributes)
	}
	if err != nil {
		return fmt.Errorf("mount %s: %w", source, err)
	}
	return nil
}
