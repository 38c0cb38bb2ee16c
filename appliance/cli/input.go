package cli

import (
	"bytes"
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/berth/berth/internal/bounded"
)

// readBytes reads a file, or standard input for "-", up to a limit.
func readBytes(cmd *cobra.Command, path string, limit int) ([]byte, error) {
	if path == "-" {
		return bounded.Read("standard input", cmd.InOrStdin(), limit)
	}
	return bounded.ReadFile(path, limit)
}

// readText is readBytes for a file that an editor may have saved with a byte order mark, as UTF-16 or with CRLF.
func readText(cmd *cobra.Command, path string, limit int) ([]byte, error) {
	content, err := readBytes(cmd, path, limit)
	if err != nil {
		return nil, err
	}
	content, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil || !bytes.Equal(content, bytes.ToValidUTF8(content, nil)) || bytes.IndexByte(content, 0) >= 0 {
		return nil, fmt.Errorf("%s is not text in UTF-8: save it in that encoding", path)
	}
	return bytes.ReplaceAll(content, []byte("\r\n"), []byte("\n")), nil
}

// interruptible returns at the first signal, and leaves read to end with the process. Nothing else stops a read of a
// terminal or of a pipe that nobody writes to.
func interruptible[T any](ctx context.Context, read func() (T, error)) (none T, _ error) {
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, context.Canceled
	}
}
