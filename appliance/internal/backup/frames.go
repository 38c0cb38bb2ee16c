package backup

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"
)

// frames reads those of an archive, one at a time.
type frames struct {
	file *checked
	// kind and body are the present frame. kindEnd comes only after a checksum that is right.
	kind kind
	body []byte
}

// openFrames reads as far as the first frame.
func openFrames(from io.Reader) (*frames, error) {
	file, err := newChecked(from)
	if err != nil {
		return nil, err
	}
	f := &frames{file: file}
	return f, f.advance()
}

func (f *frames) advance() error {
	var head [5]byte
	if _, err := io.ReadFull(f.file, head[:]); errors.Is(err, io.EOF) {
		f.kind, f.body = kindEnd, nil
		return nil
	} else if err != nil {
		return f.file.cause()
	}
	length := binary.BigEndian.Uint32(head[1:])
	if kind(head[0]) == kindEnd || length > maxArchiveFrame {
		return errDamaged
	}
	f.kind, f.body = kind(head[0]), slices.Grow(f.body[:0], int(length))[:length]
	if _, err := io.ReadFull(f.file, f.body); err != nil {
		return f.file.cause()
	}
	return nil
}

// position splits the body of a chunk's frame, or of a reference's.
func (f *frames) position() (at position, rest []byte, err error) {
	n, err := binary.Decode(f.body, binary.BigEndian, &at)
	if err != nil {
		return at, nil, errDamaged
	}
	return at, f.body[n:], nil
}

// writeFrame adds a frame to an archive. A part is bytes, or a value of a fixed size.
func writeFrame(to io.Writer, k kind, parts ...any) error {
	length := 0
	for _, part := range parts {
		length += binary.Size(part)
	}
	for _, part := range append([]any{byte(k), uint32(length)}, parts...) {
		if err := binary.Write(to, binary.BigEndian, part); err != nil {
			return err
		}
	}
	return nil
}
