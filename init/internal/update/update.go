//go:build linux

// Package update moves a machine to its other root, and back if that does not work. docs/image-reference.md has the rules.
//
// An update and a rollback both end in a trial: one boot of the other root. The boot partition says which root is
// kept, and a record on the data partition says what has to come back. Each step is ordered so that after a power cut
// the next boot finds one whole root, and data that it can open.
package update

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/init/internal/control"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/init/internal/release"
	"github.com/berth/berth/init/internal/updatefile"
	"github.com/berth/berth/init/internal/verity"
)

// An Updater is the running root's view. One Update or Rollback may run at a time.
type Updater struct {
	// System is the disk, and Root and Release are what runs from it.
	System  string
	Root    verity.RootHash
	Release release.Release
	// Dir is the Updater's own directory, and Stored holds all data with a stored format. They share a file system.
	Dir, Stored string
	// Kubernetes is the root's directory of versions, and KubernetesCache the data partition's.
	Kubernetes, KubernetesCache string
	// NodesCache is the data partition's directory of versions for nodes.
	NodesCache string
	// Kubeconfig leads to the daemon.
	Kubeconfig string
	// WithESP mounts the boot partition for some work.
	WithESP func(work func(esp.Dir) error) error
	// WithRoot mounts the root with a hash for some work, through dm-verity.
	WithRoot func(hash verity.RootHash, work func(dir string) error) error
	// SecureBoot is set if the firmware starts only signed programs, and Signers is its database of who may sign.
	SecureBoot bool
	Signers    []byte
	// Online reports whether the machine has an address.
	Online func() bool
	// Run runs a program, as a Reaper does.
	Run func(args ...string) (output string, err error)
	Log *slog.Logger

	// mu guards the record.
	mu sync.Mutex
}

// Options are the operator's choices, and what the configuration adds.
type Options struct {
	// Timeout is how long the daemon and the clusters get to come back.
	Timeout time.Duration
	// Drain waits for the guests to end, and EndGuests destroys them. With neither, they outlive the restart.
	Drain, EndGuests bool
	// ExternalDatabase is set if the data is not all on this machine. BackedUp allows it to be migrated all the same.
	ExternalDatabase, BackedUp bool
	// Mirrored is set if the data is on a mirror.
	Mirrored bool
	// Kubernetes is the configured version, without which the daemon does not start.
	Kubernetes string
	Progress   control.Progress
}

func (u *Updater) hash() string { return fmt.Sprintf("%x", u.Root) }

// Update checks an update, writes it to the idle root, and has the next boot try that. It returns the new version.
func (u *Updater) Update(ctx context.Context, from io.Reader, keys []string, o Options) (string, error) {
	file, err := updatefile.Open(from, keys)
	if err != nil {
		return "", refused(err)
	}
	system, err := disk.Open(u.System)
	if err != nil {
		return "", err
	}
	defer system.Close()
	active, _ := u.Root.Partitions()
	hash, err := verity.ParseRootHash(file.RootHash)
	if err == nil && hash == u.Root {
		err = errors.New("the machine already runs it")
	}
	if err == nil {
		err = system.CheckRoom(active, file.Root.Size, file.Verity.Size)
	}
	var before load
	if err == nil {
		before, err = u.check(ctx, file.Release, file.Size(), o)
	}
	if err != nil {
		return "", refused(err)
	}

	u.KeepNodePrograms() // this is the last chance, if it failed at the boot

	// A file without a name goes away with its last user, and with a power cut.
	spool, err := os.OpenFile(u.Stored, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return "", fmt.Errorf("create a temporary file for the update: %w", err)
	}
	defer spool.Close()
	parts, err := file.Receive(spool, o.Progress.Counter("Receiving and checking"))
	if err == nil {
		err = u.WithESP(func(dir esp.Dir) error { return u.checkSigner(dir, parts.Kernel) })
	}
	if err != nil {
		return "", refused(err)
	}

	next := disk.Root{Data: parts.Root, Tree: parts.Verity}
	next.UUID, next.TreeUUID = hash.Partitions()
	return file.Release.Version, u.move(ctx, "The update to "+file.Release.Version, file.Release, before, o, func() (staged esp.Entry, err error) {
		err = u.withEntries(func(dir esp.Dir, _ esp.Entry, other *esp.Entry) error {
			if other == nil {
				return nil
			}
			return dir.Remove(*other)
		})
		if err == nil {
			err = system.WriteIdle(ctx, active, next, o.Progress.Counter("Writing and reading back"))
		}
		if err != nil {
			return staged, err
		}
		err = u.WithESP(func(dir esp.Dir) (err error) {
			staged, err = dir.Stage(fmt.Sprintf("%x", hash), parts.Kernel)
			return err
		})
		return staged, err
	})
}

func refused(err error) error {
	return fmt.Errorf("the update is refused, and nothing was changed: %w", err)
}

