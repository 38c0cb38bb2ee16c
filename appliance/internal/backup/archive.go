package backup

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
)

// pageSize is the unit in which a disk has holes.
const pageSize = 4096

// An Archive streams a backup of either format. Read Cluster to its end, and then Fill each volume in order.
// Only when the last of those steps succeeds is the file known to be whole.
type Archive struct {
	// Volumes are in the order of their names.
	Volumes []Volume
	// Cluster gives a file of format 1, which has a checksum of its own.
	Cluster io.Reader

	frames   *frames
	unpacker *chunkUnpacker
	filled   int
}

// OpenArchive reads as far as the list of the volumes. It refuses an index, which Assemble must complete first.
func OpenArchive(file io.Reader) (*Archive, error) {
	from := bufio.NewReaderSize(file, bufferSize)
	format, err := formatOf(from)
	if err != nil {
		return nil, err
	} else if format == ofAppliance {
		return nil, errOfAppliance
	} else if format == plainFormat {
		return &Archive{Cluster: from}, nil
	}
	a := new(Archive)
	if a.frames, err = openFrames(from); err != nil {
		return nil, err
	} else if a.frames.kind == kindFolder {
		return nil, errIndex
	}
	if a.frames.kind != kindVolumes || json.Unmarshal(a.frames.body, &a.Volumes) != nil || len(a.Volumes) == 0 {
		return nil, errDamaged
	}
	for i, v := range a.Volumes {
		if v.Size < ChunkSize || i > 0 && v.Name <= a.Volumes[i-1].Name {
			return nil, errDamaged
		}
	}
	a.Cluster = &pieceReader{frames: a.frames}
	a.unpacker, err = newChunkUnpacker()
	return a, err
}

// Fill writes the next volume to a disk that is all zeros. It leaves out the pages that are, so they stay holes.
func (a *Archive) Fill(disk io.WriterAt) error {
	volume, size, last := uint32(a.filled), a.Volumes[a.filled].Size, a.filled == len(a.Volumes)-1
	a.filled++
	for next := int64(0); a.frames.kind != kindEnd; {
		at, packed, err := a.frames.position()
		switch {
		case err != nil || a.frames.kind != kindChunk:
			return errDamaged
		case at.Volume > volume && !last:
			return nil
		case at.Volume != volume || at.Offset < next || at.Offset > size-ChunkSize || at.Offset%ChunkSize != 0:
			return errDamaged
		}
		data, err := a.unpacker.unpack(packed)
		if err == nil {
			err = writePages(disk, at.Offset, data)
		}
		if err == nil {
			err = a.frames.advance()
		}
		if err != nil {
			return err
		}
		next = at.Offset + ChunkSize
	}
	return nil
}

// writePages makes one write for each run of pages that are not all zeros.
func writePages(disk io.WriterAt, offset int64, chunk []byte) error {
	var zeros [pageSize]byte
	for start := 0; start < len(chunk); {
		end := start
		for end < len(chunk) && !bytes.Equal(chunk[end:end+pageSize], zeros[:]) {
			end += pageSize
		}
		if end > start {
			if _, err := disk.WriteAt(chunk[start:end], offset+int64(start)); err != nil {
				return err
			}
		}
		start = end + pageSize
	}
	return nil
}

// A pieceReader gives the file of format 1 in an archive, and stops at the frame behind it.
type pieceReader struct {
	frames *frames
	unread []byte
	err    error
}

func (p *pieceReader) Read(into []byte) (int, error) {
	for len(p.unread) == 0 {
		if p.err != nil {
			return 0, p.err
		}
		if p.err = p.frames.advance(); p.err == nil && p.frames.kind != kindPiece {
			p.err = io.EOF
		} else if p.err == nil {
			p.unread = p.frames.body
		}
	}
	n := copy(into, p.unread)
	p.unread = p.unread[n:]
	return n, nil
}
