//go:build linux

package qemu

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/qemu/internal/seed"
	"github.com/berth/berth/netns"
)

const watchInterval = 2 * time.Second

var errGone = errors.New("the guest is gone")

type guest struct {
	host  *Host
	id    string
	group *process.Group
	// leased is set by the start, and ended is closed once the status has an End.
	leased <-chan struct{}
	ended  chan struct{}

	// changing is held while the guest starts, ends or is removed, and guards the four fields after it.
	changing sync.Mutex
	gone     bool
	network  *netns.Guest
	server   *http.Server
	qemu     *process.Process

	// mu comes after the host's.
	mu     sync.Mutex
	record record
}

func (h *Host) newGuest(id string) *guest {
	// The prefix keeps an id from naming one of a cgroup's files.
	return &guest{host: h, id: id, group: h.options.Group.Child("guest-" + id), ended: make(chan struct{})}
}

func (g *guest) file(name string) string { return filepath.Join(g.host.options.Dir, g.id, name) }

func (g *guest) user() int { return g.host.options.FirstUser + g.snapshot().Subnet }

func (g *guest) snapshot() record {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.record
}

// status is false for what is not, or not yet, a guest of the caller's.
func (g *guest) status() (Status, bool) {
	if status := g.snapshot().Status; !status.StartedAt.IsZero() && g.id != probeID {
		return status, true
	}
	return Status{}, false
}

// update changes the record only if the change could be stored.
func (g *guest) update(change func(*record)) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	next := g.record
	change(&next)
	err := save(g.file(recordFile), next)
	if err == nil {
		g.record = next
	}
	return err
}

func (g *guest) announce() {
	if g.id != probeID {
		g.host.options.Changed(g.id)
	}
}

func (g *guest) start(ctx context.Context, m machine, spec Spec) error {
	g.changing.Lock()
	defer g.changing.Unlock()
	if g.gone {
		return errGone
	}
	if !g.snapshot().Status.StartedAt.IsZero() {
		return nil
	}
	err := g.prepare(ctx, m, spec)
	if err == nil {
		err = g.launch(m, spec)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("start guest %s: %w", g.id, err), g.remove())
	}
	return nil
}

