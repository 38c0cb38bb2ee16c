//go:build linux

// Package disk keeps Berth's disk layout, which docs/image-reference.md describes: it finds the system's partitions, makes the
// data partition, and installs or mirrors the running image on another disk.
//
// Every change is ordered so that a power cut leaves a state from which the same call finishes the work.
package disk

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/diskfs/go-diskfs/backend"
	"github.com/diskfs/go-diskfs/partition/gpt"

	"github.com/berth/berth/internal/partitions"
)

// The names of the partitions. Those that end in a number carry the format's version.
const (
	espName      = "berth-esp-v1"
	seedName     = "berth-seed"
	dataName     = "berth-data-v1"
	newDataName  = "berth-data-new"
	mirroredName = "berth-data-v2"

	format = 1
	// mirroredFormat is that of a data partition in a mirror.
	mirroredFormat = 2
)

const (
	mib = 1 << 20
	// claimMark is the whole first sector of a disk that Berth has begun to take over.
	claimMark = "Berth is preparing this disk.\n"
)

type file interface {
	backend.WritableFile
	Sync() error
	Fd() uintptr
}

// A Disk is an open whole disk, or a file that stands for one. It is for one goroutine.
type Disk struct {
	Path   string
	file   file
	size   int64
	sector int64
	// table is nil if the disk has no GPT.
	table *gpt.Table
}

// Open opens a disk for reading and writing. It refuses one that a newer Berth laid out.
func Open(path string) (*Disk, error) { return open(path, os.O_RDWR) }

func open(path string, flags int) (*Disk, error) {
	f, err := os.OpenFile(path, flags, 0)
	if err != nil {
		return nil, err
	}
	d := &Disk{Path: path, file: f, sector: sectorSize(f)}
	if err := d.load(); err != nil {
		f.Close()
		return nil, err
	}
	return d, nil
}

func (d *Disk) load() (err error) {
	if d.size, err = d.file.Seek(0, io.SeekEnd); err != nil {
		return fmt.Errorf("get the size of %s: %w", d.Path, err)
	}
	if d.claimed() {
		return nil
	}
	// An error means that there is no table; claim finds out whether there is anything else.
	d.table, _ = partitions.Read(d.file, int(d.sector))
	for _, p := range d.partitions() {
		for prefix, known := range map[string]int{"berth-esp-v": format, "berth-data-v": mirroredFormat} {
			suffix, ours := strings.CutPrefix(p.Name, prefix)
			if version, _ := strconv.Atoi(suffix); ours && version > known {
				return fmt.Errorf("%s has layout %d and this Berth knows layout %d: boot the newer image", d.Path, version, known)
			}
		}
	}
	return nil
}

// Close closes the disk.
func (d *Disk) Close() error { return d.file.Close() }

// Sync has the disk empty its cache.
func (d *Disk) Sync() error { return d.file.Sync() }

// holdsSystem reports whether Berth can boot from the disk.
func (d *Disk) holdsSystem() bool { return d.named(espName) != nil }

// ESP returns the device of the EFI system partition.
func (d *Disk) ESP() string { return d.node(d.named(espName)) }

// Partition returns the device of the partition with the given UUID, or "".
func (d *Disk) Partition(uuid string) string { return d.node(d.withUUID(uuid)) }

func (d *Disk) partitions() []*gpt.Partition {
	if d.table == nil {
		return nil
	}
	return d.table.Partitions
}

func (d *Disk) find(match func(*gpt.Partition) bool) *gpt.Partition {
	if i := slices.IndexFunc(d.partitions(), match); i >= 0 {
		return d.partitions()[i]
	}
	return nil
}

func (d *Disk) named(names ...string) *gpt.Partition {
	return d.find(func(p *gpt.Partition) bool { return slices.Contains(names, p.Name) })
}

func (d *Disk) withUUID(uuid string) *gpt.Partition {
	return d.find(func(p *gpt.Partition) bool { return strings.EqualFold(p.GUID, uuid) })
}

// node returns the kernel's name for a partition: sda1, but nvme0n1p1.
func (d *Disk) node(p *gpt.Partition) string {
	if p == nil {
		return ""
	}
	if last := d.Path[len(d.Path)-1]; '0' <= last && last <= '9' {
		return fmt.Sprintf("%sp%d", d.Path, p.Index)
	}
	return fmt.Sprintf("%s%d", d.Path, p.Index)
}

