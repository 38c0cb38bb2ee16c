package drive

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/fsutil"
)

const listHint = "lsblk -d lists the disks"

func openDevice(path string) (*Drive, error) {
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	sys := fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
	if stat.Mode&unix.S_IFMT != unix.S_IFBLK || fsutil.Attribute(sys, "partition") != "" {
		return nil, notWholeDisk(path)
	}
	if fsutil.Attribute(sys, "ro") == "1" {
		return nil, fmt.Errorf("%s is write-protected: check its lock switch", path)
	}
	// The kernel refuses this while any part of the disk is in use, and mounts nothing from it until it is closed.
	file, err := os.OpenFile(path, os.O_RDWR|unix.O_EXCL, 0)
	if errors.Is(err, unix.EBUSY) {
		if places := mountPoints(sys); len(places) > 0 {
			return nil, mounted(path, places, "unmount it with umount")
		}
		return nil, fmt.Errorf("%s is in use: it is mounted, is swap, or is part of an LVM, RAID or encrypted volume; lsblk shows which", path)
	} else if err != nil {
		return nil, err
	}
	d := &Drive{File: file, Model: fsutil.Attribute(sys, "device/model")}
	if d.Size, err = file.Seek(0, io.SeekEnd); err == nil {
		d.SectorSize, err = unix.IoctlGetInt(int(file.Fd()), unix.BLKSSZGET)
	}
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("get the size of %s: %w", path, err)
	}
	return d, nil
}

// mountPoints returns where the disk and its partitions are mounted, as far as this process can see.
func mountPoints(sys string) (places []string) {
	numbers := []string{fsutil.Attribute(sys, "dev")}
	partitions, _ := filepath.Glob(sys + "/*/partition")
	for _, partition := range partitions {
		numbers = append(numbers, fsutil.Attribute(filepath.Dir(partition), "dev"))
	}
	mounts, _ := procfs.GetMounts() // the places only make a message more helpful
	for _, mount := range mounts {
		if slices.Contains(numbers, mount.MajorMinorVer) {
			places = append(places, strings.ReplaceAll(mount.MountPoint, `\040`, " "))
		}
	}
	return places
}

func (d *Drive) flush() error {
	if err := d.Sync(); err != nil {
		return err
	}
	return unix.Fadvise(int(d.Fd()), 0, 0, unix.FADV_DONTNEED)
}
