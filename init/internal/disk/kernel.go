//go:build linux

package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"unsafe"

	"github.com/diskfs/go-diskfs/partition/gpt"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/fsutil"
)

// OpenReadOnly opens a disk to look at its partitions.
func OpenReadOnly(path string) (*Disk, error) { return open(path, os.O_RDONLY) }

// OpenUnused is Open for a disk that may be erased. It refuses one of which any part is mounted or mapped.
func OpenUnused(path string) (*Disk, error) {
	probe, err := os.OpenFile(path, os.O_RDONLY|os.O_EXCL, 0)
	if errors.Is(err, unix.EBUSY) {
		return nil, fmt.Errorf("%s is in use by the running system: name another disk", path)
	} else if err != nil {
		return nil, err
	}
	probe.Close()
	return Open(path)
}

// Announce tells the kernel of the disk's partitions as they are now.
func (d *Disk) Announce() error { return d.announce(d.partitions()) }

// announce goes entry by entry, because the kernel will not read the table again while the root is in use.
func (d *Disk) announce(partitions []*gpt.Partition) error {
	name := filepath.Base(d.Path)
	known, _ := filepath.Glob(filepath.Join("/sys/block", name, name+"*"))
	missing := slices.Clone(partitions)
	for _, dir := range known {
		index, _ := strconv.Atoi(fsutil.Attribute(dir, "partition"))
		i := slices.IndexFunc(missing, func(p *gpt.Partition) bool { return p.Index == index })
		// sysfs counts in units of 512 bytes, whatever the disk's sectors are.
		if i >= 0 && fsutil.Attribute(dir, "start") == fmt.Sprint(int64(missing[i].Start)*d.sector/512) && fsutil.Attribute(dir, "size") == fmt.Sprint(missing[i].Size/512) {
			missing = slices.Delete(missing, i, i+1)
		} else if err := d.blkpg(unix.BLKPG_DEL_PARTITION, &gpt.Partition{Index: index}); err != nil {
			return err
		}
	}
	for _, p := range missing {
		if err := d.blkpg(unix.BLKPG_ADD_PARTITION, p); err != nil {
			return err
		}
	}
	return nil
}

func (d *Disk) blkpg(op int32, p *gpt.Partition) error {
	part := unix.BlkpgPartition{Start: int64(p.Start) * d.sector, Length: int64(p.Size), Pno: int32(p.Index)}
	arg := unix.BlkpgIoctlArg{Op: op, Datalen: int32(unsafe.Sizeof(part)), Data: (*byte)(unsafe.Pointer(&part))}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, d.file.Fd(), unix.BLKPG, uintptr(unsafe.Pointer(&arg))); errno != 0 {
		return fmt.Errorf("notify the kernel of partition %d of %s: %w", p.Index, d.Path, errno)
	}
	return nil
}

// flush writes out what is cached and forgets it, so that the next read asks the disk.
func (d *Disk) flush() error {
	if err := d.file.Sync(); err != nil {
		return err
	}
	return unix.Fadvise(int(d.file.Fd()), 0, 0, unix.FADV_DONTNEED)
}

func sectorSize(f *os.File) int64 {
	size, err := unix.IoctlGetUint32(int(f.Fd()), unix.BLKSSZGET)
	if err != nil {
		return 512 // a file
	}
	return int64(size)
}

// Holds reports whether a device is the disk itself or one of its partitions.
func (d *Disk) Holds(device string) bool {
	return device == d.Path || device != "" && fsutil.Attribute("/sys/block", filepath.Base(d.Path), filepath.Base(device), "partition") != ""
}

// Scrub has a partition's blocks discarded, where the disk can do that, and overwrites the head of its file system.
func Scrub(device string) error {
	d, err := open(device, os.O_RDWR|os.O_EXCL)
	if err != nil {
		return fmt.Errorf("erase the data: %w", err)
	}
	defer d.Close()
	span := [2]int64{0, d.size}
	_, _, _ = unix.Syscall(unix.SYS_IOCTL, d.file.Fd(), unix.BLKDISCARD, uintptr(unsafe.Pointer(&span)))
	return d.write(make([]byte, 16*mib), 0)
}

// Readable reports whether a disk still answers. It reads past the kernel's cache, which takes a whole page of memory.
func Readable(path string) bool {
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return true // that says nothing of the disk
	}
	defer unix.Munmap(page) //nolint:errcheck // it was just mapped
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return false
	}
	defer f.Close()
	_, err = f.Read(page)
	return err == nil
}