// prepare makes the guest's files. Its record comes last, and before anything outside its directory.
func (g *guest) prepare(ctx context.Context, m machine, spec Spec) error {
	sum, err := g.host.programSum.of(g.host.options.Program)
	if err != nil {
		return fmt.Errorf("hash Berth's binary: %w", err)
	}
	secret := rand.Text()
	files, err := seed.Seed{
		InstanceID: spec.ID, Hostname: spec.Hostname, UserData: spec.UserData, CA: spec.CA, Files: spec.Files,
		Endpoint: fmt.Sprintf("%s:%d", netns.GuestGateway, endpointPort), Secret: secret, ProgramSum: sum,
	}.Render()
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	if err := os.MkdirAll(g.file(seedDir), 0o700); err != nil {
		return err
	}
	disk, err := m.makeOverlay(ctx, g.file(diskFile), spec.Disk)
	if err != nil {
		return err
	}
	user := g.user()
	give := func(name string) error { return os.Chown(g.file(name), user, user) }
	errs := []error{os.WriteFile(g.file(consoleFile), nil, 0o600), give(consoleFile), give(diskFile), give(seedDir)}
	for name, content := range files {
		name = filepath.Join(seedDir, name)
		errs = append(errs, os.WriteFile(g.file(name), content, 0o600), give(name))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return g.update(func(r *record) {
		r.Format, r.Boot, r.Secret = format, g.host.boot, secret
		r.Status = Status{ID: spec.ID, CPUs: spec.CPUs, Memory: spec.Memory, Disk: disk}
	})
}

func (g *guest) launch(m machine, spec Spec) (err error) {
	options := g.host.options
	// QEMU's own threads get a quarter of a core, and room for its 64 disk workers on each of three files.
	limits := process.Limits{Memory: spec.Memory + Overhead, CPUs: float64(spec.CPUs) + 0.25, Processes: spec.CPUs + 256}
	if err := g.group.Limit(limits); err != nil {
		return err
	}
	if g.network, err = options.Fabric.AttachGuest(g.snapshot().Subnet, g.user()); err != nil {
		return err
	}
	g.leased = g.network.Leased()
	inside := func(name string) string { return filepath.Join(insideDir, name) }
	g.qemu, err = process.Start(process.Spec{
		Args: m.args(spec.CPUs, spec.Memory), User: g.user(), Hostname: "guest", Group: g.group, Network: g.network.Namespace(),
		Devices: m.devices(), Log: g.file(logFile),
		Mounts: []process.Mount{
			{Source: m.image, Target: insideImage},
			{Source: g.file(seedDir), Target: inside(seedDir)},
			{Source: options.Program, Target: filepath.Join(inside(seedDir), seed.Program)},
			{Source: g.file(diskFile), Target: inside(diskFile), Writable: true},
			{Source: g.file(consoleFile), Target: inside(consoleFile), Writable: true},
		},
	})
	if err != nil {
		return err
	}
	return g.attend()
}

// adopt takes up a guest where the last daemon left it.
func (g *guest) adopt() (err error) {
	g.changing.Lock()
	defer g.changing.Unlock()
	found := g.snapshot()
	if found.Format == 0 || g.id == probeID {
		return g.remove()
	}
	if found.Status.End != nil {
		return g.release()
	}
	g.qemu, err = process.Adopt(g.group, g.user(), func(args []string) bool { return filepath.Base(args[0]) == emulator })
	switch {
	case err != nil:
		return err
	case g.qemu == nil && found.Status.StartedAt.IsZero():
		// Start never returned, so its caller will try again.
		return g.remove()
	case g.qemu == nil:
		g.finish(nil)
		return nil
	}
	if g.network, err = g.host.options.Fabric.AdoptGuest(found.Subnet, g.qemu.PID); err != nil {
		// It ended just now, or the range was changed under it. Neither is a reason to give up the other guests.
		g.finish(fmt.Errorf("its network is lost: %w", err))
		return nil
	}
	return g.attend()
}

// attend serves and watches a guest whose QEMU runs.
func (g *guest) attend() error {
	if g.snapshot().Status.StartedAt.IsZero() {
		if err := g.update(func(r *record) { r.Status.StartedAt = time.Now().UTC() }); err != nil {
			return err
		}
	}
	if err := g.serve(); err != nil {
		return err
	}
	go g.watch(g.qemu)
	return nil
}

func (g *guest) watch(qemu *process.Process) {
	end := func(cause error) {
		g.changing.Lock()
		ended := g.qemu == qemu && g.snapshot().Status.End == nil // and not released
		if ended {
			g.finish(cause)
		}
		g.changing.Unlock()
		if ended {
			g.announce()
		}
	}
	for tick := time.Tick(watchInterval); qemu.Alive(); {
		if err := errors.Join(process.RotateLog(g.file(consoleFile)), process.RotateLog(g.file(logFile))); err != nil {
			g.host.options.Log.Error("cannot rotate a guest's log", "guest", g.id, "err", err)
		}
		select {
		case <-qemu.Done():
		case <-tick:
			g.evictIfLargest(end)
		}
	}
	end(qemu.Wait(context.Background()))
}

// finish records why the guest ended, and then frees what it had, because that takes the evidence away.
func (g *guest) finish(exit error) {
	end := explain(g.snapshot().Boot != g.host.boot, g.group.OutOfMemory(), process.LastLine(g.file(logFile)), exit)
	end.At = time.Now().UTC()
	g.host.options.Log.Info("a guest ended", "guest", g.id, "reason", end.Reason, "detail", end.Detail)
	g.mu.Lock()
	// The end counts even if a full disk keeps it from being stored.
	g.record.Status.End = &end
	err := save(g.file(recordFile), g.record)
	g.mu.Unlock()
	close(g.ended)
	if err := errors.Join(err, g.release()); err != nil {
		g.host.options.Log.Error("cannot clean up after a guest", "guest", g.id, "err", err)
	}
}

// explain picks the reason for an end. lastLine is from QEMU's own log, which the guest cannot write.
func explain(rebooted, killedForMemory bool, lastLine string, exit error) End {
	switch {
	case strings.Contains(lastLine, poweroffEvent):
		return End{Reason: PoweredOff}
	case rebooted:
		return End{Reason: HostReboot}
	case killedForMemory:
		return End{Reason: OutOfMemory}
	}
	detail := "QEMU is gone"
	if exit != nil {
		detail = "QEMU: " + exit.Error()
	}
	if lastLine != "" {
		detail += "; its log ends: " + lastLine
	}
	return End{Reason: Exited, Detail: detail}
}

// release ends QEMU and frees all but the record and the logs. It may be called again after a failure.
func (g *guest) release() error {
	if g.server != nil {
		g.server.Close()
	}
	if g.qemu != nil {
		if err := g.qemu.Stop(unix.SIGKILL, 10*time.Second); err != nil {
			return err
		}
		g.qemu = nil
	}
	if g.network != nil {
		if err := g.network.Detach(); err != nil {
			return err
		}
		g.network = nil
	}
	return errors.Join(g.group.Remove(), os.RemoveAll(g.file(diskFile)), os.RemoveAll(g.file(seedDir)))
}

// remove leaves nothing of the guest.
func (g *guest) remove() error {
	// The id may be another guest's by now.
	if g.gone {
		return nil
	}
	if err := g.release(); err != nil {
		return err
	}
	if err := os.RemoveAll(g.file("")); err != nil {
		return err
	}
	g.gone = true
	g.host.mu.Lock()
	defer g.host.mu.Unlock()
	delete(g.host.guests, g.id)
	return nil
}
