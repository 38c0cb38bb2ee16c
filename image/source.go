package image

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// A source is an image that is read once, from start to end.
type source struct {
	layout
	name string
	info os.FileInfo
	head []byte    // the first chunk
	rest io.Reader // unpacked
}

func newSource(file *os.File) (s *source, err error) {
	s = &source{name: file.Name(), head: make([]byte, chunkSize), rest: file}
	if s.info, err = file.Stat(); err != nil {
		return nil, err
	}
	if !s.info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a file: give the image first and the disk second", s.name)
	}
	switch strings.ToLower(filepath.Ext(s.name)) {
	case ".zst":
		// With one decoder it starts no goroutine, and need not be closed.
		s.rest, err = zstd.NewReader(file, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(1<<31))
	case ".gz":
		s.rest, err = gzip.NewReader(file)
	case ".xz":
		s.rest, err = xz.NewReader(bufio.NewReader(file))
	}
	if err != nil {
		return nil, s.damaged(err)
	}
	n, err := io.ReadFull(s.rest, s.head)
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, s.damaged(err)
	}
	if s.layout, err = readLayout(s.name, s.head[:n]); err != nil {
		return nil, err
	}
	if s.rest == io.Reader(file) && s.info.Size() < s.size {
		return nil, s.cutShort(s.name, s.info.Size())
	}
	return s, nil
}

func (s *source) damaged(err error) error {
	return fmt.Errorf("%s is damaged or cut short, so build or download it again: %w", s.name, err)
}

// read fills chunk with what comes next.
func (s *source) read(chunk []byte) error {
	if _, err := io.ReadFull(s.rest, chunk); err != nil {
		return s.damaged(err)
	}
	return nil
}

// finish reads to the end, which is where a packed image's checksum is.
func (s *source) finish() error {
	if _, err := io.Copy(io.Discard, s.rest); err != nil {
		return s.damaged(err)
	}
	return nil
}
