//go:build linux

package qemu

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
)

// These boot sectors are whole guests, so that a real QEMU runs them in a moment.
const (
	halt = "\xf4\xeb\xfd" // hlt; jmp back
	// mov dx, 0x3f8; then mov al, c; out dx, al for each character
	printOK = "\xba\xf8\x03\xb0o\xee\xb0k\xee\xb0\n\xee"
	sayOK   = printOK + halt
	// mov dx, 0x604; mov ax, 0x2000; out dx, ax: ACPI's soft off
	powerOff = "\xba\x04\x06\xb8\x00\x20\xef" + halt
)

// withBootSector returns a site whose operator has named an image that runs code.
func withBootSector(t *testing.T, code string) *site {
	raw, image := filepath.Join(t.TempDir(), "raw"), filepath.Join(t.TempDir(), "image")
	disk := make([]byte, 1<<20)
	copy(disk, code)
	copy(disk[510:], "\x55\xaa")
	must(t, os.WriteFile(raw, disk, 0o600))
	must(t, exec.Command(diskTool, "convert", "-f", "raw", "-O", "qcow2", raw, image).Run())
	content, err := os.ReadFile(image)
	must(t, err)
	s := newSite(t)
	s.Settings.ImageURL, s.Settings.ImageSHA256 = publish(t, content)
	return s
}

func publish(t *testing.T, content []byte) (url, sum string) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(content) }))
	t.Cleanup(server.Close)
	return server.URL, fmt.Sprintf("%X", sha256.Sum256(content))
}

func small(id string) Spec { return Spec{ID: id, CPUs: 1, Memory: MinMemory, Disk: 50 << 30} }

func (d daemon) booted(t *testing.T, id string) (pid int) {
	eventually(t, "the boot of "+id, func() bool { return strings.Contains(d.console(id), "ok\n") })
	pids, err := d.find(id).group.Processes()
	if err != nil || len(pids) != 1 {
		t.Fatalf("guest %s has the processes %v (%v)", id, pids, err)
	}
	return pids[0]
}

func (s *site) leftovers(t *testing.T) (left []string) {
	dirs, _ := filepath.Glob(filepath.Join(s.Dir, "guests", "*", "*"))
	groups, errGroups := s.group().Children()
	links, errLinks := net.Interfaces()
	must(t, errors.Join(errGroups, errLinks))
	for _, link := range links {
		if strings.Contains(link.Name, s.Appliance) {
			left = append(left, link.Name)
		}
	}
	return append(append(left, dirs...), groups...)
}

func TestRacingStartsGiveOneConfinedGuest(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, sayOK)
	d := s.configured(t)
	var racing sync.WaitGroup
	for _, id := range []string{"a", "a", "a", "a", "tasks"} {
		racing.Go(func() {
			if err := d.Start(t.Context(), small(id)); err != nil {
				t.Error(err)
			}
		})
	}
	racing.Wait()
	if list := d.List(); len(list) != 2 || list[0].ID != "a" || list[0].Disk != 50<<30 {
		t.Fatalf("the guests are %+v", list)
	}
	if d.find("a").user() == d.find("tasks").user() {
		t.Error("two guests have one user")
	}

	pid := d.booted(t, "a")
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	must(t, err)
	for _, want := range []string{fmt.Sprint("Uid:\t", d.find("a").user()), "CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"} {
		if !strings.Contains(string(status), want) {
			t.Errorf("QEMU lacks %q:\n%s", want, status)
		}
	}
	for _, path := range []string{d.find("a").file(recordFile), kvmPath} {
		if _, err := os.Lstat(fmt.Sprintf("/proc/%d/root%s", pid, path)); err == nil {
			t.Errorf("QEMU sees %s", path)
		}
	}

	must(t, errors.Join(d.Destroy("a"), d.Destroy("a"), d.Destroy("tasks")))
	if left := s.leftovers(t); left != nil || d.List() != nil || unix.Kill(pid, 0) == nil {
		t.Errorf("after Destroy there is %v, %v, and perhaps process %d", left, d.List(), pid)
	}
}

func TestGuestOutlivesACrash(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, sayOK)
	s.crash(t, small("a"))
	d := s.configured(t)
	pid := d.booted(t, "a")
	must(t, d.Start(t.Context(), small("a")))
	if status, _ := d.Get("a"); status.End != nil || d.booted(t, "a") != pid {
		t.Fatalf("the adopted guest is %+v", status)
	}

	for range maxFailures - 1 {
		must(t, unix.Kill(d.booted(t, "a"), unix.SIGKILL))
		d.await(t, "a", stopped)
		must(t, d.Revive(t.Context(), "a"))
	}
	must(t, unix.Kill(d.booted(t, "a"), unix.SIGKILL))
	if end := d.await(t, "a", ended).End; end.Reason != Exited || !strings.Contains(end.Detail, "killed") || !d.hasDisk("a") {
		t.Errorf("the end is %+v, and the disk is kept: %t", end, d.hasDisk("a"))
	}
	must(t, errors.Join(d.Start(t.Context(), small("a")), d.Revive(t.Context(), "a")))
	if s.group().Populated() || !strings.HasPrefix(d.console("a"), "ok\n") {
		t.Errorf("an ended guest was started again, or lost its output: %q", d.console("a"))
	}
}

