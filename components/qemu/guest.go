//go:build linux

package qemu

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/qemu/internal/seed"
	"github.com/berth/berth/internal/durable"
	"github.com/berth/berth/netns"
)

var errGone = errors.New("the guest is gone")

type guest struct {
	host  *Host
	id    string
	group *process.Group
	// leased is set by the start, and ended is closed once the status has an End.
	leased <-chan struct{}
	ended  chan struct{}

	// changing is held while the guest starts, pauses, stops or is removed, and guards the five fields after it.
	changing sync.Mutex
	gone     bool
	network  *netns.Guest
	server   *http.Server
	vm       *vm
	failures []time.Time

	// mu comes after the host's.
	mu     sync.Mutex
	record record
}

func (h *Host) newGuest(id string) *guest {
	// The prefix keeps an id from naming one of a cgroup's files.
	return &guest{host: h, id: id, group: h.options.Group.Child("guest-" + id), ended: make(chan struct{})}
}

func (g *guest) file(name string) string { return filepath.Join(g.host.options.Dir, g.id, name) }

func (g *guest) memory() savedMemory { return savedMemory{disk: g.host.disk, dir: g.file("")} }

func (g *guest) log() *slog.Logger { return g.host.options.Log.With("guest", g.id) }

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
	next.Format = format
	change(&next)
	err := save(g.file(recordFile), next)
	if err == nil {
		g.record = next
	}
	return err
}

func (g *guest) setState(state State) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.record.Status.State = state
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
	m, err := g.prepare(ctx, m, spec)
	if err == nil {
		err = g.launch(m)
	}
	if err == nil {
		err = g.attend()
	}
	if err != nil {
		return errors.Join(fmt.Errorf("start guest %s: %w", g.id, err), g.remove())
	}
	return nil
}

// prepare makes the guest's files, and returns the machine with the guest's own copies of the image and the binary.
// The record comes last, when the rest is on disk.
func (g *guest) prepare(ctx context.Context, m machine, spec Spec) (_ machine, err error) {
	var image, program string
	if bases := &g.host.bases; g.id != probeID {
		if image, err = bases.keep(ctx, m.image); err != nil {
			return m, err
		}
		if program, err = bases.keep(ctx, m.program); err != nil {
			return m, err
		}
		m.image, m.program = bases.path(image), bases.path(program)
	}
	secret := rand.Text()
	files, err := seed.Seed{
		InstanceID: spec.ID, Hostname: spec.Hostname, UserData: spec.UserData, CA: spec.CA, Files: spec.Files,
		Endpoint: fmt.Sprintf("%s:%d", netns.GuestGateway, endpointPort), Secret: secret, ProgramSum: program,
	}.Render()
	if err != nil {
		return m, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	if err := os.MkdirAll(g.file(seedDir), 0o700); err != nil {
		return m, err
	}
	disk, err := m.makeOverlay(ctx, g.file(diskFile), spec.Disk)
	if err != nil {
		return m, err
	}
	errs := []error{durable.Sync(g.file(diskFile)), durable.SyncDir(g.host.options.Dir)}
	for name, content := range files {
		errs = append(errs, durable.WriteFile(g.file(filepath.Join(seedDir, name)), content))
	}
	if err := errors.Join(errs...); err != nil {
		return m, err
	}
	return m, g.update(func(r *record) {
		r.Secret, r.Image, r.Program = secret, image, program
		r.Status = Status{ID: spec.ID, CPUs: spec.CPUs, Memory: spec.Memory, Disk: disk, ExpiresAt: spec.ExpiresAt}
	})
}

// handOver gives QEMU's user its files. That user changes with the guest's subnet, and with the appliance's block of ids.
func (g *guest) handOver() error {
	console, err := os.OpenFile(g.file(consoleFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	user := g.user()
	give := func(name string) error { return os.Chown(g.file(name), user, user) }
	entries, err := os.ReadDir(g.file(seedDir))
	errs := []error{err, console.Close(), give(consoleFile), give(diskFile), give(seedDir)}
	for _, entry := range entries {
		errs = append(errs, give(filepath.Join(seedDir, entry.Name())))
	}
	return errors.Join(errs...)
}

// launch starts QEMU.
func (g *guest) launch(m machine) (err error) {
	// The last run's log may end with the poweroff of a shutdown, so it must be gone before Stopping is.
	if err := errors.Join(durable.WriteFile(g.file(logFile), nil), g.handOver()); err != nil {
		return err
	}
	err = g.update(func(r *record) {
		// A guest that was saved in the middle of a shutdown will finish it.
		r.Boot, r.Accelerator, r.Stopping = g.host.boot, m.accelerator, r.Stopping && m.savedModel != ""
	})
	if err != nil {
		return err
	}
	r := g.snapshot()
	size := r.Status
	// QEMU's own threads get a quarter of a core, and room for its 64 disk workers on each of three files.
	limits := process.Limits{Memory: size.Memory + Overhead, CPUs: float64(size.CPUs) + 0.25, Processes: size.CPUs + 256}
	if err := g.group.Limit(limits); err != nil {
		return err
	}
	if g.network, err = g.host.options.Fabric.AttachGuest(r.Subnet, g.user()); err != nil {
		return err
	}
	g.leased = g.network.Leased()
	qemu, err := process.Start(process.Spec{
		Args: m.args(size.CPUs, size.Memory, cacheMode(g.file(diskFile))), User: g.user(), Hostname: "guest", Group: g.group, Network: g.network.Namespace(),
		Devices: m.devices(), Log: g.file(logFile), Mounts: g.mounts(m),
	})
	if err == nil {
		g.vm = &vm{Process: qemu, namespace: g.network.Namespace()}
	}
	return err
}

func (g *guest) mounts(m machine) []process.Mount {
	inside := func(name string) string { return filepath.Join(insideDir, name) }
	return []process.Mount{
		{Source: m.image, Target: insideImage},
		{Source: g.file(seedDir), Target: inside(seedDir)},
		{Source: m.program, Target: insideProgram},
		{Source: g.file(diskFile), Target: inside(diskFile), Writable: true},
		{Source: g.file(consoleFile), Target: inside(consoleFile), Writable: true},
	}
}

// attend serves and watches a guest whose QEMU runs.
func (g *guest) attend() error {
	if g.snapshot().Status.StartedAt.IsZero() {
		if err := g.update(func(r *record) { r.Status.StartedAt = time.Now().UTC() }); err != nil {
			return err
		}
	}
	if err := errors.Join(g.openDirectPort(g.network, g.snapshot().Reported), g.serve()); err != nil {
		return err
	}
	g.setState(Running)
	go g.watch(g.vm, &spaceGuard{disk: g.host.disk, file: g.file(diskFile), stored: allocated(g.file(diskFile))})
	return nil
}
