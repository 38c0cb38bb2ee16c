//go:build linux

package supervise

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/init/internal/reaper"
)

// start supervises a script, and returns a function that counts a word in its log.
func start(t *testing.T, grace time.Duration, script string) (*Service, func(string) int) {
	r := reaper.New()
	t.Cleanup(r.Close)
	log := filepath.Join(t.TempDir(), "log")
	s := Start(Options{
		Reaper: r, Args: func() []string { return []string{"/bin/sh", "-c", script} },
		LogFile: log, Grace: grace, Log: slog.New(slog.DiscardHandler),
	})
	t.Cleanup(s.Stop)
	return s, func(word string) int {
		text, _ := os.ReadFile(log)
		return strings.Count(string(text), word)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("gave up waiting for", what)
		}
	}
}

func TestFailuresBackOff(t *testing.T) {
	began := time.Now()
	s, count := start(t, time.Minute, "echo the disk is full; exit 3")
	await(t, "four runs", func() bool { return count("full") >= 4 })
	// The three pauses double, less their jitter. A slow machine only makes them longer.
	if took, least := time.Since(began), 7*firstPause*8/10; took < least {
		t.Errorf("four runs took %v, want at least %v", took, least)
	}
	if got, want := s.Status().Failure, "it ended with code 3: the disk is full"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestRestartAndStop(t *testing.T) {
	s, count := start(t, time.Minute, "trap 'echo tidied; exit' TERM; echo up; while sleep 0.02; do :; done")
	await(t, "the first run", func() bool { return count("up") == 1 })
	s.Restart(false)
	await(t, "the second run", func() bool { return count("up") == 2 })
	if failure := s.Status().Failure; failure != "" {
		t.Errorf("a restart counts as the failure %q", failure)
	}
	s.Restart(true)
	await(t, "the third run", func() bool { return count("up") == 3 })
	s.Stop()
	if got := count("tidied"); got != 2 {
		t.Errorf("%d runs tidied up, want all but the killed one", got)
	}
}

func TestStopKillsAfterTheGrace(t *testing.T) {
	s, count := start(t, 500*time.Millisecond, "trap '' TERM; echo up; exec sleep 600")
	await(t, "the run", func() bool { return count("up") == 1 && s.Status().PID != 0 })
	pid := s.Status().PID
	s.Stop()
	await(t, "its end", func() bool { return syscall.Kill(pid, 0) != nil })
}
