//go:build linux

package qemu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/berth/berth/components/programs"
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
	// Failure says how the probe failed.
	Failure string `json:"failure,omitempty"`
}

func verdictFile(cache programs.Cache) string {
	return filepath.Join(string(cache), "guest", "accelerator.json")
}

func (v verdict) acceleration() Acceleration {
	if v.Accelerator == KVM {
		return Acceleration{Accelerator: KVM}
	}
	return Acceleration{Accelerator: TCG, NoKVM: kvmPath + " opens, but " + cmp.Or(v.Failure, "a guest did not boot")}
}

func openKVM() error {
	device, err := os.OpenFile(kvmPath, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return errors.New("there is no " + kvmPath)
	} else if err != nil {
		return err
	}
	return device.Close()
}

// KnownAcceleration returns what can be said without starting a guest. It is zero if KVM opens and has not been probed since the host's boot.
func KnownAcceleration(cache programs.Cache) (Acceleration, error) {
	if err := openKVM(); err != nil {
		return Acceleration{Accelerator: TCG, NoKVM: err.Error()}, nil //nolint:nilerr // that is the answer
	}
	var known verdict
	boot, err := bootID()
	if err := errors.Join(err, load(verdictFile(cache), settingsFormat, &known)); err != nil || known.Boot != boot {
		return Acceleration{}, err
	}
	return known.acceleration(), nil
}

func (h *Host) chooseAccelerator(ctx context.Context, m machine) (Acceleration, error) {
	if err := openKVM(); err != nil {
		return Acceleration{Accelerator: TCG, NoKVM: err.Error()}, nil //nolint:nilerr // that is the answer
	}
	path := verdictFile(h.options.Cache)
	var known verdict
	if err := load(path, settingsFormat, &known); err != nil {
		return Acceleration{}, err
	}
	if known.Boot == h.boot && known.Image == m.image {
		return known.acceleration(), nil
	}
	m.accelerator = KVM
	failure, err := h.probe(ctx, m)
	if err != nil {
		return Acceleration{}, fmt.Errorf("probe KVM: %w", err)
	}
	known = verdict{Format: settingsFormat, Boot: h.boot, Image: m.image, Accelerator: KVM, Failure: failure}
	if failure != "" {
		h.options.Log.Warn("KVM does not work on this host; guests will be emulated", "probe", failure)
		known.Accelerator = TCG
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return Acceleration{}, fmt.Errorf("cache the result of the KVM probe: %w", err)
	}
	return known.acceleration(), save(path, known)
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
		return fmt.Sprintf("a guest ended early (%s) %.200s", end.Reason, end.Detail), nil
	case <-time.After(probeTimeout):
		return fmt.Sprintf("a guest did not boot within %s", probeTimeout), nil
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
}
