//go:build linux

package agent

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/fsutil"
)

const (
	// carriedDir is where Berth's own guest image has the programs.
	carriedDir  = "/usr/lib/berth/node"
	programsDir = wire.DataDir + "/programs"
	runtimeName = "runtime-1"
	// fetchTimeout allows for a daemon that has to fetch the programs itself first.
	fetchTimeout = 15 * time.Minute
)

// An installer finds or downloads the node's programs.
type installer struct {
	daemon *daemon
	log    *slog.Logger
	// installed are the pins that it last put in place.
	installed []wire.Program
}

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
	dir, err := in.find(ctx, runtimeName, "runtime", needs...)
	if err != nil {
		return err
	}
	_ = os.Remove(runtimeDir) // the link may not exist
	return os.Symlink(dir, runtimeDir)
}

// find returns a directory of programs that has the files which needs names.
func (in *installer) find(ctx context.Context, name, kind string, needs ...string) (string, error) {
	suits := func(dir string) bool {
		return fsutil.Exists(dir) && !slices.ContainsFunc(needs, func(file string) bool { return !fsutil.Exists(filepath.Join(dir, file)) })
	}
	dir := filepath.Join(programsDir, name)
	for _, dir := range []string{filepath.Join(carriedDir, name), dir} {
		if suits(dir) {
			return dir, nil
		}
	}
	pins, err := call[[]wire.Program](ctx, in.daemon, fetchTimeout, wire.ProgramsPath+downloads.Arch()+"/"+kind, nil)
	if err != nil {
		return "", err
	}
	if !slices.Equal(pins, in.installed) {
		if err := in.install(ctx, dir, kind, pins); err != nil {
			return "", err
		}
		in.installed = pins
	}
	if !suits(dir) {
		return "", fmt.Errorf("the appliance's %s is from an earlier release: update berth-guests there, or run `make node-runtime`", name)
	}
	return dir, nil
}

// install gives a directory its name only when it is whole and checked. Until then it keeps what it has downloaded.
func (in *installer) install(ctx context.Context, dir, kind string, pins []wire.Program) error {
	staging, parts := filepath.Join(programsDir, "partial"), filepath.Join(programsDir, "downloads")
	if err := errors.Join(os.RemoveAll(staging), os.MkdirAll(staging, 0o755), os.MkdirAll(parts, 0o700)); err != nil {
		return err
	}
	root, err := os.OpenRoot(staging)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := in.daemon.downloadAll(ctx, pins, parts, root); err != nil {
		return err
	}
	for _, pin := range pins {
		if kind == "runtime" {
			if err := unpack(root, pin.Name); err != nil {
				return fmt.Errorf("unpack %s: %w", pin.Name, err)
			}
		}
	}
	return errors.Join(os.RemoveAll(dir), os.Rename(staging, dir), os.RemoveAll(parts))
}

func store(root *os.Root, name string, mode os.FileMode, content io.Reader) error {
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Sync(), file.Close())
}

// unpack replaces an archive by the plain files in it.
func unpack(root *os.Root, name string) error {
	archive, err := root.Open(name)
	if err != nil {
		return err
	}
	defer archive.Close()
	plain, err := zstd.NewReader(archive)
	if err != nil {
		return err
	}
	defer plain.Close()
	for files := tar.NewReader(plain); ; {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			return root.Remove(name)
		}
		if err == nil && header.Typeflag == tar.TypeReg {
			err = store(root, header.Name, header.FileInfo().Mode().Perm(), files)
		}
		if err != nil {
			return err
		}
	}
}
