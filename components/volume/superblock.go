package volume

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Superblock is what Berth reads of a volume's ext4.
type Superblock struct {
	Size int64
	// HasErrors is true once a kernel has found the file system inconsistent.
	HasErrors bool
}

// BlockSize is that of every volume's file system.
const BlockSize = 4096

// ReadSuperblock reads a few numbers at fixed places, so it is safe on a stranger's disk.
func ReadSuperblock(disk io.ReaderAt) (Superblock, error) {
	const (
		start                                       = 1024
		blocksLowAt, magicAt, stateAt, blocksHighAt = 0x04, 0x38, 0x3a, 0x150
		magic, errorsFlag                           = 0xef53, 2
	)
	var b [1024]byte
	if _, err := disk.ReadAt(b[:], start); err != nil {
		return Superblock{}, fmt.Errorf("its file system cannot be read (%w)", err)
	}
	order := binary.LittleEndian
	if order.Uint16(b[magicAt:]) != magic {
		return Superblock{}, errors.New("its file system is damaged, with no superblock left")
	}
	blocks := int64(order.Uint32(b[blocksHighAt:]))<<32 | int64(order.Uint32(b[blocksLowAt:]))
	return Superblock{Size: blocks * BlockSize, HasErrors: order.Uint16(b[stateAt:])&errorsFlag != 0}, nil
}
