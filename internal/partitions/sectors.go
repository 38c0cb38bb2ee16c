package partitions

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/diskfs/go-diskfs/partition/gpt"
)

// The logical sector sizes that disks have. The image is built with the first.
const (
	SmallSector = 512
	LargeSector = 4096
)

// Rescale returns an entry for the same bytes of a disk with other sectors.
func Rescale(p *gpt.Partition, from, to int64) (*gpt.Partition, error) {
	start, end := int64(p.Start)*from, int64(p.End+1)*from
	if start%to != 0 || end%to != 0 {
		return nil, fmt.Errorf("the partition %s does not lie on sectors of %d bytes", p.Name, to)
	}
	return &gpt.Partition{
		Index: p.Index, Start: uint64(start / to), End: uint64(end/to - 1), Size: uint64(end - start),
		Type: p.Type, Name: p.Name, GUID: p.GUID, Attributes: p.Attributes,
	}, nil
}

// bootSector is how FAT32 begins.
type bootSector struct {
	Jump           [11]byte
	SectorSize     uint16
	ClusterSectors uint8
	Reserved       uint16
	Untouched      [8]byte
	Geometry       [4]byte
	Hidden         uint32
	Sectors        uint32
	FATSectors     uint32
	Root           [8]byte
	InfoSector     uint16
	BackupSector   uint16
}

// RescaleFAT changes the start of a FAT32 file system in place, for a disk with other sectors. Linux and firmware read only one
// whose sectors are the disk's. No file moves, since the tables and the clusters lie on multiples of both sizes.
func RescaleFAT(start []byte, to int) error {
	var b bootSector
	if _, err := binary.Decode(start, binary.LittleEndian, &b); err != nil {
		return fmt.Errorf("read the boot partition: %w", err)
	}
	from := int(b.SectorSize)
	reserved, cluster, table := int(b.Reserved)*from, int(b.ClusterSectors)*from, int64(b.FATSectors)*int64(from)
	// The reserved sectors are the first, the one with the free count, and a copy of each.
	if from != SmallSector && from != LargeSector || table == 0 || reserved > len(start) || reserved < 4*to || b.InfoSector >= b.Reserved ||
		reserved%to != 0 || cluster%to != 0 || cluster/to > 128 || table%int64(to) != 0 {
		return errors.New("the boot partition is not a FAT32 that fits sectors of that size")
	}
	first, info := slices.Clone(start[:SmallSector]), slices.Clone(start[int(b.InfoSector)*from:][:SmallSector])
	b.SectorSize, b.ClusterSectors, b.Reserved, b.InfoSector, b.BackupSector = uint16(to), uint8(cluster/to), uint16(reserved/to), 1, 2
	b.FATSectors, b.Sectors, b.Hidden = uint32(table/int64(to)), uint32(int64(b.Sectors)*int64(from)/int64(to)), uint32(int64(b.Hidden)*int64(from)/int64(to))
	if _, err := binary.Encode(first, binary.LittleEndian, b); err != nil {
		return fmt.Errorf("write the boot partition: %w", err)
	}
	padding := make([]byte, to-SmallSector)
	clear(start[:reserved])
	copy(start, bytes.Repeat(slices.Concat(first, padding, info, padding), 2))
	return nil
}
