//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/fsutil"
)

const (
	runtimeName = "runtime-1"
	// containerd2File is in each runtime that has containerd 2 or later.
	containerd2File = "containerd.version"
	// sumFile has the sha256 of the archive that a downloaded runtime came from.
	sumFile = "archive.sha256"
)

var errOldRuntime = errors.New("the appliance's node runtime is from an earlier release: update berth-guests there, or run `make node-runtime`")

// installRuntime puts the runtime at runtimeDir, and returns the mode that kube-proxy can use with it on this kernel.
func (in *installer) installRuntime(ctx context.Context) (kube.ProxyMode, error) {
	if err := in.linkRuntime(ctx); err != nil {
		return "", err
	}
	mode, err := chooseProxyMode(ctx)
	if err != nil || mode == kube.ProxyNFTables {
		return mode, err
	}
	// The runtime of an earlier release has no iptables, and is replaced.
	if err := in.linkRuntime(ctx, iptablesDir); err != nil {
		return "", fmt.Errorf("the kernel lacks NFT_NUMGEN, so Services need iptables: %w", err)
	}
	in.log.Info("the kernel lacks NFT_NUMGEN, so kube-proxy uses its iptables mode")
	return mode, nil
}

func (in *installer) linkRuntime(ctx context.Context, needs ...string) error {
	dir, err := in.findRuntime(ctx, needs)
	if err != nil {
		return err
	}
	_ = os.Remove(runtimeDir) // the link may not exist
	return os.Symlink(dir, runtimeDir)
}

// findRuntime returns a runtime that has the files which needs names. That is the one which a guest image carries, unless
// its containerd is 1.7, and otherwise the appliance's. If the appliance has none to give, any that is there will do.
func (in *installer) findRuntime(ctx context.Context, needs []string) (string, error) {
	carried, downloaded := filepath.Join(in.carried, runtimeName), filepath.Join(programsDir, runtimeName)
	if hasAll(carried, needs...) && hasAll(carried, containerd2File) {
		return carried, nil
	}
	err := in.updateRuntime(ctx, downloaded, needs)
	for _, dir := range []string{downloaded, carried} {
		if !hasAll(dir, needs...) {
			continue
		}
		if err == nil && !hasAll(dir, containerd2File) {
			err = errOldRuntime
		}
		if err != nil {
			in.log.Warn("the node's runtime may be out of date", "err", err)
		}
		return dir, nil
	}
	return "", cmp.Or(err, errOldRuntime)
}

// updateRuntime replaces the runtime in dir if the appliance has another. The shims of running pods go on with the files
// that they have open. It never goes back to containerd 1.7, which could not talk to newer shims.
func (in *installer) updateRuntime(ctx context.Context, dir string, needs []string) error {
	pins, err := in.pins(ctx, "runtime")
	if err != nil {
		return err
	}
	if len(pins) != 1 {
		return fmt.Errorf("the appliance names %d archives for the runtime, where this agent knows of one: give the machine the appliance's binary", len(pins))
	}
	sum := pins[0].SHA256
	if stored, _ := os.ReadFile(filepath.Join(dir, sumFile)); sum == in.lastRuntime || string(stored) == sum && hasAll(dir, needs...) {
		return nil
	}
	next := dir + ".new"
	if err := in.install(ctx, next, "runtime", pins); err != nil {
		return err
	}
	if hasAll(dir, containerd2File) && !hasAll(next, containerd2File) {
		in.lastRuntime = sum
		return errors.Join(errOldRuntime, os.RemoveAll(next))
	}
	if err := writeFile(filepath.Join(next, sumFile), []byte(sum)); err != nil {
		return err
	}
	// The old runtime goes in one step, since a part of one would pass for the whole after a crash.
	old := dir + ".old"
	if err := os.RemoveAll(old); err != nil {
		return err
	}
	_ = os.Rename(dir, old) // there may be none, and one that stays fails the next step
	if err := os.Rename(next, dir); err != nil {
		return err
	}
	in.lastRuntime = sum
	return os.RemoveAll(old)
}

// hasAll reports whether a directory exists, and has each of the files.
func hasAll(dir string, files ...string) bool {
	return fsutil.Exists(dir) && !slices.ContainsFunc(files, func(file string) bool { return !fsutil.Exists(filepath.Join(dir, file)) })
}
