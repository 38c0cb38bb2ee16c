//go:build linux

package agent

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/nodes/wire"
)

const (
	// carriedDir is where Berth's own guest image has the programs.
	carriedDir  = "/usr/lib/berth/node"
	programsDir = wire.DataDir + "/programs"
	runtimeName = "runtime-1"
	// fetchTimeout allows for a daemon that has to fetch the programs itself first.
	fetchTimeout = 15 * time.Minute
)

// install finds or downloads the node's programs, and returns the directory of the kubelet and kube-proxy.
func (a *agent) install(ctx context.Context, version string) (string, error) {
	runtime, err := a.find(ctx, runtimeName, "runtime")
	if err != nil {
		return "", err
	}
	_ = os.Remove(runtimeDir) // the link may not exist
	if err := os.Symlink(runtime, runtimeDir); err != nil {
		return "", err
	}
	return a.find(ctx, "kubernetes-"+version, "kubernetes")
}

// find returns a directory of programs. One that is downloaded gets its name only when it is whole and checked.
func (a *agent) find(ctx context.Context, name, kind string) (string, error) {
	carried, dir := filepath.Join(carriedDir, name), filepath.Join(programsDir, name)
	for _, dir := range []string{carried, dir} {
		if _, err := os.Stat(dir); err == nil {
			return dir, nil
		}
	}
	pins, err := call[[]wire.Program](ctx, a.daemon, fetchTimeout, wire.ProgramsPath+downloads.Arch()+"/"+kind, nil)
	if err != nil {
		return "", err
	}
	staging := filepath.Join(programsDir, "partial")
	if err := errors.Join(os.RemoveAll(staging), os.MkdirAll(staging, 0o755)); err != nil {
		return "", err
	}
	root, err := os.OpenRoot(staging)
	if err != nil {
		return "", err
	}
	defer root.Close()
	for _, pin := range pins {
		if err := a.download(ctx, root, pin); err != nil {
			return "", fmt.Errorf("download %s: %w", pin.Name, err)
		}
		if kind == "runtime" {
			if err := unpack(root, pin.Name); err != nil {
				return "", fmt.Errorf("unpack %s: %w", pin.Name, err)
			}
		}
	}
	return dir, os.Rename(staging, dir)
}

func (a *agent) download(ctx context.Context, root *os.Root, pin wire.Program) error {
	body, err := a.open(ctx, wire.DownloadsPath+pin.SHA256+"/"+pin.Name, nil)
	if err != nil {
		return err
	}
	defer body.Close()
	hash := sha256.New()
	if err := store(root, pin.Name, 0o755, io.TeeReader(body, hash)); err != nil {
		return err
	}
	if got := hex.EncodeToString(hash.Sum(nil)); got != pin.SHA256 {
		return fmt.Errorf("it has sha256 %s, not %s", got, pin.SHA256)
	}
	return nil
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
