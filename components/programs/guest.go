package programs

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/internal/durable"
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
		if path, err := firstPresent(filepath.Join(imageDir, "guest", "guest.qcow2"), filepath.Join(dir, "guest.qcow2")); err == nil {
			return path, nil
		}
		return "", fmt.Errorf("the guest image is %w in %s: install the package berth-guests, run `make guest`, or name an image by URL and sha256", ErrMissing, dir)
	}
	want := strings.ToLower(g.SHA256)
	if sum, err := hex.DecodeString(want); err != nil || len(sum) != 32 || g.URL == "" {
		return "", errors.New("a guest image needs both a URL and a sha256 of 64 hexadecimal digits")
	}
	path := filepath.Join(dir, want+".qcow2")
	find := func() (string, error) { return firstPresent(path) }
	if _, err := findOrFetch(ctx, g.Cache, find, func(scratch string, _ error) error { return g.fetch(ctx, scratch, want, path) }); err != nil {
		return "", fmt.Errorf("fetch the guest image: %w", err)
	}
	return path, nil
}

func (g GuestImage) fetch(ctx context.Context, scratch, want, path string) error {
	image := filepath.Join(scratch, "image")
	if got, err := downloadFile(ctx, g.URL, image, maxGuestImage, func(_, _ int64) {}); err != nil {
		return err
	} else if got != want {
		return fmt.Errorf("%s has sha256 %s, not %s: correct the URL or the sum", g.URL, got, want)
	}
	if err := errors.Join(os.Chmod(image, 0o644), durable.Sync(image), os.MkdirAll(filepath.Dir(path), 0o755)); err != nil {
		return err
	}
	return os.Rename(image, path)
}

// firstPresent returns the first of some paths that exists, or ErrMissing.
func firstPresent(paths ...string) (string, error) {
	for _, path := range paths {
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
	}
	return "", ErrMissing
}
