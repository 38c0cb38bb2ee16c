package image

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"

	"github.com/diskfs/go-diskfs/partition/gpt"

	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/internal/partitions"
)

// chunkSize is the unit of reading and writing. The first chunk holds the partition table.
const chunkSize = 1 << 20

// layout is what an image's partition table says, in bytes.
type layout struct {
	size, seedStart, seedSize int64
	// bootStart is where the first partition is, which the firmware reads.
	bootStart int64
	table     *gpt.Table
}

// readLayout takes the first chunk of an image.
func readLayout(name string, head []byte) (layout, error) {
	table, err := partitions.Read(headFile{bytes.NewReader(head)}, partitions.SmallSector)
	if err != nil {
		table, err = partitions.Read(headFile{bytes.NewReader(head)}, partitions.LargeSector)
	}
	if err != nil {
		return layout{}, fmt.Errorf("%s is not a Berth image: it has no partition table; give berth.raw, unpacked", name)
	}
	for _, p := range table.Partitions {
		l := layout{size: int64(table.TotalSize()), seedStart: p.GetStart(), seedSize: p.GetSize(), bootStart: table.Partitions[0].GetStart(), table: table}
		if p.Name == seedfs.Partition && l.seedStart >= chunkSize && l.seedSize > 0 && l.seedSize <= l.size-l.seedStart {
			return l, nil
		}
	}
	return layout{}, fmt.Errorf("%s is not a Berth image: it has no partition named %s", name, seedfs.Partition)
}

// cutShort is the error for an image that has fewer bytes than its table says.
func (l layout) cutShort(name string, size int64) error {
	return fmt.Errorf("%s is cut short: it has %d bytes of %d; build or download it again", name, size, l.size)
}

// headFile is a file for the library.
type headFile struct{ *bytes.Reader }

func (headFile) Stat() (fs.FileInfo, error) { return nil, errors.ErrUnsupported }
func (headFile) Close() error               { return nil }
