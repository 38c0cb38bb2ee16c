//go:build linux

package boot

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/supervise"
	"github.com/berth/berth/internal/durable"
)

const (
	// clockWait is how long the first certificates wait for the right time.
	clockWait   = 15 * time.Second
	daemonGrace = 2 * time.Minute
)

func (m *machine) startDaemon(ctx context.Context, cfg *config.Config) error {
	if err := handOver(cfg, paths.Config, paths.Handed); err != nil {
		// On a full disk, the configuration from before keeps the clusters running.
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
	m.mu.Lock()
	defer m.mu.Unlock()
	m.daemon = supervise.Start(supervise.Options{
		Reaper: m.reaper, Args: func() []string { return daemonArgs(paths.Config) }, Env: environment(),
		LogFile: paths.DaemonLog, Grace: daemonGrace, Log: m.log.With("program", "berth serve"),
	})
	go m.watchDaemon(ctx)
	return nil
}

// service returns nil until the daemon is started.
func (m *machine) service() *supervise.Service {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.daemon
}

// handOver writes the daemon's configuration only if the seed's has changed, so that `config apply` outlasts a reboot.
// The record of that is written last: after a power cut in between, the next boot writes both again.
func handOver(cfg *config.Config, file, record string) error {
	text, err := json.MarshalIndent(cfg, "", "  ")
	if err != nil {
		return err
	}
	sum := fmt.Appendf(nil, "%x\n", sha256.Sum256(text))
	handed, _ := os.ReadFile(record)
	if _, err := os.Stat(file); err == nil && bytes.Equal(handed, sum) {
		return nil
	}
	if err = os.MkdirAll(filepath.Dir(file), 0o700); err == nil {
		err = durable.WriteFile(file, text)
	}
	if err == nil {
		err = durable.WriteFile(record, sum)
	}
	if err != nil {
		return fmt.Errorf("hand the configuration to the daemon: %w", err)
	}
	return nil
}

// daemonArgs opens the control API to the network, since nobody works on this machine itself.
func daemonArgs(file string) []string {
	if cfg, err := config.Load(file); err == nil && cfg.Listen != "" {
		return []string{paths.Berth, "serve"}
	}
	return []string{paths.Berth, "serve", "--listen", ":7443"}
}
