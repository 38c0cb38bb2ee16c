//go:build linux

package csi

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/volume/device"
)

// Pod names the pod that a mount is for.
type Pod struct{ Namespace, Name, UID string }

// Mount is a volume that is published at one path.
type Mount struct {
	Volume, Session, Target string
	Block                   bool
	Pod                     Pod
}

// Mounts keeps a file for each mount that is complete, beside the devices' sockets. They last until the machine reboots.
type Mounts struct{ Devices device.Manager }

const mountSuffix = ".mount"

func (m Mounts) path(target string) string {
	return filepath.Join(m.Devices.Dir, fmt.Sprintf("%x%s", sha256.Sum256([]byte(target)), mountSuffix))
}

func readMount(path string) (mount Mount, found bool) {
	text, err := os.ReadFile(path)
	return mount, err == nil && json.Unmarshal(text, &mount) == nil
}

func (m Mounts) read(target string) (Mount, bool) { return readMount(m.path(target)) }

func (m Mounts) list() (mounts []Mount) {
	paths, _ := filepath.Glob(filepath.Join(m.Devices.Dir, "*"+mountSuffix)) // the pattern is well formed
	for _, path := range paths {
		if mount, found := readMount(path); found {
			mounts = append(mounts, mount)
		}
	}
	return mounts
}

func (m Mounts) add(ctx context.Context, mount Mount, options []string, readOnly bool) error {
	if _, done := m.read(mount.Target); done {
		return nil
	}
	if err := unmountAll(mount.Target); err != nil {
		return err
	}
	disk, err := m.Devices.Open(ctx, mount.Volume)
	if err != nil {
		return err
	}
	defer disk.Close()
	if mount.Session = disk.Session; mount.Block {
		err = bindDevice(disk.Name(), mount.Target)
	} else {
		err = mountFileSystem(disk, mount.Target, options, readOnly)
	}
	if err == nil {
		text, _ := json.Marshal(mount) // nothing in it can fail
		err = renameio.WriteFile(m.path(mount.Target), text, 0o600, renameio.WithTempDir(m.Devices.Dir))
	}
	if err != nil {
		return errors.Join(err, unmountAll(mount.Target), m.releaseIfUnused(mount.Session))
	}
	return nil
}

// remove returns once all that was written is on the appliance, so that a pod which is gone has left nothing on its node.
func (m Mounts) remove(target string) error {
	mount, found := m.read(target)
	if found {
		_ = mount.sync() // it fails only on a device that has failed, which must go all the same
	}
	if err := unmountAll(target); err != nil {
		return err
	}
	for _, path := range []string{target, m.path(target)} {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if !found {
		return nil
	}
	return m.releaseIfUnused(mount.Session)
}

func (m Mounts) releaseIfUnused(session string) error {
	if slices.ContainsFunc(m.list(), func(mount Mount) bool { return mount.Session == session }) {
		return nil
	}
	loop, err := device.FindLoop(session)
	if errors.Is(err, device.ErrNoLoop) {
		return nil
	} else if err != nil {
		return err
	}
	defer loop.Close()
	return loop.Release()
}

// grow returns the new size of a volume that is mounted.
func (m Mounts) grow(ctx context.Context, volume string) (int64, error) {
	err := errors.New("the volume is not mounted on this node")
	for _, mount := range m.list() {
		if mount.Volume != volume {
			continue
		}
		var disk *device.Device
		if disk, err = m.Devices.Grow(ctx, mount.Session); err == nil {
			defer disk.Close()
			if mount.Block {
				return disk.Size, nil
			}
			return disk.Size, growMounted(disk, mount.Target)
		}
	}
	return 0, err
}

func (mount Mount) sync() error {
	file, err := os.Open(mount.Target)
	if err != nil {
		return err
	}
	defer file.Close()
	if mount.Block {
		return file.Sync()
	}
	return unix.Syncfs(int(file.Fd()))
}

// Sync returns once all that pods have written is on the appliance, or when ctx ends.
func (m Mounts) Sync(ctx context.Context) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		var syncs sync.WaitGroup
		for _, mount := range m.list() {
			syncs.Go(func() { _ = mount.sync() }) // Failed finds a device that has failed
		}
		syncs.Wait()
	}()
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// Failure is a mount whose device gives only errors. Its pod needs to be started again.
type Failure struct {
	Mount
	Cause string
}

// Failed returns the mounts whose session has ended or whose helper has exited.
func (m Mounts) Failed(ctx context.Context) (failures []Failure) {
	for _, mount := range m.list() {
		status, err := m.Devices.Status(ctx, mount.Session)
		if err == nil && status.Failure == "" || err != nil && !errors.Is(err, device.ErrGone) {
			continue
		}
		// A session also ends with its last mount.
		if _, still := m.read(mount.Target); still {
			failures = append(failures, Failure{mount, cmp.Or(status.Failure, device.ErrGone.Error())})
		}
	}
	return failures
}
