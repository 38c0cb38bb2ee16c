//go:build linux

// Package restart finds out why the machine's last run ended, if that was not by a shutdown, and keeps the evidence.
package restart

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/durable"
	"github.com/berth/berth/internal/fsutil"
)

const (
	// LogFile has the evidence for the last Record.
	LogFile    = "restart.log"
	recordFile = "restart.json"
	// runningFile is there from the start of a run to its shutdown. Go writes to it if PID 1 crashes.
	runningFile  = "running"
	recordFormat = 1
)

// A Record is about one restart that nobody asked for.
type Record struct {
	Format int `json:"format"`
	// At is when the machine was up again.
	At    time.Time `json:"at"`
	Cause string    `json:"cause"`
}

func (r Record) String() string {
	if r.Cause == "" {
		return ""
	}
	return r.At.UTC().Format("2006-01-02 15:04 UTC, after ") + r.Cause
}

// A Witness keeps its files in Dir, which lasts. Sys is where sysfs is, with pstore mounted in it.
type Witness struct{ Dir, Sys string }

// Begin marks the machine as running until End, and returns the last record, which is empty if there never was one.
func (w Witness) Begin(now time.Time) (last Record, err error) {
	text, errRead := os.ReadFile(filepath.Join(w.Dir, recordFile))
	if errRead == nil && json.Unmarshal(text, &last) == nil && last.Format > recordFormat {
		return Record{}, fmt.Errorf("%s has the format %d, and this Berth reads %d", recordFile, last.Format, recordFormat)
	}
	dumps, _ := filepath.Glob(filepath.Join(w.Sys, "fs/pstore/dmesg-*")) // the pattern is valid
	if cause, evidence := w.examine(dumps); cause != "" {
		last = Record{Format: recordFormat, At: now, Cause: cause}
		text, _ := json.Marshal(last) // nothing in it can fail
		if err := errors.Join(durable.WriteFile(filepath.Join(w.Dir, LogFile), evidence), durable.WriteFile(filepath.Join(w.Dir, recordFile), text)); err != nil {
			return last, fmt.Errorf("keep the cause of the restart: %w", err)
		}
	}
	// The firmware has little room, and some stops booting when that is full.
	for _, dump := range dumps {
		err = errors.Join(err, os.Remove(dump))
	}
	return last, errors.Join(err, w.markRunning())
}

func (w Witness) markRunning() error {
	name := filepath.Join(w.Dir, runningFile)
	if err := durable.WriteFile(name, nil); err != nil {
		return err
	}
	// The end of PID 1 is a kernel panic, which writes no cache out.
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_SYNC, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return debug.SetCrashOutput(file, debug.CrashOptions{})
}

// End records a shutdown, and lets go of Dir.
func (w Witness) End() error {
	err := os.Remove(filepath.Join(w.Dir, runningFile))
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return errors.Join(err, debug.SetCrashOutput(nil, debug.CrashOptions{}))
}

// examine returns no cause after a shutdown.
func (w Witness) examine(dumps []string) (cause string, evidence []byte) {
	crash, errRunning := os.ReadFile(filepath.Join(w.Dir, runningFile))
	kernel := assemble(dumps)
	switch evidence = slices.Concat(crash, kernel); {
	case len(crash) > 0:
		first, _, _ := bytes.Cut(crash, []byte("\n"))
		return fmt.Sprintf("a crash of Berth's init: %.200s", first), evidence
	case len(kernel) > 0:
		return "a kernel panic" + lastPanic(kernel), evidence
	case errRunning != nil:
		return "", nil
	case w.watchdogFired():
		return "a reset by the watchdog", nil
	}
	// Many watchdogs cannot tell that they have fired.
	return "a power cut, a reset or a hang", nil
}

func lastPanic(kernel []byte) string {
	found := regexp.MustCompile(`Kernel panic - not syncing(: .{0,200})`).FindAllSubmatch(kernel, -1)
	if found == nil {
		return ""
	}
	return string(found[len(found)-1][1])
}

func (w Witness) watchdogFired() bool {
	dogs, _ := filepath.Glob(filepath.Join(w.Sys, "class/watchdog/*")) // the pattern is valid
	return slices.ContainsFunc(dogs, func(dog string) bool {
		status, _ := strconv.Atoi(fsutil.Attribute(dog, "bootstatus"))
		return status&unix.WDIOF_CARDRESET != 0
	})
}

// assemble joins the kernel's dumps. Each part starts with a line like "Panic#2 Part1", and the first part has the last lines.
func assemble(files []string) (log []byte) {
	type part struct {
		dump, number int
		text         string
	}
	var parts []part
	for _, file := range files {
		content, _ := os.ReadFile(file) // the others are still worth having
		var p part
		head, text, _ := strings.Cut(string(content), "\n")
		_, numbers, _ := strings.Cut(head, "#")
		if _, err := fmt.Sscanf(numbers, "%d Part%d", &p.dump, &p.number); err == nil {
			p.text = text
			parts = append(parts, p)
		}
	}
	slices.SortStableFunc(parts, func(a, b part) int { return cmp.Or(a.dump-b.dump, b.number-a.number) })
	for _, p := range parts {
		log = append(log, p.text...)
	}
	return log
}