// save writes a table that spans the whole disk. The backup is on the disk before the first table is touched, and
// the protective MBR comes last: until then, a claimed disk still counts as claimed.
func (d *Disk) save(partitions []*gpt.Partition) error {
	if d.table != nil && d.table.RecoveredFromBackup {
		if err := d.repair(); err != nil {
			return err
		}
	}
	table := &gpt.Table{Partitions: partitions, LogicalSectorSize: int(d.sector), PhysicalSectorSize: int(d.sector)}
	if d.table != nil {
		table.GUID = d.table.GUID
	}
	if err := table.Write(d.file, d.size); err != nil {
		return fmt.Errorf("write the partition table of %s: %w", d.Path, err)
	}
	d.table = table
	// One entry of type 0xEE that covers the disk. The library would write it first, and over part of the sector only.
	mbr := make([]byte, d.sector)
	sectors := min(d.size/d.sector-1, 1<<32-1)
	copy(mbr[446:], []byte{0, 0, 2, 0, 0xee, 0xff, 0xff, 0xff, 1, 0, 0, 0, byte(sectors), byte(sectors >> 8), byte(sectors >> 16), byte(sectors >> 24)})
	copy(mbr[510:], []byte{0x55, 0xaa})
	return d.write(mbr, 0)
}

// repair rebuilds a torn first table from the backup, which is the only good copy until then and must not be written.
func (d *Disk) repair() error {
	backup, err := partitions.Read(d.file, int(d.sector))
	if err == nil {
		err = backup.Write(frontOnly{d.file}, d.size)
	}
	if err != nil {
		return fmt.Errorf("repair the partition table of %s: %w", d.Path, err)
	}
	return nil
}

// frontOnly drops writes beyond a disk's first MiB.
type frontOnly struct{ file }

func (f frontOnly) WriteAt(data []byte, offset int64) (int, error) {
	if offset >= mib {
		return len(data), nil
	}
	return f.file.WriteAt(data, offset)
}

func (d *Disk) write(data []byte, offset int64) error {
	_, err := d.file.WriteAt(data, offset)
	if err == nil {
		err = d.file.Sync()
	}
	if err != nil {
		return fmt.Errorf("write to %s: %w", d.Path, err)
	}
	return nil
}

// ErrNotEmpty means that a disk holds something, and that nobody allowed Berth to erase it.
var ErrNotEmpty = errors.New("is not empty")

// checkErasable allows, without wipe, only a disk that is blank or that Berth had begun to take before.
func (d *Disk) checkErasable(wipe bool) error {
	head, tail := make([]byte, mib), make([]byte, mib)
	for offset, part := range map[int64][]byte{0: head, d.size - mib: tail} {
		if _, err := d.file.ReadAt(part, offset); err != nil {
			return fmt.Errorf("read %s: %w", d.Path, err)
		}
	}
	if !wipe && !d.claimed() {
		if n := len(d.partitions()); n > 0 {
			return fmt.Errorf("%s %w: it has %d partition(s)", d.Path, ErrNotEmpty, n)
		}
		// Every file system, RAID, LVM and partition table leaves a mark in the first or the last MiB. A GPT
		// without partitions is nothing worth keeping.
		if d.table != nil {
			skip := 2*d.sector + 128*gpt.PartitionEntrySize
			head, tail = head[skip:], tail[:mib-skip+d.sector]
		}
		if !blank(head) || !blank(tail) {
			return fmt.Errorf("%s %w: it holds a file system or other data", d.Path, ErrNotEmpty)
		}
	}
	return nil
}

// claim takes a disk over.
func (d *Disk) claim(wipe bool) error {
	if err := d.checkErasable(wipe); err != nil {
		return err
	}
	d.table = nil
	if err := d.write(d.mark(), 0); err != nil {
		return err
	}
	zeros := make([]byte, mib)
	return errors.Join(d.write(zeros[d.sector:], d.sector), d.write(zeros, d.size-mib))
}

func (d *Disk) mark() []byte {
	sector := make([]byte, d.sector)
	copy(sector, claimMark)
	return sector
}

func (d *Disk) claimed() bool {
	sector := make([]byte, d.sector)
	_, err := d.file.ReadAt(sector, 0)
	return err == nil && bytes.Equal(sector, d.mark())
}

// blank reports whether data is as it leaves the factory: zeros, or ones on some flash.
func blank(data []byte) bool {
	return bytes.Count(data, []byte{0}) == len(data) || bytes.Count(data, []byte{0xff}) == len(data)
}
