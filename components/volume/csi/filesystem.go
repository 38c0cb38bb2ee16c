//go:build linux

package csi

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/volume"
	"github.com/berth/berth/components/volume/device"
)

const (
	// dataDir is what a pod sees of its file system. The root has lost+found, which databases take for someone else's data.
	dataDir = "data"
	// resizeIoctl is EXT4_IOC_RESIZE_FS.
	resizeIoctl = 0x40086610
	// slack is more than ext4 leaves unused at the end of a disk.
	slack = 4 << 20
)

var errGrowsAtMount = errors.New("this node lacks CAP_SYS_RESOURCE, and cannot grow a mounted file system: it grows when the volume's pods are started again")

// run has no context, since none of these programs should be ended halfway.
func run(program string, args ...string) error {
	if output, err := exec.Command(program, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %.400s", program, err, bytes.Join(bytes.Fields(output), []byte(" ")))
	}
	return nil
}

// unmountAll also takes what a crash between the two mounts of mountFileSystem has left.
func unmountAll(target string) error {
	for {
		if err := unix.Unmount(target, unix.UMOUNT_NOFOLLOW); errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return fmt.Errorf("unmount the volume: %w", err)
		}
	}
}

func bindDevice(path, target string) error {
	if err := cmp.Or(os.WriteFile(target, nil, 0o600), unix.Mount(path, target, "", unix.MS_BIND, "")); err != nil {
		return fmt.Errorf("give the device to the pod: %w", err)
	}
	return nil
}

// mountFileSystem mounts the file system at target, and its dataDir on top of that.
func mountFileSystem(disk *device.Device, target string, options []string, readOnly bool) error {
	if disk.New && !canGrowMounted() {
		if err := growUnmounted(disk); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(target, 0o750); err != nil {
		return err
	}
	options = append([]string{"discard", "errors=remount-ro"}, options...)
	if err := run("mount", "-t", "ext4", "-o", strings.Join(options, ","), disk.Name(), target); err != nil {
		return fmt.Errorf("the volume is damaged, or a mount option is wrong, and it was left as it is: %w", err)
	}
	data := filepath.Join(target, dataDir)
	info, err := os.Lstat(data)
	if errors.Is(err, fs.ErrNotExist) {
		// A pod of any user can write to a new volume. What it then makes of the mode stays.
		staging := data + ".new"
		err = cmp.Or(os.MkdirAll(staging, 0o777), os.Chmod(staging, 0o777), os.Rename(staging, data))
	} else if err == nil && !info.IsDir() {
		err = fmt.Errorf("its /%s is not a directory", dataDir)
	}
	if err == nil {
		err = unix.Mount(data, target, "", unix.MS_BIND, "")
	}
	if err == nil && readOnly {
		err = unix.MountSetattr(unix.AT_FDCWD, target, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	}
	if err != nil {
		return fmt.Errorf("give the file system to the pod: %w", err)
	}
	return nil
}

func canGrowMounted() bool {
	has, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0) // every kernel knows it
	return has == 1
}

// needsGrowth is false of a file system that cannot be read, which then fails to mount.
func needsGrowth(disk *device.Device) bool {
	super, err := volume.ReadSuperblock(disk)
	return err == nil && disk.Size-super.Size > slack
}

func growUnmounted(disk *device.Device) error {
	if !needsGrowth(disk) {
		return nil
	}
	// e2fsck exits with 1 if it has made a repair that is safe without asking.
	err := run("e2fsck", "-f", "-p", disk.Name())
	if exited, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || exited.ExitCode() != 1) {
		return fmt.Errorf("check the volume before growing it: %w", err)
	}
	return run("resize2fs", disk.Name())
}

func growMounted(disk *device.Device, target string) error {
	if !canGrowMounted() {
		if needsGrowth(disk) {
			return errGrowsAtMount
		}
		return nil
	}
	// The pod's own mount may be read-only, and the kernel resizes only through a writable one.
	tree, err := unix.OpenTree(unix.AT_FDCWD, target, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("open the file system: %w", err)
	}
	defer unix.Close(tree)
	errWritable := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	dir, err := unix.Openat(tree, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open the file system: %w", errors.Join(errWritable, err))
	}
	defer unix.Close(dir)
	blocks := uint64(disk.Size / volume.BlockSize)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(dir), resizeIoctl, uintptr(unsafe.Pointer(&blocks))); errno != 0 {
		return fmt.Errorf("grow the file system: %w", errors.Join(errWritable, errno))
	}
	return nil
}
