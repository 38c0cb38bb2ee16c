//go:build linux

package agent

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/gzip"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/internal/refusal"
)

const gzipMagic = "\x1f\x8b"

// downloadAll stores programs in root. Those with the same sum become names of one file.
func (d *daemon) downloadAll(ctx context.Context, pins []wire.Program, parts string, root *os.Root) (err error) {
	stored := map[string]string{}
	for _, pin := range pins {
		if first, ok := stored[pin.SHA256]; ok {
			err = root.Link(first, pin.Name)
		} else {
			stored[pin.SHA256], err = pin.Name, d.download(ctx, pin, parts, root)
		}
		if err != nil {
			return fmt.Errorf("download %s: %w", pin.Name, err)
		}
	}
	return nil
}

// download stores a program in root, and checks it. What has arrived stays in the directory parts, for the next attempt.
func (d *daemon) download(ctx context.Context, pin wire.Program, parts string, root *os.Root) error {
	part, err := os.OpenFile(filepath.Join(parts, filepath.Base(pin.SHA256)), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer part.Close()
	if err := d.complete(ctx, pin, part); err != nil {
		return err
	}
	if err := decode(pin, part, root); err != nil {
		return errors.Join(err, os.Remove(part.Name()))
	}
	return nil
}

// complete appends the bytes that part lacks, as the daemon sends them.
func (d *daemon) complete(ctx context.Context, pin wire.Program, part *os.File) error {
	size, err := part.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, clusterOrigin+wire.DownloadsPath+pin.SHA256+"/"+pin.Name, nil)
	if err != nil {
		return err
	}
	request.Header.Set("Accept-Encoding", "gzip")
	request.Header.Set("Range", fmt.Sprintf("bytes=%d-", size))
	response, err := d.send(request)
	if refused := refusal.As(err); refused != nil && refused.Status == http.StatusRequestedRangeNotSatisfiable {
		return nil
	} else if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(part, response.Body)
	return err
}

// decode goes by the first bytes, since a daemon may or may not have compressed them.
func decode(pin wire.Program, part *os.File, root *os.Root) error {
	if _, err := part.Seek(0, io.SeekStart); err != nil {
		return err
	}
	sent := bufio.NewReaderSize(part, 1<<20)
	var content io.Reader = sent
	if start, _ := sent.Peek(len(gzipMagic)); string(start) == gzipMagic {
		plain, err := gzip.NewReader(sent)
		if err != nil {
			return err
		}
		content = plain
	}
	hash := sha256.New()
	if err := store(root, pin.Name, 0o755, io.TeeReader(content, hash)); err != nil {
		return err
	}
	if got := hex.EncodeToString(hash.Sum(nil)); got != pin.SHA256 {
		return fmt.Errorf("it has sha256 %s, not %s", got, pin.SHA256)
	}
	return nil
}
