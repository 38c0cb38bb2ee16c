package backup

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"math"
	"strings"

	"github.com/fxamacker/cbor/v2"
	"github.com/klauspost/compress/zstd"
)

// A Reader streams a file of format 1. Only the end shows whether the file is whole, so run Verify over it before acting on any part.
type Reader struct {
	Manifest Manifest

	file     *checked
	unpacker *zstd.Decoder
	size     int64
	// next and body are the frame that was read ahead.
	next    kind
	body    bytes.Buffer
	lastKey string
}

// NewReader reads as far as the manifest.
func NewReader(from io.Reader) (*Reader, error) {
	file, err := newChecked(from)
	if err != nil {
		return nil, err
	} else if file.format != plainFormat {
		return nil, errDamaged
	}
	r := &Reader{file: file}
	// With no concurrency it starts no goroutine, and so needs no Close.
	if r.unpacker, err = zstd.NewReader(file, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(window)); err != nil {
		return nil, err
	}
	if err := r.advance(); err != nil {
		return nil, err
	}
	if r.next != kindManifest || json.Unmarshal(r.body.Bytes(), &r.Manifest) != nil {
		return nil, errDamaged
	}
	return r, r.advance()
}

func (r *Reader) advance() error {
	var head [5]byte
	r.body.Reset()
	if _, err := io.ReadFull(r.unpacker, head[:]); errors.Is(err, io.EOF) && errors.Is(r.file.err, io.EOF) {
		r.next = kindEnd
		return nil
	} else if err != nil {
		return r.file.cause()
	}
	length := int64(binary.BigEndian.Uint32(head[1:]))
	r.next, r.size = kind(head[0]), r.size+int64(len(head))+length
	switch {
	case r.next == kindEnd || length > maxFrame || r.next == kindManifest && length > maxManifest:
		return errDamaged
	case r.size > MaxSize:
		return errTooBig
	}
	if _, err := io.CopyN(&r.body, r.unpacker, length); err != nil {
		return r.file.cause()
	}
	return nil
}

// Object returns the next object, or nil after the last.
func (r *Reader) Object() (*Object, error) {
	if r.next != kindObject {
		return nil, nil
	}
	o := new(Object)
	err := cbor.Unmarshal(r.body.Bytes(), o)
	if err != nil || !storable(o.Key) || !strings.HasPrefix(o.Key, "/") || o.Key <= r.lastKey || o.Lease < 0 || o.Lease > math.MaxInt32 {
		return nil, errDamaged
	}
	r.lastKey = o.Key
	return o, r.advance()
}

// Entry returns the vault's next row, or nil at the end of a file that is whole. The objects must have been read.
func (r *Reader) Entry() (*Entry, error) {
	if r.next == kindEnd {
		return nil, nil
	}
	e := new(Entry)
	if r.next != kindEntry || !r.Manifest.Vault || cbor.Unmarshal(r.body.Bytes(), e) != nil || !storable(e.Parent) || !storable(e.Path) || !storable(e.Key) {
		return nil, errDamaged
	}
	return e, r.advance()
}

// storable need not look for invalid UTF-8, which the decoder refuses.
func storable(key string) bool { return len(key) <= maxKey && !strings.Contains(key, "\x00") }

// Verify reads a whole file of format 1, and returns its manifest and its size when unpacked.
func Verify(from io.Reader) (*Manifest, int64, error) {
	r, err := NewReader(from)
	for err == nil && r.next == kindObject {
		_, err = r.Object()
	}
	for err == nil && r.next != kindEnd {
		_, err = r.Entry()
	}
	if err != nil {
		return nil, 0, err
	}
	return &r.Manifest, r.size, nil
}
