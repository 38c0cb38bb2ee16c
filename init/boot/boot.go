//go:build linux

// Package boot is PID 1 of Berth's image. It brings the machine up, supervises `berth serve`, and takes the machine
// down again. docs/image-reference.md describes the sequence.
//
// No failure ends the process, since that would be a kernel panic. It becomes a problem on the console.
package boot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	stdlog "log"
	"log/slog"
	"os"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/init/internal/console"
	"github.com/berth/berth/init/internal/devices"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/efi"
	"github.com/berth/berth/init/internal/firstboot"
	"github.com/berth/berth/init/internal/hostnet"
	"github.com/berth/berth/init/internal/logbook"
	"github.com/berth/berth/init/internal/mirror"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/power"
	"github.com/berth/berth/init/internal/reaper"
	"github.com/berth/berth/init/internal/sshd"
	"github.com/berth/berth/init/internal/storage"
	"github.com/berth/berth/init/internal/supervise"
	"github.com/berth/berth/init/internal/update"
)

// A machine is all that PID 1 holds.
type machine struct {
	log    *slog.Logger
	book   *logbook.Book
	board  board
	reaper *reaper.Reaper
	// down takes the first request to stop.
	down chan way
	// identities is read while a seed's backup waits for its key.
	identities chan identityOffer

	// prepare sets these.
	drivers *devices.Manager
	power   *power.Monitor
	console *console.Console
	net     *hostnet.Manager

	// start sets these, each before anything that reads it is started.
	store *storage.Store
	// seed is nil if the machine runs on its last good configuration.
	seed       *firstboot.Seed
	ssh        *sshd.Server
	updater    *update.Updater
	updateKeys []string
	// outdated is set if the data is not mounted because a mirror has only a disk that it had dropped.
	outdated bool

	// onTrial is set until the running root is kept, and reject records that it will not be.
	onTrial atomic.Bool
	reject  atomic.Pointer[func(reason string) error]
	// verdict is held while a trial is kept or undone, and guards undone.
	verdict sync.Mutex
	undone  bool

	// disks is held while a command changes a disk.
	disks sync.Mutex
	// esp is held while the boot partition is mounted or copied.
	esp sync.Mutex
	// daemon is nil until it is started.
	daemon atomic.Pointer[supervise.Service]
}

// IsInit reports whether this process is the image's init. The first process of a container is not.
func IsInit() bool {
	if os.Getpid() != 1 || os.Args[0] != paths.Init {
		return false
	}
	_, err := os.Stat(paths.BuildTime)
	return err == nil
}

// Run runs the machine, and never returns.
func Run(version string) {
	// Libraries would write over the console.
	stdlog.SetOutput(io.Discard)
	klog.SetLogger(logr.Discard())
	m := &machine{book: &logbook.Book{}, reaper: reaper.New(), down: make(chan way, 1), identities: make(chan identityOffer)}
	m.board.facts = facts{version: version, hostname: defaultHostname, state: "Starting"}
	m.log = slog.New(slog.NewTextHandler(m.book, nil))
	m.log.Info("Berth is starting", "version", version, "uptime", uptime())
	m.onTrial.Store(efi.OnTrial())
	early := time.AfterFunc(earlyTime, func() { m.undo(errors.New("the data partition was not reached in time")) })
	if err := m.prepare(); err != nil {
		// There is no console yet, and nothing to take down. A reboot would only take the message away.
		_ = os.WriteFile("/dev/kmsg", fmt.Appendf(nil, "<2>Berth cannot start: %v\n", err), 0)
		if m.onTrial.Load() {
			_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART) // the initrd's watchdog is the next resort
		}
		for {
			time.Sleep(time.Hour)
		}
	}

	ctx, cancel := context.WithCancel(context.Background())
	started := make(chan struct{})
	go func() {
		defer close(started)
		if err := m.safely(func() error { return m.start(ctx, early) }); err != nil && ctx.Err() == nil {
			m.board.setState("Stopped by a problem")
			m.report(topicStart, sentence(err))
			m.undo(err)
		}
	}()
	way := <-m.down
	cancel()
	m.shutDown(way, started)
}

