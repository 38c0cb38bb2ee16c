package image

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/diskfs/go-diskfs/partition/gpt"

	"github.com/berth/berth/internal/partitions"
)

// A patch replaces some of an image's bytes on their way to the disk.
type patch struct {
	offset int64
	data   []byte
}

// applyTo changes the part of a chunk that the patch covers.
func (p patch) applyTo(chunk []byte, offset int64) {
	if first := max(offset, p.offset); first < min(offset+int64(len(chunk)), p.offset+int64(len(p.data))) {
		copy(chunk[first-offset:], p.data[first-p.offset:])
	}
}

// patchFile keeps what the library writes.
type patchFile struct {
	headFile
	patches []patch
}

func (f *patchFile) WriteAt(data []byte, offset int64) (int, error) {
	f.patches = append(f.patches, patch{offset, slices.Clone(data)})
	return len(data), nil
}

// rescaledTable returns the patches that make an image's partition table, and the backup of that, fit a disk with other sectors.
func (l layout) rescaledTable(sector int) ([]patch, error) {
	table := &gpt.Table{GUID: l.table.GUID, LogicalSectorSize: sector, PhysicalSectorSize: sector, ProtectiveMBR: true}
	end := int64(0)
	for _, p := range l.table.Partitions {
		rescaled, err := partitions.Rescale(p, int64(l.table.LogicalSectorSize), int64(sector))
		if err != nil {
			return nil, err
		}
		table.Partitions, end = append(table.Partitions, rescaled), max(end, p.GetStart()+p.GetSize())
	}
	file := &patchFile{headFile{bytes.NewReader(nil)}, []patch{{0, make([]byte, chunkSize)}, {end, make([]byte, l.size-end)}}}
	if err := table.Write(file, l.size); err != nil {
		return nil, fmt.Errorf("write the partition table for sectors of %d bytes: %w", sector, err)
	}
	return file.patches, nil
}
