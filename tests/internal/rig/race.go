//go:build linux

package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// raceVariable has a binary that was built with -race write each report at once to a file, race.PID. So a report counts
// also if its process is killed, or nobody looks at its exit code. By default such a binary also sleeps before it exits.
func (h *Host) raceVariable() string {
	return fmt.Sprintf("GORACE=log_path=%q atexit_sleep_ms=0", filepath.Join(h.dir, "race"))
}

// checkRaces fails the test for each of those files.
func (h *Host) checkRaces() {
	reports, err := filepath.Glob(filepath.Join(h.dir, "race.*"))
	Check(h.T, err)
	for _, path := range reports {
		text, err := os.ReadFile(path)
		Check(h.T, err)
		h.T.Errorf("a process reports a data race in %s:\n%s", filepath.Base(path), text)
	}
}

// reportsRace reads a daemon's log for the processes that did not get GORACE: a daemon with an empty environment writes its
// report there, and a confined helper ends with an error, of which the daemon logs the last line.
func reportsRace(log string) bool {
	return strings.Contains(log, "WARNING: DATA RACE") || strings.Contains(log, "data race(s)")
}
