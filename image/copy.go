package image

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/berth/berth/internal/partitions"
)

// flushEvery keeps the progress true: a system would otherwise take the whole image into its cache at once.
const flushEvery = 64 * chunkSize

// medium is what a copier needs of a disk.
type medium interface {
	io.ReaderAt
	io.WriterAt
	// Flush returns when the disk has what was written, and later reads come from the disk itself.
	Flush() error
}

// A copier writes an image and reads it back.
type copier struct {
	from    *source
	patches []patch
	// sectorSize is the disk's, if that is not the image's.
	sectorSize int
	to         medium
	diskSize   int64
	log        io.Writer

	sums [][sha256.Size]byte // of each chunk after the first
}

// run writes the partition table last. Until the rest is known to be right, the disk then neither boots nor gets
// mounted by a desktop.
func (c *copier) run(ctx context.Context) error {
	// An earlier table has a copy at the disk's end, which firmware would fall back on.
	for _, offset := range []int64{0, c.diskSize - chunkSize} {
		if err := c.writeAt(make([]byte, chunkSize), offset, true); err != nil {
			return err
		}
	}
	if err := c.pass(ctx, "Writing ", c.write); err != nil {
		return err
	}
	if err := c.from.finish(); err != nil {
		return err
	}
	err := c.pass(ctx, "Checking", func(chunk []byte, offset int64) error { return c.verify(chunk, offset, c.sums[offset/chunkSize-1]) })
	if err != nil {
		return err
	}
	for _, p := range c.patches {
		p.applyTo(c.from.head, 0)
	}
	if err := c.writeAt(c.from.head, 0, true); err != nil {
		return err
	}
	return c.verify(make([]byte, chunkSize), 0, sha256.Sum256(c.from.head))
}

// pass calls step for each chunk after the first, and shows how far it is.
func (c *copier) pass(ctx context.Context, title string, step func(chunk []byte, offset int64) error) error {
	interval := 10 * time.Second // for a log
	if file, ok := c.log.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		interval = 200 * time.Millisecond
	}
	bar := progressbar.NewOptions64(c.from.size, progressbar.OptionSetWriter(c.log), progressbar.OptionSetDescription(title),
		progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionSetWidth(30),
		progressbar.OptionThrottle(interval), progressbar.OptionSetRenderBlankState(true))
	defer fmt.Fprintln(c.log)
	buffer := make([]byte, chunkSize)
	for offset := int64(chunkSize); offset < c.from.size; offset += chunkSize {
		if ctx.Err() != nil {
			return fmt.Errorf("it was interrupted, so flash it again: %w", ctx.Err())
		}
		chunk := buffer[:min(chunkSize, c.from.size-offset)]
		if err := step(chunk, offset); err != nil {
			return err
		}
		_ = bar.Set64(offset + int64(len(chunk))) // progress that cannot be shown is no reason to stop
	}
	return nil
}

func (c *copier) write(chunk []byte, offset int64) error {
	if err := c.from.read(chunk); err != nil {
		return err
	}
	for _, p := range c.patches {
		p.applyTo(chunk, offset)
	}
	end := offset + int64(len(chunk))
	if start := c.from.bootStart; c.sectorSize != 0 && offset <= start && start < end {
		if err := partitions.RescaleFAT(chunk[start-offset:], c.sectorSize); err != nil {
			return err
		}
	}
	c.sums = append(c.sums, sha256.Sum256(chunk))
	return c.writeAt(chunk, offset, end%flushEvery == 0 || end == c.from.size)
}

func (c *copier) writeAt(chunk []byte, offset int64, flush bool) error {
	if _, err := c.to.WriteAt(chunk, offset); err != nil {
		return fmt.Errorf("write at %d MiB: %w", offset>>20, err)
	}
	if flush {
		return c.to.Flush()
	}
	return nil
}

func (c *copier) verify(chunk []byte, offset int64, sum [sha256.Size]byte) error {
	if _, err := c.to.ReadAt(chunk, offset); err != nil {
		return fmt.Errorf("read back at %d MiB: %w", offset>>20, err)
	}
	if sha256.Sum256(chunk) != sum {
		return fmt.Errorf("at %d MiB it returns different data than was written: it is failing or smaller than it claims, so use another disk", offset>>20)
	}
	return nil
}
