//go:build linux

package restart_test

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/init/internal/restart"
)

func TestCauseOfEachRestart(t *testing.T) {
	w, now := restart.Witness{Dir: t.TempDir(), Sys: t.TempDir()}, time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
	t.Cleanup(func() { configtest.Must(t, w.End()) })
	boot := func(want string) {
		t.Helper()
		now = now.Add(time.Hour)
		last, err := w.Begin(now)
		if configtest.Must(t, err); last.String() != want {
			t.Errorf("got %q, want %q", last, want)
		}
	}
	boot("")
	configtest.Must(t, w.End())
	boot("")
	boot("2027-01-01 03:00 UTC, after a power cut, a reset or a hang")

	configtest.SaveIn(t, w.Sys, "class/watchdog/watchdog0/bootstatus", "32\n")
	boot("2027-01-01 04:00 UTC, after a reset by the watchdog")
	t.Log("a shutdown leaves the last cause, although some watchdogs restart a machine that has stopped")
	configtest.Must(t, w.End())
	boot("2027-01-01 04:00 UTC, after a reset by the watchdog")

	t.Log("a panic counts even if it came before the data was there")
	configtest.Must(t, w.End())
	configtest.SaveIn(t, w.Sys, "fs/pstore/dmesg-efi_pstore-1", "Panic#1 Part1\n<0>[ 2.0] Kernel panic - not syncing: Fatal exception\n")
	configtest.SaveIn(t, w.Sys, "fs/pstore/dmesg-efi_pstore-2", "Panic#1 Part2\n<4>[ 1.0] Oops\n")
	boot("2027-01-01 06:00 UTC, after a kernel panic: Fatal exception")
	left, _ := filepath.Glob(filepath.Join(w.Sys, "fs/pstore/*"))
	if log := string(configtest.Load(t, filepath.Join(w.Dir, restart.LogFile))); len(left) > 0 || log != "<4>[ 1.0] Oops\n<0>[ 2.0] Kernel panic - not syncing: Fatal exception\n" {
		t.Errorf("the firmware keeps %q, and the log is %q", left, log)
	}

	configtest.SaveIn(t, w.Dir, "running", "fatal error: concurrent map writes\n\ngoroutine 1\n")
	boot("2027-01-01 07:00 UTC, after a crash of Berth's init: fatal error: concurrent map writes")

	configtest.SaveIn(t, w.Dir, "restart.json", `{"format": 2}`)
	_, err := w.Begin(now)
	configtest.WantError(t, err, "has the format 2")
}
