//go:build linux

package boot

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/mirror"
	"github.com/berth/berth/internal/sleep"
)

const (
	mirrorPoll = 2 * time.Second
	// copyPause comes between attempts to copy the system.
	copyPause = time.Minute
)

// beginMirror does what the seed asks. The machine runs on one disk if that fails.
func (m *machine) beginMirror(ctx context.Context, want config.Disk) {
	var err error
	switch {
	case want.Device == "" || m.store.Mirror() != nil:
	case m.onTrial.Load():
		err = errors.New("an update was on trial at this boot: restart the machine once it is kept")
	default:
		err = m.store.MirrorAtBoot(ctx, want, m.seedDevice())
	}
	if err != nil {
		m.report(topicMirror, sentence(fmt.Errorf("the data is not mirrored: %w", err)))
	}
}

// addMirrorDisk and acceptOutdated are called with m.disks held.
func (m *machine) addMirrorDisk(want config.Disk) (string, error) {
	switch {
	case !m.store.Mounted():
		return "", errNoData
	case m.store.Mirror() != nil:
		return want.Device + " is being filled. `system status` shows how far that is.", m.store.AddToMirror(want, m.seedDevice())
	case m.onTrial.Load():
		return "", errOnTrial
	}
	if err := m.store.CheckMirror(want, m.seedDevice()); err != nil {
		return "", err
	}
	m.stop(way{reason: "system mirror", reboot: true, last: func() error { return m.store.BeginMirror(want, m.seedDevice()) }})
	return "The machine restarts, and then fills " + want.Device + ". `system status` shows how far that is.", nil
}

func (m *machine) acceptOutdated() (string, error) {
	if !m.outdated {
		return "", errors.New("the machine is not waiting for a mirror's disk: `system status` shows the data's state")
	}
	if err := m.store.Mirror().AcceptOutdated(); err != nil {
		return "", err
	}
	m.stop(way{reason: "system accept-outdated", reboot: true})
	return "The machine restarts, with the data as it was when this disk left the mirror.", nil
}

// watchMirror reports the mirror's state, and leaves a system disk that has died.
func (m *machine) watchMirror(ctx context.Context, watched *mirror.Mirror) {
	_, systemMirrored := disk.HalfOn(m.store.System, watched.UUID)
	for preferred := ""; ctx.Err() == nil; sleep.For(ctx, mirrorPoll) {
		state := watched.Check()
		m.board.update(func(f *facts) { f.mirror = state.String() })
		m.report(topicMirror, state.Problem())
		other := state.Other(m.store.System)
		if !systemMirrored || len(state.Live()) > 1 || !state.Has(other) {
			continue
		}
		if preferred != other {
			preferred = other
			m.bootFirst(mirrorTitle, other)
		}
		// The root is not mirrored, so whatever is not in memory is out of reach.
		if !disk.Readable(m.store.System) {
			m.stop(way{reason: "the disk that it runs from is lost", reboot: true})
			return
		}
	}
}

// mirrorSystem has the mirror's other disk boot what this one does. A disk that has missed writes may have missed an
// update too, so it is never the source. Neither is a root on trial.
func (m *machine) mirrorSystem(ctx context.Context, watched *mirror.Mirror) {
	for copied := ""; ctx.Err() == nil; sleep.For(ctx, mirrorPoll) {
		state := mirror.Look()
		other, _ := disk.HalfOn(state.Other(m.store.System), watched.UUID)
		if other.Disk == "" {
			copied = ""
			m.report(topicMirrorSystem, "")
		}
		if other.GUID == copied || !state.Has(m.store.System) || m.onTrial.Load() {
			continue
		}
		if err := m.copySystem(ctx, other.Disk); err != nil && ctx.Err() == nil {
			m.report(topicMirrorSystem, sentence(fmt.Errorf("the mirror's other disk could not boot the machine: %w", err)))
			sleep.For(ctx, copyPause)
		} else if err == nil {
			copied = other.GUID
			m.report(topicMirrorSystem, "")
			m.log.Info("the mirror's other disk has this system", "disk", other.Disk, "uptime", uptime())
		}
	}
}

func (m *machine) copySystem(ctx context.Context, path string) error {
	m.esp.Lock()
	defer m.esp.Unlock()
	from, err := disk.OpenReadOnly(m.store.System)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := disk.Open(path)
	if err != nil {
		return err
	}
	defer to.Close()
	root, _ := m.updater.Root.Partitions()
	behind := to.Partition(root) == ""
	if behind {
		m.report(topicMirrorSystem, path+" cannot boot this system until it has been copied there.")
	}
	if err := to.CopySystem(ctx, from); err != nil {
		return err
	}
	// Some firmware does not look at a disk that is not in its menu.
	if behind {
		m.bootFirst(mirrorTitle, path)
		m.bootFirst(ownTitle, m.store.System)
	}
	return nil
}
