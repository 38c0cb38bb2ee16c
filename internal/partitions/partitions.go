// Package partitions reads the GUID partition table of a disk that anyone may have written. It builds everywhere.
package partitions

import (
	"bytes"
	"encoding/binary"

	"github.com/diskfs/go-diskfs/backend"
	"github.com/diskfs/go-diskfs/partition/gpt"
)

const (
	// maxEntries is 64 times what partitioning tools write.
	maxEntries = 8192
	entrySize  = 128
	// sizesAt is where a header has the number of its entries, and then the size of one.
	sizesAt = 80
)

// Read returns a disk's table, or else its backup.
func Read(disk backend.File, sectorSize int) (*gpt.Table, error) {
	return gpt.Read(guarded{disk, sectorSize}, sectorSize, sectorSize)
}

// A guarded disk withholds a header that asks for too much, since the library allocates whatever one says.
type guarded struct {
	backend.File
	sectorSize int
}

func (g guarded) ReadAt(into []byte, offset int64) (int, error) {
	n, err := g.File.ReadAt(into, offset)
	// The library reads each header as the last sector of a read.
	header := into[max(n-g.sectorSize, 0):n]
	if len(header) == g.sectorSize && bytes.HasPrefix(header, []byte("EFI PART")) {
		count, size := binary.LittleEndian.Uint32(header[sizesAt:]), binary.LittleEndian.Uint32(header[sizesAt+4:])
		if count > maxEntries || size != entrySize {
			// Like any damaged header, it then leaves the backup to be tried.
			clear(header)
		}
	}
	return n, err
}
