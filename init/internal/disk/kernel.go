//go:build linux

package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unsafe"

	"github.com/diskfs/go-diskfs/partition/gpt"
	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// ErrNotFound means that a disk is not there. One that is slow to appear still may.
var ErrNotFound = errors.New("was not found")

// Holding returns the disk that has partitions with all the given UUIDs. It reads only disks that are Berth's.
func Holding(uuids ...string) (string, error) {
	var refused error
	for _, name := range names() {
		if !isBerths(name) {
			continue
		}
		d, err := open("/dev/"+name, os.O_RDONLY)
		if err != nil {
			refused = err
			continue
		}
		d.Close()
		if !slices.ContainsFunc(uuids, func(uuid string) bool { return d.withUUID(uuid) == nil }) {
			return d.Path, nil
		}
	}
	return "", errors.Join(fmt.Errorf("the disk with partition %s %w", strings.ToLower(uuids[0]), ErrNotFound), refused)
}

// OpenReadOnly opens a disk to look at its partitions.
func OpenReadOnly(path string) (*Disk, error) { return open(path, os.O_RDONLY) }

func isBerths(name string) bool {
	events, _ := filepath.Glob(filepath.Join("/sys/block", name, name+"*", "uevent"))
	return slices.ContainsFunc(events, func(event string) bool { return strings.Contains(attribute(event), "PARTNAME=berth-") })
}

// Resolve returns the kernel's path for the whole disk that an operator names. With no udev to make the links,
// a name under /dev/disk/by-id stands for the disk whose serial number it ends with.
func Resolve(path string) (string, error) {
	id, byID := strings.CutPrefix(path, "/dev/disk/by-id/")
	var matches, known []string
	for _, name := range names() {
		serial := serial(name)
		if path == "/dev/"+name || byID && serial != "" && (id == serial || strings.HasSuffix(id, "_"+serial) || strings.HasSuffix(id, "-"+serial)) {
			matches = append(matches, "/dev/"+name)
		}
		sectors, _ := strconv.ParseUint(attribute("/sys/block", name, "size"), 10, 64)
		known = append(known, fmt.Sprintf("/dev/%s (%s)", name, strings.TrimSuffix(humanize.IBytes(sectors*512)+", serial "+serial, ", serial ")))
	}
	switch len(matches) {
	case 0:
		return "", fmt.Errorf("the disk %q %w; this machine has %s", path, ErrNotFound, strings.Join(known, ", "))
	case 1:
		return matches[0], nil
	}
	return "", fmt.Errorf("%q could be any of %s: name one of those", path, strings.Join(matches, ", "))
}

// names lists the whole disks that are hardware.
func names() []string {
	links, _ := filepath.Glob("/sys/block/*/device")
	var all []string
	for _, link := range links {
		if name := filepath.Base(filepath.Dir(link)); !strings.HasPrefix(name, "sr") && attribute("/sys/block", name, "hidden") != "1" {
			all = append(all, name)
		}
	}
	return all
}

// serial returns a disk's serial number as virtio, NVMe or SCSI give it.
func serial(name string) string {
	text := attribute("/sys/block", name, "serial") + attribute("/sys/block", name, "device/serial")
	if page, _ := os.ReadFile(filepath.Join("/sys/block", name, "device/vpd_pg80")); text == "" && len(page) > 4 {
		text = string(page[4:])
	}
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r <= ' ' || r > unicode.MaxASCII }), "_")
}

func attribute(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

// Under returns the whole disk that a device-mapper device reads from.
func Under(mapped string) (string, error) {
	parts, _ := filepath.Glob(filepath.Join("/sys/block", filepath.Base(mapped), "slaves/*"))
	if len(parts) == 0 {
		return "", fmt.Errorf("the disk under %s %w", mapped, ErrNotFound)
	}
	part, err := filepath.EvalSymlinks(parts[0])
	return "/dev/" + filepath.Base(filepath.Dir(part)), err
}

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
		index, _ := strconv.Atoi(attribute(dir, "partition"))
		i := slices.IndexFunc(missing, func(p *gpt.Partition) bool { return p.Index == index })
		// sysfs counts in units of 512 bytes, whatever the disk's sectors are.
		if i >= 0 && attribute(dir, "start") == fmt.Sprint(int64(missing[i].Start)*d.sector/512) && attribute(dir, "size") == fmt.Sprint(missing[i].Size/512) {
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
		return fmt.Errorf("tell the kernel of partition %d of %s: %w", p.Index, d.Path, errno)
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
	return device == d.Path || device != "" && attribute("/sys/block", filepath.Base(d.Path), filepath.Base(device), "partition") != ""
}

// PendingUSB reports whether a USB disk is plugged in that the kernel has not finished with.
func PendingUSB() bool {
	const massStorage = "08"
	interfaces, _ := filepath.Glob("/sys/bus/usb/devices/*:*")
	return slices.ContainsFunc(interfaces, func(dir string) bool {
		disks, _ := filepath.Glob(dir + "/host*/target*/*/block/*")
		return attribute(dir, "bInterfaceClass") == massStorage && len(disks) == 0
	})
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
