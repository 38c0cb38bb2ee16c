//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/plugins"
	overlay "github.com/containerd/containerd/v2/plugins/snapshots/overlay/plugin"
	"github.com/containerd/errdefs"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
	"golang.org/x/sys/unix"
)

// shareLayers has the overlay snapshotter work in a directory LAYERS/nodes/NAME, and keep each image layer once for all nodes, in LAYERS/shared.
func shareLayers(root string) {
	all := registry.Graph(func(*plugin.Registration) bool { return false })
	registry.Reset()
	for _, r := range all {
		if open := r.InitFn; r.Type == plugins.SnapshotPlugin && r.ID == "overlayfs" {
			r.InitFn = func(ic *plugin.InitContext) (any, error) {
				ic.Config.(*overlay.Config).RootPath = root
				opened, err := open(ic)
				if err != nil {
					return nil, err
				}
				// Layers that are unpacked side by side have no parent yet, and a shared one is named by its parents too.
				ic.Meta.Capabilities = slices.DeleteFunc(ic.Meta.Capabilities, func(c string) bool { return c == snapshots.RebaseCap })
				s := sharing{Snapshotter: opened.(snapshots.Snapshotter), dir: filepath.Join(root, "../../shared")}
				return s, os.MkdirAll(s.dir, 0o700)
			}
		}
		registry.Register(&r)
	}
}

// sharing replaces the directory of each image layer by a link to the shared one.
type sharing struct {
	snapshots.Snapshotter
	dir string
}

// chainID matches the end of the name that containerd gives a layer with all those below it.
var chainID = regexp.MustCompile(`(?:^|/)sha256:([0-9a-f]{64})$`)

// shared returns "" for a snapshot that is no image layer.
func (s sharing) shared(name string) string {
	if match := chainID.FindStringSubmatch(name); match != nil {
		return filepath.Join(s.dir, match[1])
	}
	return ""
}

// lock keeps the daemon from removing a layer until a link leads to it.
func (s sharing) lock() (*os.File, error) {
	file, err := os.OpenFile(s.dir+".lock", os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_SH); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Prepare says that a layer exists if another node has unpacked it, and containerd then neither fetches nor unpacks it.
func (s sharing) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	var info snapshots.Info
	for _, opt := range opts {
		if err := opt(&info); err != nil {
			return nil, err
		}
	}
	mounts, err := s.Snapshotter.Prepare(ctx, key, parent, opts...)
	layer := s.shared(info.Labels[snapshots.LabelSnapshotRef])
	if err != nil || layer == "" {
		return mounts, err
	}
	lock, err := s.lock()
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if _, missing := os.Stat(layer); missing != nil {
		return mounts, nil //nolint:nilerr // this node is the first to have it
	}
	if err := link(upperDir(mounts), layer); err != nil {
		return nil, err
	}
	if err := s.Snapshotter.Commit(ctx, key+"-shared", key, opts...); err != nil {
		return nil, err
	}
	return nil, fmt.Errorf("the layer is shared: %w", errdefs.ErrAlreadyExists)
}

// Commit moves a layer that this node has unpacked to the shared ones, unless another node was quicker.
func (s sharing) Commit(ctx context.Context, name, key string, opts ...snapshots.Opt) error {
	if layer := s.shared(name); layer != "" {
		mounts, err := s.Mounts(ctx, key)
		if err == nil {
			err = s.share(upperDir(mounts), layer)
		}
		if err != nil {
			return fmt.Errorf("share the layer: %w", err)
		}
	}
	return s.Snapshotter.Commit(ctx, name, key, opts...)
}

func (s sharing) share(own, layer string) error {
	lock, err := s.lock()
	if err != nil {
		return err
	}
	defer lock.Close()
	// After a power cut, a layer with empty files would be every node's.
	if err := unix.Syncfs(int(lock.Fd())); err != nil {
		return err
	}
	if err := unix.Renameat2(unix.AT_FDCWD, own, unix.AT_FDCWD, layer, unix.RENAME_NOREPLACE); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	return link(own, layer)
}

// Cleanup passes on a method that the interface lacks.
func (s sharing) Cleanup(ctx context.Context) error {
	return s.Snapshotter.(snapshots.Cleaner).Cleanup(ctx)
}

func link(own, layer string) error { return errors.Join(os.RemoveAll(own), os.Symlink(layer, own)) }

// upperDir returns where a snapshot's own files are. One without a parent is a bind mount.
func upperDir(mounts []mount.Mount) string {
	for _, option := range mounts[0].Options {
		if dir, found := strings.CutPrefix(option, "upperdir="); found {
			return dir
		}
	}
	return mounts[0].Source
}
