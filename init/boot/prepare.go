//go:build linux

package boot

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/init/internal/console"
	"github.com/berth/berth/init/internal/devices"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/hostnet"
	"github.com/berth/berth/init/internal/mounts"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/power"
	"github.com/berth/berth/internal/fsutil"
)

const (
	// driverWait keeps a driver that hangs from holding up the boot.
	driverWait = time.Minute
	usbWait    = 10 * time.Second
)

// prepare starts what needs no disk and no configuration. The initrd has mounted /dev, /proc and /sys.
func (m *machine) prepare() error {
	unix.Umask(0o022)
	const noDevices = unix.MS_NOSUID | unix.MS_NODEV
	err := mounts.Make(
		mounts.Mount{Path: "/run", Type: "tmpfs", Options: "mode=755,size=20%", Flags: noDevices},
		mounts.Mount{Path: "/tmp", Type: "tmpfs", Options: "mode=1777,size=20%", Flags: noDevices},
		mounts.Mount{Path: "/dev/shm", Type: "tmpfs", Options: "mode=1777", Flags: mounts.Inert},
		mounts.Mount{Path: "/dev/pts", Type: "devpts", Options: "mode=600", Flags: unix.MS_NOSUID | unix.MS_NOEXEC},
		mounts.Mount{Path: "/sys/fs/cgroup", Type: "cgroup2", Options: "nsdelegate", Flags: mounts.Inert})
	if err != nil {
		return err
	}
	if err := tune(); err != nil {
		m.log.Warn("cannot change a kernel setting", "error", err)
	}
	// The kernel gathers entropy from timing jitter only for a reader that waits. DHCP's library does not, and on a
	// processor without RDRAND would go without for minutes.
	go rand.Read(make([]byte, 1))
	built, err := strconv.ParseInt(fsutil.Attribute(paths.BuildTime), 10, 64)
	if err != nil {
		return fmt.Errorf("read %s: %w", paths.BuildTime, err)
	}
	if m.drivers, err = devices.Open(m.log); err != nil {
		return err
	}
	// No device asks for this module, and without it there is no /dev/net/tun.
	if err := m.drivers.Load("tun"); err != nil {
		m.log.Warn("cannot load the tun module, so guests will have no network", "error", err)
	}
	m.net, err = hostnet.Start(hostnet.Options{ResolvConf: paths.ResolvConf, BuildTime: time.Unix(built, 0), LoadModule: m.drivers.Load, Log: m.log})
	if err != nil {
		return err
	}
	m.power = power.New(m.log, func() { m.stop(way{reason: "the power button"}) })
	go func() { m.log.Error("stopped loading drivers for new devices", "error", m.drivers.Run(m.power.Add)) }()
	m.console = console.Start(m.view)
	m.handleSignals()
	return nil
}

// tune sets what a distribution's init and udev would.
func tune() error {
	var errs []error
	for link, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		errs = append(errs, os.Symlink("/proc/self/fd"+target, "/dev/"+link))
	}
	for setting, value := range map[string]string{
		"fs/inotify/max_user_instances": "1024",
		"fs/protected_hardlinks":        "1",
		"fs/protected_symlinks":         "1",
		"kernel/hung_task_panic":        "0",
		"kernel/kptr_restrict":          "1",
		"kernel/panic_on_oops":          "1",
		"kernel/pid_max":                "4194304",
		"kernel/softlockup_panic":       "0",
	} {
		errs = append(errs, os.WriteFile("/proc/sys/"+setting, []byte(value), 0))
	}
	// Only the syscall package's call makes Go hand the limit on to children.
	return errors.Join(append(errs, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 20, Max: 1 << 20}))...)
}

// handleSignals takes those that would end a Go program. The kernel sends SIGINT for Ctrl-Alt-Del.
func (m *machine) handleSignals() {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGABRT, unix.SIGPIPE)
	if err := unix.Reboot(unix.LINUX_REBOOT_CMD_CAD_OFF); err != nil {
		m.log.Warn("cannot intercept Ctrl-Alt-Del; it will reboot without a clean shutdown", "error", err)
	}
	go func() {
		for received := range signals {
			if received == unix.SIGINT {
				m.stop(way{reason: "Ctrl-Alt-Del", reboot: true})
			}
		}
	}()
}

// awaitDisks waits for the disks that are plugged in, since any of them may hold the seed.
func (m *machine) awaitDisks(ctx context.Context) error {
	m.board.setState("Loading drivers")
	awaitDrivers(ctx, m.drivers.Settled())
	for start := time.Now(); disk.PendingUSB() && time.Since(start) < usbWait && ctx.Err() == nil; {
		time.Sleep(100 * time.Millisecond)
	}
	m.log.Info("the drivers are loaded", "uptime", uptime())
	return ctx.Err()
}

func awaitDrivers(ctx context.Context, loaded <-chan struct{}) {
	select {
	case <-loaded:
	case <-time.After(driverWait):
	case <-ctx.Done():
	}
}

// uptime is the time since the kernel started, which unlike the clock never jumps.
func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // it fails only for a bad pointer
	return time.Duration(now.Nano()).Round(time.Millisecond)
}
