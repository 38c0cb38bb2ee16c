//go:build linux

package disk

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/diskfs/go-diskfs/partition/gpt"
	"github.com/google/uuid"

	"github.com/berth/berth/internal/partitions"
)

// installedBit is set in the attributes of an ESP that Install wrote. Bits from 48 up belong to the partition's type.
const installedBit = 1 << 48

// WasInstalled reports whether the disk was written by Install, and not flashed.
func (d *Disk) WasInstalled() bool {
	esp := d.named(espName)
	return esp != nil && esp.Attributes&installedBit != 0
}

// Installation describes a copy of the running system.
type Installation struct {
	// From is the disk that the system runs from. Root and Tree are the UUIDs of its active root and hash partitions.
	From       *Disk
	Root, Tree string
	// Verified is the root's contents, read through dm-verity.
	Verified io.ReaderAt
	// Wipe allows a target that is not blank.
	Wipe bool
	// Seed, if set, is called with the copy of the seed partition before the target becomes bootable.
	Seed func(device string) error
	// Progress counts the bytes that were written and those that were read back.
	Progress func(done, total int64)
}

// extent is a part of the source that goes to the same offset of the target.
type extent struct {
	from   *io.SectionReader
	offset int64
}

// Install copies the ESP, the active root and the seed to the disk, and reads them back. The table comes last, so
// the disk boots only once it is whole. The data partition is left to its first boot.
func (d *Disk) Install(ctx context.Context, job Installation) error {
	if d.sector != partitions.SmallSector && d.sector != partitions.LargeSector {
		return fmt.Errorf("%s has sectors of %d bytes, and the image needs 512 or 4096: use it as the data disk", d.Path, d.sector)
	}
	entries, extents, err := job.plan(d.sector)
	if err != nil {
		return err
	}
	// The first boot may put its data elsewhere, so all that must fit is the system.
	if need := int64(d.next(entries, "", "").Start)*d.sector + mib; d.size < need {
		return d.tooSmall(need)
	}
	if err := d.claim(job.Wipe); err != nil {
		return err
	}
	if err := d.copyIn(ctx, extents, job.Progress); err != nil {
		return err
	}
	if job.Seed != nil {
		seed := job.From.named(seedName)
		if err := d.announce(entries); err != nil {
			return err
		}
		if err := job.Seed(d.node(seed)); err != nil {
			return fmt.Errorf("copy the seed: %w", err)
		}
	}
	return d.save(entries)
}

func (job Installation) plan(sector int64) (entries []*gpt.Partition, extents []extent, err error) {
	from := job.From
	root, tree := from.withUUID(job.Root), from.withUUID(job.Tree)
	if root == nil || tree == nil || !from.holdsSystem() || from.named(seedName) == nil {
		return nil, nil, fmt.Errorf("%s does not have the partitions of the running system", from.Path)
	}
	rootSize, err := erofsSize(job.Verified)
	if err != nil {
		return nil, nil, err
	}
	for _, p := range from.partitions() {
		if p.Index > from.named(seedName).Index {
			continue
		}
		offset := int64(p.Start) * from.sector
		entry, err := partitions.Rescale(p, from.sector, sector)
		if err != nil {
			return nil, nil, err
		}
		// The root hash names the active pair. The rest get UUIDs of their own, which tell the two disks apart.
		if p != root && p != tree {
			entry.GUID = uuid.NewString()
		}
		if p.Name == espName {
			entry.Attributes |= installedBit
		}
		entries = append(entries, entry)
		switch {
		case p == root:
			extents = append(extents, extent{io.NewSectionReader(job.Verified, 0, rootSize), offset})
		case p.Name == espName && sector != from.sector:
			start := make([]byte, mib)
			if _, err := from.file.ReadAt(start, offset); err != nil {
				return nil, nil, fmt.Errorf("read the boot partition: %w", err)
			} else if err := partitions.RescaleFAT(start, int(sector)); err != nil {
				return nil, nil, err
			}
			extents = append(extents, extent{io.NewSectionReader(bytes.NewReader(start), 0, mib), offset},
				extent{io.NewSectionReader(from.file, offset+mib, int64(p.Size)-mib), offset + mib})
		case p == tree, p.Name == espName, p.Name == seedName:
			extents = append(extents, extent{io.NewSectionReader(from.file, offset, int64(p.Size)), offset})
		}
	}
	return entries, extents, nil
}

// erofsSize returns how much of its partition the root file system uses.
func erofsSize(root io.ReaderAt) (int64, error) {
	var super [40]byte
	if _, err := root.ReadAt(super[:], 1024); err != nil {
		return 0, fmt.Errorf("read the root file system: %w", err)
	}
	blockBits, blocks := super[12], binary.LittleEndian.Uint32(super[36:])
	return int64(blocks) << blockBits, nil
}

func (d *Disk) copyIn(ctx context.Context, extents []extent, progress func(done, total int64)) error {
	var done, total int64
	for _, e := range extents {
		total += 2 * e.from.Size()
	}
	buffer := make([]byte, 4*mib)
	pass := func(to io.Writer, from *io.SectionReader) (uint32, error) {
		var sum uint32
		for offset := int64(0); offset < from.Size(); offset += int64(len(buffer)) {
			chunk := buffer[:min(int64(len(buffer)), from.Size()-offset)]
			if _, err := io.ReadFull(from, chunk); err != nil {
				return 0, err
			}
			if _, err := to.Write(chunk); err != nil {
				return 0, err
			}
			sum = crc32.Update(sum, crc32.IEEETable, chunk)
			done += int64(len(chunk))
			progress(done, total)
			if ctx.Err() != nil {
				return 0, ctx.Err()
			}
		}
		return sum, nil
	}
	for _, e := range extents {
		wrote, err := pass(io.NewOffsetWriter(d.file, e.offset), e.from)
		if err == nil {
			err = d.flush()
		}
		if err != nil {
			return fmt.Errorf("copy the system to %s: %w", d.Path, err)
		}
		read, err := pass(io.Discard, io.NewSectionReader(d.file, e.offset, e.from.Size()))
		if err != nil {
			return fmt.Errorf("read %s back: %w", d.Path, err)
		}
		if read != wrote {
			return fmt.Errorf("%s does not return what was written to it: replace the disk", d.Path)
		}
	}
	return nil
}

// ESPEntry returns the ESP's entry in the table, for the firmware's boot menu.
func (d *Disk) ESPEntry() (gpt.Partition, error) {
	if !d.holdsSystem() {
		return gpt.Partition{}, fmt.Errorf("%s has no boot partition", d.Path)
	}
	return *d.named(espName), nil
}
