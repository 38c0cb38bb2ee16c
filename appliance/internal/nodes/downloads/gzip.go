//go:build linux

package downloads

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/klauspost/compress/gzip"
	"golang.org/x/sys/unix"
)

// repackAfter keeps requests from spending the processor on a copy that the disk has no room for.
const repackAfter = 10 * time.Minute

// A packedCopy is a pinned file in gzip, which every guest can undo. It is made once, for the first who asks.
type packedCopy struct {
	mu      sync.Mutex
	file    *os.File
	size    int64
	triedAt time.Time
}

// open returns nil if the copy cannot be made, and the file is then sent as it is.
func (c *packedCopy) open(dir string, content *io.SectionReader) *io.SectionReader {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.file == nil && time.Since(c.triedAt) >= repackAfter {
		c.triedAt = time.Now()
		c.file, c.size, _ = pack(dir, io.NewSectionReader(content, 0, content.Size())) // the download is only slower
	}
	if c.file == nil {
		return nil
	}
	return io.NewSectionReader(c.file, 0, c.size)
}

// pack writes a file that has no name, and so ends with the process.
func pack(dir string, content io.Reader) (*os.File, int64, error) {
	file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return nil, 0, err
	}
	buffer := bufio.NewWriterSize(file, 1<<20)
	packer := gzip.NewWriter(buffer)
	_, err = io.Copy(packer, content)
	err = errors.Join(err, packer.Close(), buffer.Flush())
	size, errSize := file.Seek(0, io.SeekCurrent)
	if err := errors.Join(err, errSize); err != nil {
		return nil, 0, errors.Join(err, file.Close())
	}
	return file, size, nil
}

func acceptsGzip(r *http.Request) bool {
	for entry := range strings.SplitSeq(strings.ToLower(strings.ReplaceAll(r.Header.Get("Accept-Encoding"), " ", "")), ",") {
		if name, weight, weighted := strings.Cut(entry, ";q="); name == "gzip" {
			value, _ := strconv.ParseFloat(weight, 64) // what is no number counts as zero
			return !weighted || value > 0
		}
	}
	return false
}
