//go:build linux

package disk

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/diskfs/go-diskfs/partition/gpt"
	"github.com/google/uuid"
)

// mirrorSpace is what a mirrored data partition takes of the disk's last MiB, for the kernel's RAID superblock and bitmap.
// The file system thus stays where it is, and as large as it is.
const mirrorSpace = mib / 2

// MirrorData makes the data partition, which must not be in use, the first member of a mirror. Create is given the
// enlarged partition and the size of the data in it. The table changes last, so a power cut leaves the data as it was.
func (d *Disk) MirrorData(create func(device string, size int64) error) error {
	data, own := d.Data(), d.named(dataName)
	if own == nil || own.End != d.lastSector() {
		return fmt.Errorf("the data partition is not the last on %s, so it has no room for a mirror's records", d.Path)
	}
	member := *own
	member.Name, member.Type = mirroredName, gpt.LinuxRAID
	member.End, member.Size = own.End+uint64(mirrorSpace/d.sector), own.Size+mirrorSpace
	entries := slices.Clone(d.partitions())
	entries[slices.Index(entries, own)] = &member
	if err := d.announce(entries); err != nil {
		return err
	}
	if err := create(data.Device, data.Size); err != nil {
		return err
	}
	return d.save(entries)
}

// CheckMirror returns an error unless the disk can mirror another, and Berth may erase it.
func (d *Disk) CheckMirror(of *Disk, wipe bool) error {
	if d.sector != of.sector {
		return fmt.Errorf("%s has sectors of %d bytes, and %s has %d: use disks of one kind", d.Path, d.sector, of.Path, of.sector)
	}
	if need := (of.named(dataName, mirroredName).GetStart()+of.Data().Size)/mib*mib + mib; d.size < need {
		return d.tooSmall(need)
	}
	return d.checkErasable(wipe)
}

// Mirror gives the disk the partitions of one that MirrorData has prepared, but none of their contents. Both data
// partitions have the same UUID, which is the mirror's.
func (d *Disk) Mirror(of *Disk, wipe bool) error {
	if err := d.CheckMirror(of, wipe); err != nil {
		return err
	}
	if err := d.claim(wipe); err != nil {
		return err
	}
	var entries []*gpt.Partition
	for _, p := range of.partitions() {
		entry := *p
		if p.Name != mirroredName {
			entry.GUID = uuid.NewString()
		}
		if p.Name == espName {
			// A seed that names a disk to install on must not act when this one boots.
			entry.Attributes |= installedBit
			// Until CopySystem is done, the firmware must not find an earlier system here.
			if err := d.write(make([]byte, mib), int64(p.Start)*d.sector); err != nil {
				return err
			}
		}
		entries = append(entries, &entry)
	}
	if err := d.save(entries); err != nil {
		return err
	}
	return d.Announce()
}

// Release erases the disk's table, and leaves it free for Berth to take again.
func (d *Disk) Release() error { return d.claim(true) }

// CopySystem brings the roots, the seed and the boot partition of a mirror's disk in line with the other's, whose boot
// partition must not be mounted. The boot partition comes last, so that it names no root that is not there yet.
func (d *Disk) CopySystem(ctx context.Context, from *Disk) error {
	for _, letter := range []string{"a", "b"} {
		root, tree, err := d.pair(letter)
		if err != nil {
			return err
		}
		theirRoot, theirTree, err := from.pair(letter)
		if err != nil {
			return err
		}
		// A root's UUID comes from its hash.
		if strings.EqualFold(root.GUID, theirRoot.GUID) {
			continue
		}
		if err := d.match(ctx, from, theirRoot, theirTree); err != nil {
			return err
		}
		root.GUID, tree.GUID = theirRoot.GUID, theirTree.GUID
		if err := d.save(d.partitions()); err != nil {
			return err
		}
	}
	return d.match(ctx, from, from.named(seedName), from.named(espName))
}

// match writes the parts of some partitions that differ. It goes backwards, so that a file system's head comes last.
func (d *Disk) match(ctx context.Context, from *Disk, partitions ...*gpt.Partition) error {
	// The kernel caches a disk apart from its partitions, through which these may have been written.
	for _, each := range []*Disk{d, from} {
		if err := each.flush(); err != nil {
			return fmt.Errorf("flush %s: %w", each.Path, err)
		}
	}
	want, have := make([]byte, 4*mib), make([]byte, 4*mib)
	for _, p := range partitions {
		size, err := from.used(p)
		if err != nil {
			return err
		}
		for end := p.GetStart() + size; end > p.GetStart() && ctx.Err() == nil; end -= int64(len(want)) {
			start := max(end-int64(len(want)), p.GetStart())
			want, have := want[:end-start], have[:end-start]
			if _, err := from.file.ReadAt(want, start); err != nil {
				return fmt.Errorf("read %s: %w", from.Path, err)
			}
			if _, err := d.file.ReadAt(have, start); err == nil && bytes.Equal(want, have) {
				continue
			}
			if err := d.write(want, start); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// used leaves out the room that a root has to grow in. An idle root may hold anything.
func (d *Disk) used(p *gpt.Partition) (int64, error) {
	if !strings.HasPrefix(p.Name, "berth-root-") {
		return p.GetSize(), nil
	}
	size, err := erofsSize(io.NewSectionReader(d.file, p.GetStart(), p.GetSize()))
	return max(0, min(size, p.GetSize())), err
}
