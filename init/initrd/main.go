//go:build linux

// Initrd is the first program that the image's kernel runs. It finds the root partition, opens it through dm-verity
// and hands over to the berth binary in it.
//
// It is built apart from that binary because the firmware has to load it and the kernel has to unpack it at every
// boot, and it is a thirtieth of the size.
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"time"

	"github.com/u-root/u-root/pkg/cmdline"
	"github.com/u-root/u-root/pkg/mount"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/init/internal/devices"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/efi"
	"github.com/berth/berth/init/internal/mounts"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/verity"
)

const (
	// diskWait is enough for a RAID controller to bring up its volumes.
	diskWait = 2 * time.Minute
	// trialWait is how long an update has to reach a PID 1 that feeds the watchdog.
	trialWait   = 3 * time.Minute
	readingTime = 3 * time.Second
)

func main() {
	if os.Getpid() != 1 {
		log.Fatal("this program is the init of Berth's initrd, and does nothing else")
	}
	log.SetOutput(io.Discard) // u-root narrates each step
	err := boot()
	// The kernel's log reaches the screen and the serial line both.
	_ = os.WriteFile("/dev/kmsg", fmt.Appendf(nil, "<2>Berth cannot start: %v\n", err), 0)
	if efi.OnTrial() {
		time.Sleep(readingTime)
		_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART) // into the old root
	}
	// Trying again would only take the message off the screen. Ctrl-Alt-Del still reboots.
	for {
		time.Sleep(time.Hour)
	}
}

// boot returns only if it fails.
func boot() error {
	err := mounts.Make(
		mounts.Mount{Path: "/dev", Type: "devtmpfs", Options: "mode=755", Flags: unix.MS_NOSUID},
		mounts.Mount{Path: "/proc", Type: "proc", Flags: mounts.Inert},
		mounts.Mount{Path: "/sys", Type: "sysfs", Flags: mounts.Inert})
	if err != nil {
		return err
	}
	flag, _ := cmdline.Flag("roothash")
	hash, err := verity.ParseRootHash(flag)
	if err != nil {
		return err
	}
	drivers, err := devices.Open(slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	// Without the firmware's variables, the first disk that has the root will do.
	if drivers.Load("efivarfs") == nil {
		_ = mounts.Make(mounts.Mount{Path: "/sys/firmware/efi/efivars", Type: "efivarfs", Flags: mounts.Inert})
	}
	// The kernel's last words then outlast a panic, in the firmware's variables. It is no reason not to boot.
	_ = drivers.Load("efi-pstore")
	if efi.OnTrial() {
		if err := errors.Join(drivers.Load("softdog"), armWatchdog()); err != nil {
			return fmt.Errorf("arm the watchdog: %w", err)
		}
	}
	// If this fails, so does the wait for the disk.
	go drivers.Run(func(string) {}) //nolint:errcheck
	if err := errors.Join(drivers.Load("dm-verity"), drivers.Load("erofs")); err != nil {
		return err
	}

	data, tree, err := findRoot(hash)
	if err != nil {
		return err
	}
	root, err := verity.Open("root", data, tree, hash)
	if err != nil {
		return err
	}
	if err := mounts.Make(mounts.Mount{Source: root, Path: "/sysroot", Type: "erofs", Flags: unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV}); err != nil {
		return fmt.Errorf("the root partition %s is damaged or was changed (%w): flash the image again", data, err)
	}
	return mount.SwitchRoot("/sysroot", paths.Init)
}

// armWatchdog has the kernel restart the machine unless PID 1 takes the device over in time. The device is closed
// by the exec, which leaves it running.
func armWatchdog() error {
	dog, err := unix.Open("/dev/watchdog0", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return unix.IoctlSetPointerInt(dog, unix.WDIOC_SETTIMEOUT, int(trialWait.Seconds()))
}

// findRoot waits for the root's two partitions. A stick and the disk that it installed both have them, so it takes
// those on the disk that the firmware booted.
func findRoot(hash verity.RootHash) (data, tree string, err error) {
	dataUUID, treeUUID := hash.Partitions()
	wanted := []string{dataUUID, treeUUID}
	if esp := efi.BootPartition(); esp != "" {
		wanted = append(wanted, esp)
	}
	var path string
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		if path, err = disk.Holding(wanted...); err == nil {
			break
		} else if time.Since(start) > diskWait {
			return "", "", err
		}
	}
	d, err := disk.OpenReadOnly(path)
	if err != nil {
		return "", "", err
	}
	defer d.Close()
	return d.Partition(dataUUID), d.Partition(treeUUID), nil
}
