package drive

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"
)

const listHint = "diskutil list shows the disks, such as /dev/disk4"

// From sys/disk.h.
const (
	getBlockSize  = 0x40046418
	getBlockCount = 0x40086419
)

func openDevice(path string) (*Drive, error) {
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	match := regexp.MustCompile(`^/dev/r?(disk\d+)$`).FindStringSubmatch(path)
	if match == nil {
		return nil, notWholeDisk(path)
	}
	name := match[1]
	places, err := mountPoints("/dev/" + name)
	if err != nil {
		return nil, fmt.Errorf("list what is mounted: %w", err)
	}
	if len(places) > 0 {
		return nil, mounted(path, places, "run diskutil unmountDisk /dev/"+name)
	}
	// The raw device has no cache. An APFS volume has a disk number of its own, and makes the disk under it busy.
	file, err := os.OpenFile("/dev/r"+name, os.O_RDWR|unix.O_EXLOCK|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EAGAIN) {
		return nil, fmt.Errorf("%s is in use: if it is the right disk, run diskutil unmountDisk /dev/%s", path, name)
	} else if err != nil {
		return nil, err
	}
	size, sizeErr := unix.IoctlGetInt(int(file.Fd()), getBlockSize)
	count, countErr := unix.IoctlGetInt(int(file.Fd()), getBlockCount)
	if err := errors.Join(sizeErr, countErr); err != nil {
		file.Close()
		return nil, fmt.Errorf("get the size of %s: %w", path, err)
	}
	return &Drive{File: file, Size: int64(size) * int64(count), SectorSize: size}, nil
}

func mountPoints(device string) (places []string, err error) {
	count, err := unix.Getfsstat(nil, unix.MNT_NOWAIT)
	if err != nil {
		return nil, err
	}
	mounts := make([]unix.Statfs_t, count)
	if count, err = unix.Getfsstat(mounts, unix.MNT_NOWAIT); err != nil {
		return nil, err
	}
	for _, mount := range mounts[:count] {
		if from := unix.ByteSliceToString(mount.Mntfromname[:]); from == device || strings.HasPrefix(from, device+"s") {
			places = append(places, unix.ByteSliceToString(mount.Mntonname[:]))
		}
	}
	return places, nil
}

// flush leaves out File.Sync's F_FULLFSYNC, which a raw device refuses.
func (d *Drive) flush() error { return unix.Fsync(int(d.Fd())) }
