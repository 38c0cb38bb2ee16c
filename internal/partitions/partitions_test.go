package partitions

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"io/fs"
	"math"
	"testing"
)

const sector = 512

// A disk fails its test if more than a table is asked of it.
type disk struct {
	fs.File
	*bytes.Reader
	t *testing.T
}

func (d disk) Read(into []byte) (int, error) { return d.Reader.Read(into) }

func (d disk) ReadAt(into []byte, offset int64) (int, error) {
	if len(into) > maxEntries*entrySize {
		d.t.Errorf("%d bytes are read at once", len(into))
	}
	return d.Reader.ReadAt(into, offset)
}

// newDisk returns one with right checksums and a header in its second sector, or else in its last.
func newDisk(t *testing.T, count, size uint32, start uint64, entries []byte, backup bool) disk {
	data, order := make([]byte, 2<<20), binary.LittleEndian
	copy(data[2*sector:], entries)
	at := sector
	if backup {
		at = len(data) - sector
	}
	header := data[at:][:92]
	copy(header, "EFI PART\x00\x00\x01\x00\x5c")
	order.PutUint64(header[24:], uint64(at/sector))
	order.PutUint64(header[72:], start)
	order.PutUint32(header[sizesAt:], count)
	order.PutUint32(header[sizesAt+4:], size)
	order.PutUint32(header[88:], crc32.ChecksumIEEE(data[2*sector:][:min(uint64(count)*uint64(size), 3<<19)]))
	order.PutUint32(header[16:], crc32.ChecksumIEEE(header))
	return disk{Reader: bytes.NewReader(data), t: t}
}

func TestSizeOfATable(t *testing.T) {
	for _, c := range []struct {
		count, size uint32
		fits        bool
	}{{128, entrySize, true}, {maxEntries, entrySize, true}, {maxEntries + 1, entrySize, false}, {math.MaxUint32, math.MaxUint32, false}} {
		for _, backup := range []bool{false, true} {
			if _, err := Read(newDisk(t, c.count, c.size, 2, nil, backup), sector); (err == nil) != c.fits {
				t.Errorf("%+v, as a backup %t: got %v", c, backup, err)
			}
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(uint32(128), uint32(entrySize), uint64(2), bytes.Repeat([]byte{0xd8}, 200), false)
	f.Add(uint32(1), uint32(0), uint64(math.MaxUint64), []byte{}, true)
	f.Fuzz(func(t *testing.T, count, size uint32, start uint64, entries []byte, backup bool) {
		if table, err := Read(newDisk(t, count, size, start, entries, backup), sector); err == nil && len(table.Partitions) > int(count) {
			t.Errorf("%d entries give %d partitions", count, len(table.Partitions))
		}
	})
}
