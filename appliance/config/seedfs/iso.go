package seedfs

import (
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
)

// go-diskfs reads ISO 9660 too, but it finds no nested directory by its Joliet name, and it allocates whatever size
// a damaged record states, which would end PID 1.

const (
	isoBlock       = 2048
	isoDescriptors = 16 * isoBlock
	maxDirectory   = 1 << 20
)

// isoTree reads the Joliet tree if there is one, or else the primary one with its Rock Ridge names.
type isoTree struct {
	disk   io.ReaderAt
	root   extent
	joliet bool
}

type extent struct{ start, size int64 }

// extentOf takes a directory record.
func extentOf(record []byte) extent {
	return extent{int64(binary.LittleEndian.Uint32(record[2:])) * isoBlock, int64(binary.LittleEndian.Uint32(record[10:]))}
}

func openISO(disk io.ReaderAt) (*isoTree, error) {
	const primary, supplementary, last, rootRecord, escapes = 1, 2, 255, 156, 88
	tree, descriptor := &isoTree{disk: disk}, make([]byte, isoBlock)
	for i := int64(0); i < 16 && descriptor[0] != last; i++ {
		if _, err := disk.ReadAt(descriptor, isoDescriptors+i*isoBlock); err != nil {
			return nil, err
		}
		// ISO 9660:1999 has long names in a supplementary tree without escapes.
		if descriptor[0] == primary || descriptor[0] == supplementary {
			tree.root, tree.joliet = extentOf(descriptor[rootRecord:]), string(descriptor[escapes:][:2]) == "%/"
		}
	}
	return tree, nil
}

func (t *isoTree) entries(dir extent) (map[string]extent, error) {
	if dir.size > maxDirectory {
		return nil, errors.New("a directory is larger than 1 MiB")
	}
	data := make([]byte, dir.size)
	if _, err := t.disk.ReadAt(data, dir.start); err != nil {
		return nil, err
	}
	entries := map[string]extent{}
	for block := range slices.Chunk(data, isoBlock) {
		for ; len(block) > 0 && block[0] != 0; block = block[block[0]:] {
			record := block[:min(int(block[0]), len(block))]
			if len(record) < int(block[0]) || len(record) < 34 || len(record) < 33+int(record[32]) {
				return nil, errors.New("a directory's record is malformed")
			}
			// The directory itself and its parent are named 0 and 1.
			if record[32] > 1 || record[33] > 1 {
				entries[t.name(record)] = extentOf(record)
			}
		}
	}
	return entries, nil
}

func (t *isoTree) name(record []byte) string {
	name, rest := record[33:][:record[32]], record[min((33+int(record[32])+1)&^1, len(record)):]
	for ; len(rest) > 5 && rest[2] >= 4 && int(rest[2]) <= len(rest); rest = rest[rest[2]:] {
		if string(rest[:2]) == "NM" && rest[2] > 5 {
			return string(rest[5:rest[2]])
		}
	}
	if t.joliet {
		name, _ = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM).NewDecoder().Bytes(name) // it replaces what it cannot read
	}
	return strings.TrimSuffix(strings.TrimSuffix(string(name), ";1"), ".")
}

func (t *isoTree) locate(name string) (extent, error) {
	at := t.root
	if name == "." {
		return at, nil
	}
	for element := range strings.SplitSeq(name, "/") {
		entries, err := t.entries(at)
		if err != nil {
			return at, err
		}
		var ok bool
		if at, ok = entries[element]; !ok {
			return at, fs.ErrNotExist
		}
	}
	return at, nil
}

func (t *isoTree) list(dir string) ([]string, error) {
	at, err := t.locate(dir)
	if err != nil {
		return nil, err
	}
	entries, err := t.entries(at)
	return slices.Sorted(maps.Keys(entries)), err
}

func (t *isoTree) open(name string) (io.Reader, int64, error) {
	at, err := t.locate(name)
	return io.NewSectionReader(t.disk, at.start, at.size), at.size, err
}
