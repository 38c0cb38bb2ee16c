//go:build linux

package safeclock

import (
	"context"
	"log/slog"
	"path/filepath"
	"testing"
	"time"
)

const decade = 3650 * 24 * time.Hour

func TestJumps(t *testing.T) {
	boot := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	var up, off time.Duration
	c := &Clock{read: func() (time.Time, time.Duration) { return boot.Add(up + off), up }}
	for _, step := range []struct {
		name                    string
		passes, off, want, jump time.Duration
	}{
		{"the first reading is believed", time.Hour, 0, 0, 0},
		{"a jump ahead is not", time.Hour, decade, 0, decade},
		{"nor is it later that day", Patience - time.Second, decade, 0, decade},
		{"the way back is no jump", time.Hour, 0, 0, 0},
		{"a jump back only delays", time.Hour, -decade, -decade, -decade},
		{"and the way back from it is no jump either", time.Hour, 0, 0, 0},
		{"a small step is followed", time.Hour, tolerance, tolerance, 0},
		{"a step back", time.Hour, -time.Hour, -time.Hour, -time.Hour - tolerance},
		{"lends a later jump none of its time", Patience, decade, tolerance, decade - tolerance},
		{"a correction is doubted", time.Hour, time.Hour, tolerance, time.Hour - tolerance},
		{"until it has lasted", Patience, time.Hour, time.Hour, 0},
	} {
		up, off = up+step.passes, step.off
		if got := c.Now().Sub(boot) - up; got != step.want || c.Jump() != step.jump {
			t.Errorf("%s: the time is off by %s with a jump of %s, want %s and %s", step.name, got, c.Jump(), step.want, step.jump)
		}
	}
}

func TestNextDaemonKeepsTheBelief(t *testing.T) {
	file := filepath.Join(t.TempDir(), "clock")
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	New(file).Keep(ended, file, slog.New(slog.DiscardHandler), func() { t.Error("a steady clock has jumped") })
	next := New(file)
	next.read = func() (time.Time, time.Duration) {
		wall, up := readClocks()
		return wall.Add(decade), up
	}
	if next.Jump() != decade {
		t.Errorf("the jump is %s", next.Jump())
	}
}
