//go:build linux

package boot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/init/internal/firstboot"
	"github.com/berth/berth/init/internal/hostnet"
	"github.com/berth/berth/init/internal/mounts"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/internal/sleep"
)

const (
	defaultHostname = "berth"
	waitingForSeed  = "Waiting for a seed"
	// fetchTime is how long a seed's server gets before the last good configuration is used.
	fetchTime = time.Minute
	// A machine that is not configured looks for a seed again after these pauses.
	missingSeedPause = 2 * time.Second
	brokenSeedPause  = 15 * time.Second
)

// configure applies the seed, or else the last good configuration. With neither it waits for a seed and writes to no
// disk: only a configuration can say where the data belongs.
func (m *machine) configure(ctx context.Context) (firstboot.Outcome, error) {
	trusted, err := m.trusted()
	if err != nil {
		return firstboot.Outcome{}, err
	}
	m.board.setState("Reading the seed")
	networkUp := false
	online := func(ctx context.Context, network *netconfig.Config) error {
		networkUp = true
		// The host name and the time servers stay as they were until the new ones are known.
		cfg := config.Default()
		if last, err := firstboot.LastGood(paths.Machine); err == nil {
			cfg.Hostname, cfg.FQDN, cfg.NTP = last.Config.Hostname, last.Config.FQDN, last.Config.NTP
		}
		m.apply(firstboot.Data{Config: cfg, Network: network})
		return m.net.WaitOnline(ctx)
	}
	for {
		var outcome firstboot.Outcome
		err := m.safely(func() error { return m.readSeed(ctx, online, trusted, &outcome.Data) })
		if ctx.Err() != nil {
			return outcome, ctx.Err()
		}
		if err != nil {
			outcome = firstboot.Settle(paths.Machine, nil, err)
		}
		m.report(topicSeed, outcome.Problem)
		if _, none := firstboot.LastGood(paths.Machine); err == nil || none == nil {
			m.apply(outcome.Data)
			if !ptr.Deref(outcome.Config.Watchdog, true) {
				m.power.DisarmHardware()
			}
			m.board.update(func(f *facts) { f.seed, f.warnings = outcome.Source, outcome.Warnings })
			for _, warning := range outcome.Warnings {
				m.log.Warn("Berth ignores a part of the seed", "warning", warning)
			}
			m.log.Info("the machine is configured", "source", outcome.Source, "uptime", uptime())
			return outcome, firstboot.WriteFiles(paths.Files, outcome.Files)
		}

		m.board.setState(waitingForSeed)
		if !networkUp {
			networkUp = true
			m.apply(outcome.Data)
		}
		pause := brokenSeedPause
		if errors.Is(err, firstboot.ErrNoSeed) {
			pause = missingSeedPause
		}
		if !sleep.For(ctx, pause) {
			return outcome, ctx.Err()
		}
	}
}

func (m *machine) readSeed(ctx context.Context, online firstboot.Online, trusted, into *firstboot.Data) error {
	seed, err := firstboot.Find(firstboot.Host{BootDisk: filepath.Base(m.store.System)})
	if err != nil {
		return err
	}
	seed.Trusted = trusted
	ctx, cancel := context.WithTimeout(ctx, fetchTime)
	defer cancel()
	data, err := seed.Read(ctx, online)
	if err != nil {
		return err
	}
	m.seed, *into = seed, *data
	return nil
}

func (m *machine) seedDevice() string {
	if m.seed == nil {
		return ""
	}
	return m.seed.Device
}

// apply sets the host's name, network and time servers.
func (m *machine) apply(data firstboot.Data) {
	name := cmp.Or(data.Config.Hostname, defaultHostname)
	if err := unix.Sethostname([]byte(name)); err != nil {
		m.log.Warn("cannot set the host name", "error", err)
	}
	m.board.update(func(f *facts) { f.hostname, f.ntpOff = name, data.Config.NTP.Off() })
	m.net.Configure(hostnet.Settings{Hostname: name, Network: data.Network, NTP: data.Config.NTP})
}

// furnish fills /var. Without a data partition that is in memory, so that the operator can still log in and look.
func (m *machine) furnish(outcome firstboot.Outcome) error {
	if m.store.Mounted() {
		m.board.update(func(f *facts) {
			if f.dataDevice = m.store.Device(); m.store.Encrypted() {
				f.dataDevice += " (encrypted)"
			}
		})
		m.remindOfRecoveryKey()
	} else if err := mounts.Make(mounts.Mount{Path: paths.Data, Type: "tmpfs", Options: "mode=755,size=20%", Flags: mounts.Inert}); err != nil {
		return err
	}
	for _, dir := range []string{paths.Machine, paths.Logs} {
		if err := errors.Join(os.MkdirAll(filepath.Dir(dir), 0o755), os.MkdirAll(dir, 0o700)); err != nil {
			return fmt.Errorf("prepare the data partition: %w", err)
		}
	}
	if err := errors.Join(m.book.Attach(paths.InitLog), m.net.KeepClock(paths.Clock)); err != nil {
		m.log.Warn("cannot save the log or the time on the data partition", "error", err)
	}
	if m.store.Mounted() {
		m.recallRestart()
	}
	if m.seed != nil {
		m.report(topicSeed, firstboot.Settle(paths.Machine, &outcome.Data, nil).Problem)
	}
	return nil
}
