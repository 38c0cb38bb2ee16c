//go:build linux

package boot

import (
	"context"
	"os"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/init/internal/firstboot"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/supervise"
)

const (
	// clockWait is how long the first certificates wait for the right time.
	clockWait   = 15 * time.Second
	daemonGrace = 2 * time.Minute
)

func (m *machine) startDaemon(ctx context.Context, seed *firstboot.Data) error {
	if err := firstboot.HandOver(paths.Machine, paths.Config, seed); err != nil {
		// On a full disk, or with a seed that does not fit it, the configuration from before keeps the clusters running.
		if _, missing := os.Stat(paths.Config); missing != nil {
			return err
		}
		m.report(topicSeed, sentence(err))
	}
	if _, err := os.Stat(paths.AdminKubeconfig); err != nil {
		m.board.setState("Waiting for the time")
		wait, cancel := context.WithTimeout(ctx, clockWait)
		_ = m.net.WaitClock(wait) // the console says so, and the clock has its floor
		cancel()
	}
	// A bidder that started before there is a /dev/kvm would emulate its guests.
	if awaitDrivers(ctx, m.drivers.Complete()); ctx.Err() != nil {
		return ctx.Err()
	}
	m.board.setState("Starting the daemon")
	m.shareProblems()
	m.daemon.Store(supervise.Start(supervise.Options{
		Reaper: m.reaper, Args: func() []string { return daemonArgs(paths.Config) }, Env: environment(),
		LogFile: paths.DaemonLog, Grace: daemonGrace, Log: m.log.With("program", "berth serve"),
	}))
	go m.watchDaemon(ctx)
	return nil
}

// daemonArgs opens the control API to the network, since nobody works on this machine itself.
func daemonArgs(file string) []string {
	if cfg, err := config.Load(file); err == nil && cfg.Listen != "" {
		return []string{paths.Berth, "serve"}
	}
	return []string{paths.Berth, "serve", "--listen", ":7443"}
}
