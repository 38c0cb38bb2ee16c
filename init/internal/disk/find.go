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

	"github.com/dustin/go-humanize"

	"github.com/berth/berth/internal/fsutil"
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

// A Half is a disk with a mirror's data partition. GUID is the disk's.
type Half struct{ Disk, Partition, GUID string }

// Halves returns those of the mirror with a UUID, out of date or not.
func Halves(uuid string) (halves []Half) {
	for _, name := range names() {
		if !isBerths(name) {
			continue
		}
		if half, ok := HalfOn("/dev/"+name, uuid); ok {
			halves = append(halves, half)
		}
	}
	return halves
}

// HalfOn is false for a disk that cannot be read, too.
func HalfOn(path, uuid string) (Half, bool) {
	d, err := OpenReadOnly(path)
	if err != nil {
		return Half{}, false
	}
	defer d.Close()
	if data := d.Data(); data != nil && data.Mirrored && strings.EqualFold(data.UUID, uuid) {
		return Half{Disk: path, Partition: data.Device, GUID: strings.ToLower(d.table.GUID)}, true
	}
	return Half{}, false
}

func isBerths(name string) bool {
	events, _ := filepath.Glob(filepath.Join("/sys/block", name, name+"*", "uevent"))
	return slices.ContainsFunc(events, func(event string) bool { return strings.Contains(fsutil.Attribute(event), "PARTNAME=berth-") })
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
		sectors, _ := strconv.ParseUint(fsutil.Attribute("/sys/block", name, "size"), 10, 64)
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
		if name := filepath.Base(filepath.Dir(link)); !strings.HasPrefix(name, "sr") && fsutil.Attribute("/sys/block", name, "hidden") != "1" {
			all = append(all, name)
		}
	}
	return all
}

// serial returns a disk's serial number as virtio, NVMe or SCSI give it.
func serial(name string) string {
	text := fsutil.Attribute("/sys/block", name, "serial") + fsutil.Attribute("/sys/block", name, "device/serial")
	if page, _ := os.ReadFile(filepath.Join("/sys/block", name, "device/vpd_pg80")); text == "" && len(page) > 4 {
		text = string(page[4:])
	}
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r <= ' ' || r > unicode.MaxASCII }), "_")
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

// PendingUSB reports whether a USB disk is plugged in that the kernel has not finished with.
func PendingUSB() bool {
	const massStorage = "08"
	interfaces, _ := filepath.Glob("/sys/bus/usb/devices/*:*")
	return slices.ContainsFunc(interfaces, func(dir string) bool {
		disks, _ := filepath.Glob(dir + "/host*/target*/*/block/*")
		return fsutil.Attribute(dir, "bInterfaceClass") == massStorage && len(disks) == 0
	})
}
