package programs

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	maxProgram = 1 << 30
	// silenceTimeout ends a download from which nothing arrives.
	silenceTimeout = time.Minute
)

// downloadRelease fetches a version's programs for a GOARCH into dir, each checked against its published sha256.
func downloadRelease(ctx context.Context, site, version, goarch, dir string, names []string, report Progress) error {
	for _, name := range names {
		address, err := url.JoinPath(site, "v"+version, "bin", "linux", goarch, name)
		if err != nil {
			return err
		}
		var published strings.Builder
		if err := download(ctx, address+".sha256", &published, 1024, func(_, _ int64) {}); err != nil {
			return err
		}
		got, err := downloadFile(ctx, address, filepath.Join(dir, name), maxProgram, func(done, total int64) { report(name+" "+version, done, total) })
		if err != nil {
			return err
		}
		if want, _, _ := strings.Cut(strings.TrimSpace(published.String()), " "); !strings.EqualFold(got, want) {
			return fmt.Errorf("%s has sha256 %s, but %.64q is published", address, got, want)
		}
	}
	return nil
}

// downloadFile returns the sha256 of what it has written to path.
func downloadFile(ctx context.Context, address, path string, limit int64, report func(done, total int64)) (string, error) {
	file, err := os.Create(path)
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	err = errors.Join(download(ctx, address, io.MultiWriter(file, hash), limit, report), file.Close())
	return hex.EncodeToString(hash.Sum(nil)), err
}

func download(ctx context.Context, address string, to io.Writer, limit int64, report func(done, total int64)) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(silenceTimeout, func() { cancel(fmt.Errorf("nothing arrived for %s", silenceTimeout)) })
	defer silence.Stop()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answers %s", address, response.Status)
	}
	for done := int64(0); done <= limit; {
		copied, err := io.CopyN(to, response.Body, min(256<<10, limit+1))
		done += copied
		silence.Reset(silenceTimeout)
		report(done, max(response.ContentLength, 0))
		if err == io.EOF { //nolint:errorlint // CopyN returns it as it is
			return nil
		} else if err != nil {
			return fmt.Errorf("download %s: %w", address, err)
		}
	}
	return fmt.Errorf("%s is larger than %d bytes", address, limit)
}