// start is the way up.
func (m *machine) start(ctx context.Context, early *time.Timer) error {
	if err := m.awaitDisks(ctx); err != nil {
		return err
	}
	system, err := disk.Under(paths.Root)
	if err != nil {
		return err
	}
	if m.updater, err = m.newUpdater(system); err != nil {
		return err
	}
	m.board.update(func(f *facts) { f.version = m.updater.Release.Version }) // updates go by the root's name for itself
	m.store = &storage.Store{System: system, Path: paths.Data, Run: m.reaper.Run, Log: m.log, Step: m.board.setState}
	// The data comes before the seed, because it holds the last good configuration.
	dataErr := m.store.Open(ctx)
	m.reportData(dataErr)
	mounted := m.store.Mounted()
	m.reject.Store(new(func(reason string) error { return m.updater.Reject(reason, mounted) }))
	if mounted {
		if err := m.settle(ctx, early); err != nil {
			return err
		}
	} else if m.onTrial.Load() {
		return cmp.Or(dataErr, errors.New("there is no data partition"))
	}

	outcome, err := m.configure(ctx)
	if err != nil {
		return err
	}
	cfg := outcome.Config
	installing := m.mustInstall(cfg.Install)
	if dataErr == nil && !installing {
		dataErr = m.store.Provide(ctx, cfg.DataDisk, cfg.EncryptData, m.seedDevice())
		m.reportData(dataErr)
	}
	m.outdated = errors.Is(dataErr, mirror.ErrOutdated)
	if m.store.Mounted() && !installing {
		m.beginMirror(ctx, cfg.MirrorDisk)
	}
	if err := m.furnish(outcome); err != nil {
		return err
	}
	if err := m.serveCommands(cfg); err != nil {
		return err
	}

	switch {
	case installing:
		return m.installAndReboot(ctx, cfg.Install)
	case !m.store.Mounted():
		m.board.setState("Stopped by a problem")
		return nil
	}
	mirrored := m.store.Mirror()
	if mirrored != nil {
		go m.watchMirror(ctx, mirrored)
	}
	if err := m.restoreFirst(ctx, cfg.Restore.From); err != nil {
		return err
	}
	// The restore leaves a note in the boot partition, which the copy must have.
	if mirrored != nil {
		go m.mirrorSystem(ctx, mirrored)
	}
	return m.startDaemon(ctx, &outcome.Data)
}

// safely turns a panic into an error. What PID 1 reads at boot comes from outside, and would be there again at the next.
func (m *machine) safely(step func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			m.log.Error("a step panicked", "cause", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("an internal error occurred: %v", cause)
		}
	}()
	return step()
}

// report puts a problem on the console and in the log, or with "" takes it off.
func (m *machine) report(about topic, problem string) {
	var before string
	m.board.update(func(f *facts) { before, f.problems[about] = f.problems[about], problem })
	if problem != before {
		m.log.Warn("the problem shown on the console changed", "problem", cmp.Or(problem, "none"))
		m.shareProblems()
	}
}

// shareProblems puts them into the daemon's status, which is what gets watched.
func (m *machine) shareProblems() {
	m.board.update(func(f *facts) {
		var text []byte
		for _, problem := range f.problems {
			if problem != "" {
				text = fmt.Appendln(text, strings.Join(strings.Fields(problem), " "))
			}
		}
		_ = os.WriteFile(api.MachineAlertsFile, text, 0o600) // its directory is made before the daemon starts, and this is called again
	})
}

func (m *machine) reportData(err error) {
	if err != nil {
		m.report(topicData, sentence(fmt.Errorf("the data partition: %w", err)))
	}
}
