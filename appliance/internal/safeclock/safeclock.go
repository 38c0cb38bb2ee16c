//go:build linux

// Package safeclock is the clock by which things expire. It is the wall clock, except that a jump ahead is believed only once it
// has lasted for a day, so that a time server's mistake deletes nothing.
package safeclock

import (
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/sleep"
)

const (
	// Patience is how long a jump is doubted.
	Patience = 24 * time.Hour
	// tolerance is the largest step that is followed at once.
	tolerance = time.Minute
)

// Clock is safe for concurrent use. A nil one is the wall clock.
type Clock struct {
	// read returns the wall clock and the time since the boot.
	read func() (time.Time, time.Duration)

	mu sync.Mutex
	// boot is when the machine is believed to have booted, and doubtedAt how long after that the wall clock left that belief,
	// by as much as doubted.
	boot               time.Time
	doubtedAt, doubted time.Duration
}

// memory is what a daemon leaves for one that follows it after a crash or an update. It lasts no longer than a boot.
type memory struct {
	BootID string    `json:"bootID"`
	Boot   time.Time `json:"boot"`
}

// New goes on from the belief in a file, if that is of this boot.
func New(file string) *Clock {
	c := &Clock{read: readClocks}
	var last memory
	if text, _ := os.ReadFile(file); json.Unmarshal(text, &last) == nil && last.BootID == bootID() {
		c.boot = last.Boot
	}
	return c
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // the file is usually gone with the boot anyway
	return string(id)
}

func readClocks() (time.Time, time.Duration) {
	var up unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) // every kernel has it
	return time.Now(), time.Duration(up.Nano())
}

// look returns the wall clock, and how far that is ahead of what is believed.
func (c *Clock) look() (wall time.Time, jump time.Duration) {
	if c == nil {
		return time.Now(), 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	wall, up := c.read()
	boot := wall.Add(-up).Round(0)
	// A further jump is doubted for a time of its own.
	if jump = boot.Sub(c.boot); (jump - c.doubted).Abs() > tolerance {
		c.doubtedAt, c.doubted = up, jump
	}
	if c.boot.IsZero() || jump.Abs() <= tolerance || up-c.doubtedAt >= Patience {
		c.boot, c.doubted = boot, 0
		return wall, 0
	}
	return wall, jump
}

// Now returns the earlier of the wall clock and the time that is believed.
func (c *Clock) Now() time.Time {
	wall, jump := c.look()
	if jump <= 0 {
		return wall
	}
	// Add would move the monotonic reading too.
	return wall.Round(0).Add(-jump)
}

// Jump returns how far the wall clock is ahead of what is believed, in whole minutes. It is negative if that is behind.
func (c *Clock) Jump() time.Duration {
	_, jump := c.look()
	return jump.Round(time.Minute)
}

// Keep holds the belief in a file until ctx ends, and calls jumped whenever Jump has changed.
func (c *Clock) Keep(ctx context.Context, file string, log *slog.Logger, jumped func()) {
	var saved time.Time
	var last time.Duration
	for ok := true; ok; ok = sleep.For(ctx, time.Second) {
		if jump := c.Jump(); jump != last {
			log.Warn("the difference between the system clock and the time used for expiry has changed", "jump", jump)
			last = jump
			jumped()
		}
		c.mu.Lock()
		now := memory{Boot: c.boot}
		c.mu.Unlock()
		if now.Boot.Sub(saved).Abs() > time.Second {
			now.BootID = bootID()
			text, _ := json.Marshal(now) // nothing in it can fail
			if renameio.WriteFile(file, text, 0o600) == nil {
				saved = now.Boot
			}
		}
	}
}
