package programs

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const maxGuestImage = 16 << 30

// GuestImage is where the disk that guests boot comes from.
type GuestImage struct {
	Cache Cache
	// URL and SHA256 name the operator's image. Without them it is Berth's own.
	URL, SHA256 string
}

// Install returns the image's path, and fetches the operator's image if the cache lacks it.
func (g GuestImage) Install(ctx context.Context) (string, error) {
	dir := filepath.Join(string(g.Cache), "guest")
	if g.URL == "" && g.SHA256 == "" {
		for _, dir := range []string{filepath.Join(imageDir, "guest"), dir} {
			if path := filepath.Join(dir, "guest.qcow2"); exists(path) {
				return path, nil
			}
		}
		return "", fmt.Errorf("the guest image is %w in %s: install the package berth-guests, run `make guest`, or name an image by URL and sha256", ErrMissing, dir)
	}
	want := strings.ToLower(g.SHA256)
	if sum, err := hex.DecodeString(want); err != nil || len(sum) != 32 || g.URL == "" {
		return "", errors.New("a guest image needs both a URL and a sha256 of 64 hexadecimal digits")
	}
	path := filepath.Join(dir, want+".qcow2")
	if exists(path) {
		return path, nil
	}
	if err := g.fetch(ctx, want, path); err != nil {
		return "", fmt.Errorf("fetch the guest image: %w", err)
	}
	return path, nil
}

func (g GuestImage) fetch(ctx context.Context, want, path string) error {
	scratch, unlock, err := g.Cache.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	// Whoever held the lock may have fetched it.
	if exists(path) {
		return nil
	}
	file, err := os.Create(filepath.Join(scratch, "image"))
	if err != nil {
		return err
	}
	err = download(ctx, g.URL, file, maxGuestImage, func(_, _ int64) {})
	if err := errors.Join(err, file.Chmod(0o644), file.Sync(), file.Close()); err != nil {
		return err
	}
	if got, err := SumOf(file.Name()); err != nil {
		return err
	} else if got != want {
		return fmt.Errorf("%s has sha256 %s, not %s: correct the URL or the sum", g.URL, got, want)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
