//go:build linux

package qemu

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

const (
	// probeID is no id that a Spec may have.
	probeID      = "_probe"
	probeTimeout = 20 * time.Second
)

// A verdict is remembered in the cache, for all appliances of the host, until the host reboots.
type verdict struct {
	Format      int         `json:"format"`
	Boot        string      `json:"boot"`
	Image       string      `json:"image"`
	Accelerator Accelerator `json:"accelerator"`
}

func (h *Host) chooseAccelerator(ctx context.Context, m machine) (Accelerator, error) {
	if _, err := os.Stat(kvmPath); errors.Is(err, fs.ErrNotExist) {
		return TCG, nil
	}
	path := filepath.Join(string(h.options.Cache), "guest", "accelerator.json")
	var known verdict
	if err := load(path, &known); err != nil {
		return "", err
	}
	if known.Boot == h.boot && known.Image == m.image {
		return known.Accelerator, nil
	}
	m.accelerator = KVM
	failure, err := h.probe(ctx, m)
	if err != nil {
		return "", fmt.Errorf("probe KVM: %w", err)
	}
	if failure != "" {
		h.options.Log.Warn("KVM does not work here, so guests are emulated and slow", "probe", failure)
		m.accelerator = TCG
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", fmt.Errorf("remember the accelerator: %w", err)
	}
	return m.accelerator, save(path, verdict{Format: format, Boot: h.boot, Image: m.image, Accelerator: m.accelerator})
}

// probe boots the image until it asks for its address. A host's KVM may open and run the firmware, and still hang a kernel.
func (h *Host) probe(ctx context.Context, m machine) (failure string, err error) {
	g, err := h.start(ctx, m, Spec{ID: probeID, CPUs: 2, Memory: 512 << 20, UserData: []byte("#cloud-config\n")})
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, h.Destroy(probeID)) }()
	select {
	case <-g.leased:
		return "", nil
	case <-g.ended:
		end := g.snapshot().Status.End
		return fmt.Sprintf("a guest ended early (%s) %s", end.Reason, end.Detail), nil
	case <-time.After(probeTimeout):
		return fmt.Sprintf("a guest did not boot within %s", probeTimeout), nil
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}
