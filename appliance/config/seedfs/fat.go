package seedfs

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"

	"github.com/diskfs/go-diskfs/backend/file"
	"github.com/diskfs/go-diskfs/filesystem"
	"github.com/diskfs/go-diskfs/filesystem/fat12"
	"github.com/diskfs/go-diskfs/filesystem/fat16"
	"github.com/diskfs/go-diskfs/filesystem/fat32"
)

// maxTable is the allocation table of a 512 GiB disk.
const maxTable = 64 << 20

// fatHeader is what a boot sector says.
type fatHeader struct {
	bits                  int // of an entry in the table
	tableStart, tableSize int64
	label                 string
}

func readFATHeader(from io.ReaderAt) (h fatHeader, ok bool) {
	b := make([]byte, 512)
	if _, err := from.ReadAt(b, 0); err != nil {
		return h, false
	}
	u16 := func(at int) int64 { return int64(binary.LittleEndian.Uint16(b[at:])) }
	u32 := func(at int) int64 { return int64(binary.LittleEndian.Uint32(b[at:])) }
	sector, perCluster, reserved, tables := u16(11), int64(b[13]), u16(14), int64(b[16])
	if u16(510) != 0xaa55 || !slices.Contains([]int64{512, 1024, 2048, 4096}, sector) || perCluster == 0 || reserved == 0 || tables == 0 {
		return h, false
	}
	h.tableStart, h.tableSize = reserved*sector, cmp.Or(u16(22), u32(36))*sector
	clusters := (cmp.Or(u16(19), u32(32)) - reserved - tables*u16(22) - (u16(17)*32+sector-1)/sector) / perCluster
	switch {
	case u16(22) == 0:
		h.bits, h.label = 32, string(b[71:82])
	case clusters >= 4085:
		h.bits, h.label = 16, string(b[43:54])
	default:
		h.bits, h.label = 12, string(b[43:54])
	}
	return h, true
}

func (v *Volume) openFAT(h fatHeader) (err error) {
	if h.tableSize > maxTable {
		return errors.New("it is too large for a seed")
	}
	table := make([]byte, h.tableSize)
	if _, err := v.disk.ReadAt(table, h.tableStart); err != nil {
		return err
	}
	if hasLoop(table, h.bits) {
		return errors.New("a chain of clusters has no end")
	}
	var fsys filesystem.FileSystem
	switch storage := file.New(v.disk, true); h.bits {
	case 12:
		fsys, err = fat12.Read(storage, v.disk.Size(), 0, 0)
	case 16:
		fsys, err = fat16.Read(storage, v.disk.Size(), 0, 0)
	default:
		fsys, err = fat32.Read(storage, v.disk.Size(), 0, 0)
	}
	if err != nil {
		return err
	}
	// Windows writes a label into the root directory only.
	v.tree, v.Label = fatTree{fsys}, cmp.Or(cleanLabel(fsys.Label()), v.Label)
	return nil
}

type fatTree struct{ fsys filesystem.FileSystem }

func (t fatTree) list(dir string) (names []string, err error) {
	entries, err := t.fsys.ReadDir(dir)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

// open returns a file that holds nothing which needs closing.
func (t fatTree) open(name string) (io.Reader, int64, error) {
	f, err := t.fsys.Open(name)
	if err != nil {
		return nil, 0, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, 0, err
	}
	return f, info.Size(), nil
}

// hasLoop reports whether a chain of clusters comes back to itself. The library would follow it until memory ran out.
func hasLoop(table []byte, bits int) bool {
	count := len(table) * 8 / bits
	next := func(cluster int) int {
		var entry [4]byte
		copy(entry[:], table[cluster*bits/8:])
		return int(binary.LittleEndian.Uint32(entry[:]) >> (cluster * bits % 8) & (1<<min(bits, 28) - 1))
	}
	walk := make([]int32, count) // the first cluster of the walk that reached each one
	for first := 2; first < count; first++ {
		cluster := first
		for cluster >= 2 && cluster < count && walk[cluster] == 0 {
			walk[cluster], cluster = int32(first), next(cluster)
		}
		// In a full table the mark for a chain's end is an index too.
		if cluster >= 2 && cluster < min(count, 1<<min(bits, 28)-9) && walk[cluster] == int32(first) {
			return true
		}
	}
	return false
}

// Build returns a FAT file system with the label CIDATA that holds files, by path. It is size bytes long, or
// 128 MiB if that is less: more room is of no use to a seed. An empty file says nothing and is left out, since the
// library would give it a cluster, which a disk check calls damage.
func Build(size int64, files map[string][]byte) ([]byte, error) {
	size = min(size, 128<<20)
	image := memory{data: make([]byte, size)}
	image.disk = &disk{SectionReader: io.NewSectionReader(&image, 0, size)}
	fsys, err := fat16.Create(file.New(&image, false), size, 0, 512, Label, false)
	if err != nil {
		return nil, fmt.Errorf("make the seed's file system: %w", err)
	}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if len(files[name]) == 0 {
			continue
		}
		if err := writeFile(fsys, name, files[name]); err != nil {
			return nil, fmt.Errorf("put %s into a seed of %d MiB: %w", name, size>>20, err)
		}
	}
	// The library takes cluster 2 for the root directory, as FAT32 does. In FAT16 a disk check calls that damage.
	h, _ := readFATHeader(&image)
	for _, table := range []int64{h.tableStart, h.tableStart + h.tableSize} {
		clear(image.data[table+4:][:2])
	}
	return image.data, nil
}

// Write puts what Build returns into to, from offset on, so nothing is left of an earlier seed and its secrets.
// It writes whole sectors. Where to can be read, it leaves out what is already there, so a sparse file stays so.
func Write(to io.WriterAt, offset, size int64, files map[string][]byte) error {
	image, err := Build(size, files)
	if err != nil {
		return err
	}
	old := make([]byte, 1<<20)
	for chunk := range slices.Chunk(image, len(old)) {
		known := 0
		if from, ok := to.(io.ReaderAt); ok {
			known, _ = from.ReadAt(old[:len(chunk)], offset)
		}
		if !bytes.Equal(old[:known], chunk) {
			if _, err := to.WriteAt(chunk, offset); err != nil {
				return fmt.Errorf("write the seed: %w", err)
			}
		}
		offset += int64(len(chunk))
	}
	return nil
}

func writeFile(fsys filesystem.FileSystem, name string, data []byte) error {
	if dir := path.Dir(name); dir != "." {
		if err := fsys.Mkdir(dir); err != nil {
			return err
		}
	}
	f, err := fsys.OpenFile(name, os.O_CREATE|os.O_RDWR)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return errors.Join(err, f.Close())
}

// memory is a writable file for the library.
type memory struct {
	*disk
	data []byte
}

func (m *memory) ReadAt(p []byte, offset int64) (int, error) { return copy(p, m.data[offset:]), nil }

func (m *memory) WriteAt(p []byte, offset int64) (int, error) {
	if offset+int64(len(p)) > int64(len(m.data)) {
		return 0, errors.New("there is no room")
	}
	return copy(m.data[offset:], p), nil
}
