//go:build linux

package qemu

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
)

const (
	// After "ok", it prints a dot at each timer interrupt, and turns itself off when the power button is pressed.
	ticking = "\xba\x02\x06\xb8\x00\x01\xef" + // mov dx, 0x602; mov ax, 0x100; out dx, ax: enable the button
		printOK +
		"\xfb\xf4\xba\xf8\x03\xb0.\xee" + // sti; hlt; mov dx, 0x3f8; mov al, '.'; out dx, al
		"\xba\x00\x06\xed\xf6\xc4\x01\x74\xef" + // mov dx, 0x600; in ax, dx; test ah, 1; jz to the sti
		powerOff
)

// boots waits until a guest prints another dot, and returns how often it has booted.
func (d daemon) boots(t *testing.T, id string) int {
	t.Helper()
	seen := len(d.console(id))
	eventually(t, "a sign of life from "+id, func() bool { return strings.Contains(d.console(id)[seen:], ".") })
	return strings.Count(d.console(id), "ok\n")
}

// revived opens the site as the next daemon would, without any Configure, and starts guest a again.
func (s *site) revived(t *testing.T) daemon {
	t.Helper()
	d := s.open(t)
	if status, _ := d.Get("a"); status.State != Stopped || status.End != nil {
		t.Fatalf("the guest is %s, with the end %+v", status.State, status.End)
	}
	must(t, d.Revive(t.Context(), "a"))
	return d
}

func (s *site) running(t *testing.T) daemon {
	d := s.configured(t)
	must(t, d.Start(t.Context(), small("a")))
	d.boots(t, "a")
	return d
}

func TestStoppedGuestContinuesAfterAnUpdate(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, ticking)
	before := s.running(t)
	must(t, before.Close())
	if s.group().Populated() {
		t.Fatal("QEMU outlives Close")
	}
	must(t, os.RemoveAll(s.Cache)) // an update replaces the image
	s.Range = netip.MustParsePrefix("10.100.0.0/22")

	d := s.revived(t)
	if boots := d.boots(t, "a"); boots != 1 {
		t.Errorf("the guest has booted %d times, want it to continue", boots)
	}
	// The saved memory is older than the disk by now, and must not be loaded again.
	must(t, unix.Kill(d.booted(t, "a"), unix.SIGKILL))
	d.await(t, "a", stopped)
	must(t, d.Revive(t.Context(), "a"))
	if boots := d.boots(t, "a"); boots != 2 {
		t.Errorf("after QEMU was killed the guest has booted %d times, want 2", boots)
	}
}

func TestGuestThatIsNotSavedIsShutDownAndBootsAgain(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, ticking)
	before := s.running(t)
	before.saveTime = 0
	must(t, before.Close())
	if last := process.LastLine(before.find("a").file(logFile)); !strings.Contains(last, poweroffEvent) {
		t.Errorf("the guest did not turn itself off: %q", last)
	}
	d := s.revived(t)
	d.boots(t, "a")

	// The shutdown is forgotten: a failure is not taken for a poweroff, and a poweroff is the guest's own again.
	must(t, unix.Kill(d.booted(t, "a"), unix.SIGKILL))
	d.await(t, "a", stopped)
	must(t, d.Revive(t.Context(), "a"))
	if boots := d.boots(t, "a"); boots != 3 {
		t.Errorf("the guest has booted %d times, want 3", boots)
	}
	must(t, d.find("a").vm.shutDown(t.Context()))
	if end := d.await(t, "a", ended).End; end.Reason != PoweredOff || d.hasDisk("a") {
		t.Errorf("the end is %+v, and the disk is kept: %t", end, d.hasDisk("a"))
	}
}

func TestGuestBootsAgain(t *testing.T) {
	t.Parallel()
	for name, interrupt := range map[string]func(*testing.T, *site){
		"after a power cut": func(t *testing.T, s *site) {
			s.crash(t, small("a"))
			must(t, s.group().Remove())
		},
		"though it was neither saved nor shut down": func(t *testing.T, s *site) {
			d := s.running(t)
			d.stopTime = 0
			must(t, d.Close())
		},
		"though its saved memory is damaged": func(t *testing.T, s *site) {
			d := s.running(t)
			must(t, errors.Join(d.Close(), os.Truncate(d.find("a").file(memoryFile), 100<<10)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := withBootSector(t, ticking)
			interrupt(t, s)
			console := filepath.Join(s.Dir, "guests", "a", consoleFile)
			must(t, os.Truncate(console, 0))
			if boots := s.revived(t).boots(t, "a"); boots != 1 {
				t.Errorf("the guest has booted %d more times", boots)
			}
		})
	}
}

func TestDaemonDiesDuringAStop(t *testing.T) {
	t.Parallel()
	for _, step := range []moment{afterPause, afterSave} {
		t.Run(string(step), func(t *testing.T) {
			s := withBootSector(t, ticking)
			s.CrashAt = step
			s.crash(t, small("a"))
			d := s.open(t)
			must(t, d.Revive(t.Context(), "a"))
			if boots := d.boots(t, "a"); boots != 1 || d.find("a").memory().exists() {
				t.Errorf("the guest has booted %d times, or runs beside saved memory", boots)
			}
		})
	}
}

func TestGuestThatCannotReturnKeepsItsDisk(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, ticking)
	before := s.running(t)
	must(t, errors.Join(before.Close(), os.Remove(before.bases.path(before.find("a").snapshot().Image))))
	d := s.revived(t)
	if status, _ := d.Get("a"); status.End == nil || !strings.Contains(status.End.Detail, "is missing") {
		t.Fatalf("the end is %+v", status.End)
	}
	until := time.Now().Add(time.Hour)
	must(t, errors.Join(d.Keep("a", until), d.Close()))

	d = s.open(t)
	if must(t, d.Sweep(until)); !d.hasDisk("a") {
		t.Fatal("the disk is gone before its time")
	}
	must(t, errors.Join(d.Sweep(until.Add(time.Second)), d.Sweep(until.Add(time.Second))))
	if left, _ := filepath.Glob(filepath.Join(d.options.Dir, "[ab]*")); left != nil {
		t.Errorf("these are left after the contract: %v", left)
	}
}

