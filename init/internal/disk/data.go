//go:build linux

package disk

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/diskfs/go-diskfs/partition/gpt"
	"github.com/dustin/go-humanize"
	"github.com/google/uuid"
)

const (
	// pointerType marks the entry that stands in for a data partition on another disk. Its name is that one's UUID.
	pointerType gpt.Type = "B3D1A0C4-6E52-4F0B-9C57-0D7A1E5B8F21"
	// minData is the smallest data partition that is worth making.
	minData = 1 << 30
)

// Data is a data partition.
type Data struct {
	Device, UUID string
	Size         int64
	// Formatted is false from when the partition is made or reset until FinishData. It then holds nothing to keep.
	Formatted bool
	// Mirrored means that it is one half of a mirror, and must not be mounted by itself.
	Mirrored bool
}

// Data returns the disk's data partition, or nil.
func (d *Disk) Data() *Data {
	p := d.named(dataName, newDataName, mirroredName)
	if p == nil {
		return nil
	}
	return &Data{Device: d.node(p), UUID: strings.ToUpper(p.GUID), Size: int64(p.End-p.Start+1) * d.sector, Formatted: p.Name != newDataName, Mirrored: p.Name == mirroredName}
}

// AddData gives the rest of a system disk to a data partition, unless it has one.
func (d *Disk) AddData() error {
	if d.Data() != nil {
		return nil
	}
	kept := d.withoutData()
	p := d.next(kept, gpt.LinuxFilesystem, newDataName)
	if err := d.fits(int64(p.Start) * d.sector); err != nil {
		return err
	}
	p.End = d.lastSector()
	return d.save(append(kept, p))
}

// Dedicate gives a whole disk to a data partition. One that is already there keeps its contents, even with wipe.
func (d *Disk) Dedicate(wipe bool) error {
	if d.Data() != nil && len(d.partitions()) == 1 {
		return nil
	}
	if err := d.fits(mib); err != nil {
		return err
	}
	if err := d.claim(wipe); err != nil {
		return err
	}
	return d.AddData()
}

// fits checks that a data partition can start at the given offset.
func (d *Disk) fits(offset int64) error {
	if need := offset + minData + mib; d.size < need {
		return d.tooSmall(need)
	}
	return nil
}

func (d *Disk) tooSmall(need int64) error {
	return fmt.Errorf("%s is too small: it has %s and needs at least %s", d.Path, humanize.IBytes(uint64(d.size)), humanize.IBytes(uint64(need)))
}

// FinishData records that the data partition has its file system.
func (d *Disk) FinishData() error { return d.renameData(dataName) }

// ResetData gives up the data partition's contents.
func (d *Disk) ResetData() error { return d.renameData(newDataName) }

func (d *Disk) renameData(name string) error {
	p := d.named(dataName, newDataName, mirroredName)
	if p == nil {
		return errors.New(d.Path + " has no data partition")
	}
	// Under its old UUID, a disk that was away at the reset would pass for the other half of the next mirror.
	if p.Name == mirroredName {
		p.Type, p.GUID, p.End, p.Size = gpt.LinuxFilesystem, uuid.NewString(), d.lastSector(), 0
	}
	p.Name = name
	return d.save(d.partitions())
}

// GrowData extends the data partition to the end of a disk that was enlarged, unless it is mirrored. It also mends a torn table.
func (d *Disk) GrowData() error {
	p := d.named(dataName, mirroredName)
	if p == nil {
		return nil
	}
	last := d.find(func(other *gpt.Partition) bool { return other.Start > p.Start }) == nil
	if last && p.Name == dataName && p.End < d.lastSector() {
		p.End, p.Size = d.lastSector(), 0
	} else if !d.table.RecoveredFromBackup {
		return nil
	}
	return d.save(d.partitions())
}

// DataElsewhere returns the UUID of a system disk's data partition if that is on another disk, or "".
func (d *Disk) DataElsewhere() string {
	if p := d.find(func(p *gpt.Partition) bool { return p.Type == pointerType }); p != nil {
		return p.Name
	}
	return ""
}

// SetDataElsewhere records on a system disk which partition holds its data, or with "" that none does. The machine
// then finds its data without a seed, and never starts empty because that disk is missing.
func (d *Disk) SetDataElsewhere(uuid string) error {
	if own := d.Data(); own != nil && own.Formatted {
		return errors.New(d.Path + " has a data partition of its own")
	}
	kept := d.withoutData()
	if uuid != "" {
		pointer := d.next(kept, pointerType, uuid)
		// The image ends with its seed and the backup table. The gap before the first partition is always there.
		pointer.Start = uint64(mib/d.sector) - 1
		pointer.End = pointer.Start
		kept = append(kept, pointer)
	}
	return d.save(kept)
}

func (d *Disk) withoutData() []*gpt.Partition {
	return slices.DeleteFunc(slices.Clone(d.partitions()), func(p *gpt.Partition) bool {
		return p.Type == pointerType || p.Name == newDataName
	})
}

// next returns an entry that starts at the first whole MiB after the others. The caller gives it an end.
func (d *Disk) next(others []*gpt.Partition, kind gpt.Type, name string) *gpt.Partition {
	align := uint64(mib / d.sector)
	p := &gpt.Partition{Index: 1, Start: align, Type: kind, Name: name, GUID: uuid.NewString()}
	for _, other := range others {
		p.Index = max(p.Index, other.Index+1)
		p.Start = max(p.Start, (other.End/align+1)*align)
	}
	return p
}

// lastSector leaves the last MiB to the backup table.
func (d *Disk) lastSector() uint64 { return uint64((d.size/mib-1)*mib/d.sector - 1) }