// Rollback has the next boot try the root that ran before this one. It returns that one's version.
func (u *Updater) Rollback(ctx context.Context, o Options) (string, error) {
	var target esp.Entry
	var to release.Release
	err := u.withEntries(func(dir esp.Dir, _ esp.Entry, other *esp.Entry) (err error) {
		switch {
		case other == nil || !u.holds(other.Hash):
			return errors.New("this disk has no earlier root: give `system update` an earlier release's file")
		case !other.Proven:
			return errors.New("the other root failed its trial: give `system update` the file of a release that works")
		}
		target = *other
		to, err = dir.Release(other.Hash)
		return err
	})
	var before load
	if err == nil {
		before, err = u.check(ctx, to, 0, o)
	}
	if err != nil {
		return "", fmt.Errorf("the rollback is refused: %w", err)
	}
	return to.Version, u.move(ctx, "The rollback to "+to.Version, to, before, o, func() (esp.Entry, error) { return target, nil })
}

// holds is false on a disk that `system install` wrote, which has both kernel images and one root.
func (u *Updater) holds(hash string) bool {
	parsed, err := verity.ParseRootHash(hash)
	if err != nil {
		return false
	}
	system, err := disk.OpenReadOnly(u.System)
	if err != nil {
		return false
	}
	defer system.Close()
	root, _ := parsed.Partitions()
	return system.Partition(root) != ""
}

func (u *Updater) withEntries(work func(dir esp.Dir, own esp.Entry, other *esp.Entry) error) error {
	return u.WithESP(func(dir esp.Dir) error {
		own, other, err := dir.Entries(u.hash())
		if err != nil {
			return err
		}
		return work(dir, own, other)
	})
}

// check changes nothing, and returns what the machine carries. Spooled is the room that the update's file takes until the restart.
func (u *Updater) check(ctx context.Context, to release.Release, spooled int64, o Options) (now load, err error) {
	if _, err := u.load(); err != nil {
		return now, err
	}
	if err := u.Release.CheckMove(to, o.ExternalDatabase); err != nil {
		return now, err
	}
	if o.Mirrored && !to.Mirrors() {
		return now, fmt.Errorf("the data is mirrored, which Berth %.80s cannot open: update to a newer release", to.Version)
	}
	if u.Release.ChangesFormats(to) && o.ExternalDatabase && !o.BackedUp {
		return now, errors.New("it changes a stored format, and a failed trial cannot put an external database back: back that up, and give --backed-up")
	}
	var copied, kept int64
	if u.Release.Migrates(to) {
		copied = usage(u.Stored)
		for _, dir := range diskDirs() {
			copied -= usage(filepath.Join(u.Stored, dir))
		}
	}
	if to.PostgreSQL > u.Release.PostgreSQL {
		copied += usage(filepath.Join(u.Stored, postgresDir))
	}
	now = u.look(ctx, o, load{})
	for _, version := range u.stranded(now.versions, to.Kubernetes) {
		kept += usage(filepath.Join(u.Kubernetes, version))
	}
	return now, u.checkSpace(kept + max(spooled, copied))
}

// move drains, has write prepare the other root, and arms the trial. The rename of the kernel image is the last step.
func (u *Updater) move(ctx context.Context, title string, to release.Release, before load, o Options, write func() (esp.Entry, error)) (err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, u.Resume(context.WithoutCancel(ctx)))
		}
	}()
	if o.Drain {
		if err := u.drain(ctx, o.Progress); err != nil {
			return fmt.Errorf("drain the machine: %w", err)
		}
	}
	target, err := write()
	if err != nil {
		return fmt.Errorf("write the inactive root partition: %w", err)
	}
	now := u.look(ctx, o, before)
	if err := ctx.Err(); err != nil {
		return err
	}
	for _, version := range u.stranded(now.versions, to.Kubernetes) {
		o.Progress("Copying Kubernetes "+version+" to the data partition", -1)
		if err := u.copyTree(filepath.Join(u.Kubernetes, version), filepath.Join(u.KubernetesCache, version), nil); err != nil {
			return fmt.Errorf("copy Kubernetes %s to the data partition: %w", version, err)
		}
	}
	if err := u.tidy(); err != nil {
		return err
	}
	// This comes late, so that an update which fails before it costs no guest.
	if o.EndGuests && now.guests > 0 {
		if err := u.endGuests(ctx, o.Progress); err != nil {
			return fmt.Errorf("end the guests: %w", err)
		}
	}
	next := &attempt{
		Title: title, Root: target.Hash, Migrates: u.Release.Migrates(to), Timeout: o.Timeout,
		Online: u.Online(), Clusters: now.ready, Lasting: now.lasting,
	}
	if err := u.change(func(r *record) { r.Attempt = next }); err != nil {
		return err
	}
	u.Log.Info("the next boot will try the other root partition", "version", to.Version, "migrates", next.Migrates, "clusters", next.Clusters)
	return u.withEntries(func(dir esp.Dir, own esp.Entry, _ *esp.Entry) error {
		if err := dir.Describe(own.Hash, u.Release); err != nil {
			return err
		}
		return dir.Try(target, own)
	})
}
