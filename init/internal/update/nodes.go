//go:build linux

package update

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/init/internal/verity"
	"github.com/berth/berth/internal/fsutil"
)

// The first release had the nodes' programs only inside its guest image. This is where.
const (
	guestImage = "usr/lib/berth/guest/guest.qcow2"
	// guestRoot is the offset of the guest's file system, and guestSize that of its end.
	guestRoot, guestSize = 32 << 20, 1 << 30
	guestPrograms        = "/usr/lib/berth/node/kubernetes-"
)

// KeepNodePrograms completes a version of Kubernetes that the first release has copied to the data partition, which has
// only a control plane's programs. It takes those of nodes from the other root, while that still holds that release.
// A failure is only logged, since the daemon can also download them.
func (u *Updater) KeepNodePrograms() {
	if err := u.keepNodePrograms(); err != nil {
		u.Log.Warn("cannot keep the nodes' programs of the release before, so the daemon will download them when a node needs them", "error", err)
	}
}

func (u *Updater) keepNodePrograms() error {
	var versions []string
	kept, _ := os.ReadDir(u.KubernetesCache) // most machines have none
	for _, entry := range kept {
		if name := entry.Name(); !fsutil.Exists(filepath.Join(u.KubernetesCache, name, "kubelet")) && !fsutil.Exists(filepath.Join(u.NodesCache, name)) {
			versions = append(versions, name)
		}
	}
	if len(versions) == 0 {
		return nil
	}
	var hash verity.RootHash
	var version string
	err := u.withEntries(func(dir esp.Dir, _ esp.Entry, other *esp.Entry) error {
		if other == nil || !other.Proven || !u.holds(other.Hash) {
			return nil
		}
		before, err := dir.Release(other.Hash)
		i := slices.IndexFunc(versions, func(version string) bool { return slices.Contains(before.Kubernetes, version) })
		if err != nil || i < 0 {
			return err
		}
		version = versions[i]
		hash, err = u.checkedRoot(*other)
		return err
	})
	if err != nil || version == "" {
		return err
	}
	if err := u.checkSpace(guestSize); err != nil {
		return err
	}
	if err := u.WithRoot(hash, func(root string) error { return u.copyFromGuest(filepath.Join(root, guestImage), version) }); err != nil {
		return err
	}
	u.Log.Info("copied the nodes' programs from the other root partition", "version", version)
	return nil
}

// copyFromGuest puts a version's kubelet and kube-proxy into the cache, both or neither.
func (u *Updater) copyFromGuest(image, version string) (err error) {
	scratch := u.path(scratchDir)
	raw, programs := filepath.Join(scratch, "guest.raw"), filepath.Join(scratch, "programs")
	if err := errors.Join(os.RemoveAll(scratch), os.MkdirAll(u.Dir, 0o700), os.MkdirAll(programs, 0o755), os.MkdirAll(u.NodesCache, 0o755)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	if _, err := u.Run("/usr/bin/qemu-img", "convert", "-f", "qcow2", "-O", "raw", image, raw); err != nil {
		return fmt.Errorf("unpack the guest image: %w", err)
	}
	for _, name := range []string{"kubelet", "kube-proxy"} {
		request := fmt.Sprintf("dump -p %q %q", guestPrograms+version+"/"+name, filepath.Join(programs, name))
		output, err := u.Run("/usr/sbin/debugfs", "-R", request, fmt.Sprintf("%s?offset=%d", raw, guestRoot))
		// debugfs prints its version, and tells of a failure only by printing more.
		if _, complaint, _ := strings.Cut(strings.TrimSpace(output), "\n"); err == nil && complaint != "" {
			err = errors.New(complaint)
		}
		if err != nil {
			return fmt.Errorf("read %s from the guest image: %w", name, err)
		}
	}
	if err := errors.Join(os.Remove(raw), u.flush()); err != nil {
		return err
	}
	return os.Rename(programs, filepath.Join(u.NodesCache, version))
}
