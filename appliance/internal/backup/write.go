package backup

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"

	"github.com/fxamacker/cbor/v2"
	"github.com/klauspost/compress/zstd"
)

const bufferSize = 64 << 10

// A Writer streams a file of format 1. What it wrote is no backup until Close has succeeded.
type Writer struct {
	file   *summed
	packer *zstd.Encoder
	size   int64
}

// NewWriter begins a backup. The objects must follow in the order of their keys, and then the entries.
func NewWriter(to io.Writer, manifest *Manifest) (*Writer, error) {
	file, err := newSummed(to, plainFormat)
	if err != nil {
		return nil, err
	}
	w := &Writer{file: file}
	body, err := json.Marshal(manifest)
	if err != nil {
		return nil, fmt.Errorf("encode the manifest: %w", err)
	}
	if len(body) > maxManifest {
		return nil, fmt.Errorf("the cluster's spec, labels and credentials take more than %d MiB, which is a backup's limit: remove some labels", maxManifest>>20)
	}
	if w.packer, err = newPacker(file); err != nil {
		return nil, err
	}
	return w, w.frame(kindManifest, body)
}

func newPacker(to io.Writer) (*zstd.Encoder, error) {
	return zstd.NewWriter(to, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(window))
}

// Object adds an object.
func (w *Writer) Object(object Object) error { return w.record(kindObject, object) }

// Entry adds a row of the cluster's vault.
func (w *Writer) Entry(entry Entry) error { return w.record(kindEntry, entry) }

func (w *Writer) record(k kind, value any) error {
	body, err := cbor.Marshal(value)
	if err != nil {
		return fmt.Errorf("encode a record: %w", err)
	}
	return w.frame(k, body)
}

// frame keeps the reader's limits, so that no backup is written which could not be restored.
func (w *Writer) frame(k kind, body []byte) error {
	head := binary.BigEndian.AppendUint32([]byte{byte(k)}, uint32(len(body)))
	switch w.size += int64(len(head) + len(body)); {
	case len(body) > maxFrame:
		return fmt.Errorf("the cluster has a value of more than %d MiB, which is a backup's limit: delete it", maxFrame>>20)
	case w.size > MaxSize-MaxSize/1024: // packing what is random makes it a little larger
		return fmt.Errorf("the cluster holds more than %d GiB, which is a backup's limit: delete some objects", MaxSize>>30)
	}
	if _, err := w.packer.Write(head); err != nil {
		return err
	}
	_, err := w.packer.Write(body)
	return err
}

// Close ends the backup with its checksum.
func (w *Writer) Close() error {
	if err := w.packer.Close(); err != nil {
		return err
	}
	return w.file.end()
}
