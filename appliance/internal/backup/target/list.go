//go:build linux

package target

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"github.com/berth/berth/appliance/internal/backup"
)

// A list names the chunks that one index needs. It is not encrypted, so that the daemon can prune without the age identity.
// It has the line listHeader, a line for each chunk, and a line with the sha256 of those.
const (
	listExtension = ".list"
	listHeader    = "berth-chunks 1"
	// maxList has room for the chunks of 100 TiB.
	maxList = 4 << 30
)

var errBadList = errors.New("its list is damaged, or was written by a newer Berth")

func writeList(to io.Writer, needed map[backup.ChunkName]bool) error {
	out, sum := bufio.NewWriter(to), sha256.New()
	summed := io.MultiWriter(sum, out) // out keeps a failure for Flush
	fmt.Fprintln(summed, listHeader)
	for name, is := range needed {
		if is {
			fmt.Fprintln(summed, name)
		}
	}
	fmt.Fprintf(out, "sha256 %x\n", sum.Sum(nil))
	return out.Flush()
}

// readList has visited every name only if it succeeds.
func readList(from io.Reader, visit func(backup.ChunkName)) error {
	lines, sum := bufio.NewScanner(from), sha256.New()
	for ok := lines.Scan() && lines.Text() == listHeader; ok; {
		fmt.Fprintln(sum, lines.Text())
		var name backup.ChunkName
		if !lines.Scan() {
			break
		} else if name, ok = backup.ParseChunkName(lines.Text()); ok {
			visit(name)
		} else if lines.Text() == fmt.Sprintf("sha256 %x", sum.Sum(nil)) && !lines.Scan() {
			return lines.Err()
		}
	}
	return cmp.Or(lines.Err(), errBadList)
}