func TestAnotherAddressAfterABootEndsTheGuest(t *testing.T) {
	t.Parallel()
	key := "iroh://endpoint" + strings.Repeat("a", 52)
	s := withBootSector(t, ticking)
	d := s.running(t)
	reboot := func() {
		must(t, unix.Kill(d.booted(t, "a"), unix.SIGKILL))
		d.await(t, "a", stopped)
		must(t, d.Revive(t.Context(), "a"))
	}
	report := func(address string) {
		g := d.find("a")
		request := httptest.NewRequest(http.MethodPost, "/v1/address", strings.NewReader(address))
		request.Header.Set("Authorization", "Bearer "+g.snapshot().Secret)
		g.endpoint(nil).ServeHTTP(httptest.NewRecorder(), request)
	}
	report(key + "relay")
	reboot()
	report(key + "anotherrelay")
	if r := d.find("a").snapshot(); r.Rebooted || r.Status.End != nil {
		t.Fatalf("with the same key, the guest is %+v", r)
	}
	reboot()
	report(strings.Replace(key, "aaa", "abc", 1) + "relay")
	if end := d.await(t, "a", ended).End; end.Reason != HostReboot || !d.hasDisk("a") {
		t.Errorf("the end is %+v, and the disk is kept: %t", end, d.hasDisk("a"))
	}
}

// startAsFormat1 does what the first release did: it starts a QEMU without a monitor on the cache's image, and keeps no base files.
func startAsFormat1(h *Host, spec Spec) error {
	m := *h.machine.Load()
	g, err := h.reserve(spec.ID)
	if err != nil {
		return err
	}
	kept, err := g.prepare(context.Background(), m, spec)
	if err != nil {
		return err
	}
	subnet := g.snapshot().Subnet
	record := fmt.Appendf(nil, `{"format": 1, "status": {"id": %q, "cpus": 1, "memory": %d, "startedAt": "2026-01-01T00:00:00Z"}, "subnet": %d, "boot": %q, "secret": "s"}`,
		spec.ID, spec.Memory, subnet, h.boot)
	network, err := h.options.Fabric.AttachGuest(subnet, g.user())
	err = errors.Join(err, g.handOver(), os.Remove(kept.image), os.Remove(kept.program), os.WriteFile(g.file(recordFile), record, 0o600),
		g.group.Limit(process.Limits{Memory: 1 << 30, CPUs: 1, Processes: 256}))
	if err != nil {
		return err
	}
	args := m.args(1, spec.Memory, "unsafe")
	monitor := slices.Index(args, "-mon")
	_, err = process.Start(process.Spec{
		Args: slices.Delete(args, monitor-2, monitor+2), User: g.user(), Hostname: "guest", Group: g.group, Network: network.Namespace(),
		Devices: m.devices(), Log: g.file(logFile), Mounts: g.mounts(m),
	})
	return err
}

func TestGuestOfTheFirstReleaseIsAdoptedAndKept(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, ticking)
	s.CrashAt = afterFormat1Start
	s.crash(t, small("a"))
	images, err := filepath.Glob(filepath.Join(s.Cache, "guest", "*.qcow2"))
	must(t, err)
	image, err := os.ReadFile(images[0])
	must(t, errors.Join(err, os.Remove(images[0]), os.WriteFile(images[0], []byte("the next release's image"), 0o644)))

	before := s.open(t)
	before.boots(t, "a")
	if kept, err := os.ReadFile(before.bases.path(before.find("a").snapshot().Image)); !bytes.Equal(kept, image) {
		t.Errorf("the guest's own image was not kept (%v)", err)
	}
	must(t, before.Close())
	if boots := s.revived(t).boots(t, "a"); boots != 2 {
		t.Errorf("the guest has booted %d times, want 2", boots)
	}
}