func TestEnds(t *testing.T) {
	t.Parallel()
	expect := func(t *testing.T, d daemon, want Reason) {
		if end := d.await(t, "a", ended).End; end.Reason != want {
			t.Errorf("the end is %+v, want %s", end, want)
		}
	}
	t.Run("poweroff", func(t *testing.T) {
		d := withBootSector(t, powerOff).configured(t)
		must(t, d.Start(t.Context(), small("a")))
		expect(t, d, PoweredOff)
	})
	t.Run("poweroff with no daemon", func(t *testing.T) {
		s := withBootSector(t, powerOff)
		s.crash(t, small("a"))
		eventually(t, "the poweroff", func() bool { return !s.group().Populated() })
		expect(t, s.open(t), PoweredOff)
	})
	t.Run("out of memory", func(t *testing.T) {
		s := withBootSector(t, sayOK)
		must(t, s.group().Limit(process.Limits{Memory: 8 << 20, CPUs: 2, Processes: 512}))
		d := s.configured(t)
		must(t, d.Start(t.Context(), small("a")))
		for range maxFailures - 1 {
			d.await(t, "a", stopped)
			must(t, d.Revive(t.Context(), "a"))
		}
		expect(t, d, OutOfMemory)
	})
}

func TestUnfinishedStartIsForgotten(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, sayOK)
	before := s.configured(t)
	g, err := before.reserve("a")
	must(t, err)
	_, err = g.prepare(t.Context(), *before.machine.Load(), small("a"))
	must(t, err)
	must(t, os.Mkdir(filepath.Join(before.options.Dir, "b"), 0o700))

	d := s.configured(t)
	if left := s.leftovers(t); left != nil || d.find("b") != nil {
		t.Fatalf("left: %v", left)
	}
	must(t, d.Start(t.Context(), small("a")))
	d.booted(t, "a")
}

func TestSerialOutputIsBounded(t *testing.T) {
	t.Parallel()
	d := withBootSector(t, sayOK).configured(t)
	must(t, d.Start(t.Context(), small("a")))
	d.booted(t, "a")
	path := d.find("a").file(consoleFile)
	must(t, os.Truncate(path, 11<<20))
	eventually(t, "the rotation", func() bool {
		info, err := os.Stat(path)
		return err == nil && info.Size() == 0
	})
}

func TestNewerRecordIsRefusedUntouched(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	path := filepath.Join(s.Dir, "guests", "a", recordFile)
	must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(`{"format": 3, "subnet": "x"}`), 0o600)))
	options, err := s.options()
	must(t, err)
	defer options.Fabric.Close()
	if _, err := Open(options); err == nil || !strings.Contains(err.Error(), "newer Berth") || len(s.leftovers(t)) != 1 {
		t.Errorf("Open: %v, and %v is left", err, s.leftovers(t))
	}
}

func TestBadSpecsLeaveNothing(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, sayOK)
	d := s.configured(t)
	for name, spoil := range map[string]func(*Spec){
		"path as id":    func(s *Spec) { s.ID = "../a" },
		"probe's id":    func(s *Spec) { s.ID = probeID },
		"no CPU":        func(s *Spec) { s.CPUs = 0 },
		"little memory": func(s *Spec) { s.Memory = 1 << 20 },
		"huge disk":     func(s *Spec) { s.Disk = MaxDisk + 1 },
		"long data":     func(s *Spec) { s.UserData = make([]byte, MaxUserData+1) },
		"relative file": func(s *Spec) { s.Files = []File{{Path: "etc/passwd"}} },
	} {
		spec := small("a")
		spoil(&spec)
		if err := d.Start(t.Context(), spec); !errors.Is(err, ErrInvalid) || s.leftovers(t) != nil {
			t.Errorf("%s: %v, and %v is left", name, err, s.leftovers(t))
		}
	}
}

func TestSubnetsRunOutAndComeBack(t *testing.T) {
	t.Parallel()
	d := newSite(t).open(t)
	for _, id := range []string{"a", "b", "c"} {
		_, err := d.reserve(id)
		must(t, err)
	}
	if _, err := d.reserve("e"); err == nil || !strings.Contains(err.Error(), "room for 3 guests") {
		t.Fatalf("a fourth guest in a /23: %v", err)
	}
	must(t, d.Destroy("b"))
	_, err := d.reserve("e")
	must(t, err)
}

func TestConfigureNamesTheCause(t *testing.T) {
	t.Parallel()
	url, sum := publish(t, []byte("a raw disk, or a web page"))
	d := newSite(t).open(t)
	for want, settings := range map[string]Settings{
		"make guest":       {},
		"64 hexadecimal":   {ImageURL: url, ImageSHA256: "../guest"},
		"correct the URL":  {ImageURL: url, ImageSHA256: strings.Repeat("0", 64)},
		"not a qcow2 file": {ImageURL: url, ImageSHA256: sum},
	} {
		if _, err := d.Configure(t.Context(), settings); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if err := d.Start(t.Context(), small("a")); err == nil {
		t.Error("a guest started without an image")
	}
}

// A guest that never takes an address fails the probe on any host, with KVM or without.
func TestFailedProbeGivesEmulation(t *testing.T) {
	t.Parallel()
	s := withBootSector(t, powerOff)
	s.Settings.Accelerator = ""
	d := s.open(t)
	if got, err := d.Configure(t.Context(), s.Settings); got.Accelerator != TCG || got.NoKVM == "" || err != nil || s.leftovers(t) != nil {
		t.Fatalf("got %q and %v, and %v is left", got, err, s.leftovers(t))
	}
	if known, err := KnownAcceleration(d.options.Cache); known.NoKVM == "" || err != nil {
		t.Errorf("without a daemon, it is %+v (%v)", known, err)
	}
	// No guest can start now, so the answer is from memory.
	must(t, d.Close())
	if got, err := d.Configure(t.Context(), s.Settings); got.Accelerator != TCG || err != nil {
		t.Errorf("the second time: %q and %v", got, err)
	}
}
