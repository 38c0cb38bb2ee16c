package backup

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"strconv"
	"strings"
)

// A checked reader gives what lies between a file's first line and its checksum, and io.EOF only if that is right.
type checked struct {
	from   *bufio.Reader
	format int
	sum    hash.Hash
	size   int64
	// err is how the file ended, which the unpacker would report in its own words.
	err error
}

func newChecked(from io.Reader) (*checked, error) {
	c := &checked{from: bufio.NewReaderSize(from, bufferSize), sum: sha256.New()}
	var err error
	if c.format, err = formatOf(c.from); err != nil {
		return nil, err
	}
	_, err = io.CopyN(c.sum, c.from, int64(len(firstLine(c.format))))
	return c, err
}

func firstLine(format int) string {
	if format == ofAppliance {
		return applianceMagic + strconv.Itoa(applianceFormat) + "\n"
	}
	return magic + strconv.Itoa(format) + "\n"
}

// formatOf returns the format that a file's first line names, if this Berth knows it. It consumes nothing.
func formatOf(from *bufio.Reader) (int, error) {
	head, err := from.Peek(len(applianceMagic) + 10)
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	rest, ours := strings.CutPrefix(string(head), magic)
	newest := archiveFormat
	if after, is := strings.CutPrefix(string(head), applianceMagic); is {
		rest, ours, newest = after, true, applianceFormat
	}
	number, _, whole := strings.Cut(rest, "\n")
	found, _ := strconv.Atoi(number) // what is no number is no format either
	switch {
	case encrypted(from):
		return 0, fmt.Errorf("%w: it is encrypted; pass --identity with the file that holds its age key", ErrInvalid)
	case len(head) == 0:
		return 0, fmt.Errorf("%w: it is empty", ErrInvalid)
	case !ours:
		return 0, errForeign
	case whole && found > newest:
		return 0, fmt.Errorf("%w: it has format %d and this Berth knows formats up to %d; run the newer Berth that wrote it", ErrInvalid, found, newest)
	case strings.HasPrefix(string(head), firstLine(ofAppliance)):
		return ofAppliance, nil
	case found < plainFormat || !strings.HasPrefix(string(head), firstLine(found)):
		return 0, errDamaged
	}
	return found, nil
}

func (c *checked) Read(into []byte) (int, error) {
	if c.err != nil {
		return 0, c.err
	}
	// The last bytes that were seen may be the checksum.
	ahead, err := c.from.Peek(min(len(into)+sha256.Size, bufferSize))
	n := max(len(ahead)-sha256.Size, 0)
	switch c.size += int64(n); {
	case c.size > MaxSize && c.format == plainFormat:
		c.err = errTooBig
	case err != nil && !errors.Is(err, io.EOF):
		c.err = err
	case n > 0 || len(into) == 0:
		c.sum.Write(ahead[:n])
		copy(into, ahead[:n])
		return c.from.Discard(n)
	case bytes.Equal(ahead, c.sum.Sum(nil)):
		c.err = io.EOF
	default:
		c.err = errDamaged
	}
	return 0, c.err
}

// cause returns why the file gave less than its reader needed.
func (c *checked) cause() error {
	if c.err != nil && !errors.Is(c.err, io.EOF) {
		return c.err
	}
	return errDamaged
}

// A summed writer ends a file with the checksum of all that was written to it.
type summed struct {
	out *bufio.Writer
	sum hash.Hash
}

func newSummed(to io.Writer, format int) (*summed, error) {
	s := &summed{out: bufio.NewWriterSize(to, bufferSize), sum: sha256.New()}
	_, err := io.WriteString(s, firstLine(format))
	return s, err
}

func (s *summed) Write(data []byte) (int, error) {
	s.sum.Write(data)
	return s.out.Write(data)
}

func (s *summed) end() error {
	if _, err := s.out.Write(s.sum.Sum(nil)); err != nil {
		return err
	}
	return s.out.Flush()
}

// Copy passes a backup on, and fails unless its checksum is right.
func Copy(to io.Writer, from io.Reader) error {
	c, err := newChecked(io.TeeReader(from, to))
	if err == nil {
		_, err = io.Copy(io.Discard, c)
	}
	return err
}
