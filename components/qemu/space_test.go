//go:build linux

package qemu

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// writing prints "ok", and then fills its disk with 32 KiB at each timer interrupt. It prints a dot for each write, or E if that fails.
const writing = "\x31\xc0\x8e\xd8\xeb\x10" + // xor ax, ax; mov ds, ax; jmp over the packet
	"\x10\x00\x40\x00\x00\x7c\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00" + // at 0x7c06: 64 sectors from 0:0x7c00 to sector 2048
	printOK +
	"\xfb\xf4\xbe\x06\x7c\xb8\x00\x43\xb2\x80\xcd\x13" + // sti; hlt; mov si, 0x7c06; mov ax, 0x4300; mov dl, 0x80; int 0x13
	"\xb0.\x73\x02\xb0E\xba\xf8\x03\xee" + // mov al, '.'; jnc +2; mov al, 'E'; mov dx, 0x3f8; out dx, al
	"\x66\x83\x06\x0e\x7c\x40\xeb\xe2" // add dword [0x7c0e], 64; jmp to the sti

// leaveFree fills a directory's file system until that much is free.
func leaveFree(t *testing.T, dir string, size int64) {
	path := filepath.Join(dir, "other")
	must(t, os.RemoveAll(path))
	file, err := os.Create(path)
	must(t, err)
	defer file.Close()
	// A guest takes some of it meanwhile. A failed allocation is undone as a whole, so each is small.
	for taken := int64(0); ; {
		free, _, err := hostDisk(dir).space()
		if must(t, err); free <= size {
			return
		}
		if more := min(free-size, 1<<20); unix.Fallocate(int(file.Fd()), 0, taken, more) == nil {
			taken += more
		}
	}
}

func TestNearlyFullDiskPausesTheGuestsThatWrite(t *testing.T) {
	s := withBootSector(t, writing)
	must(t, unix.Mount("tmpfs", s.Dir, "tmpfs", 0, "size=300m"))
	t.Cleanup(func() { must(t, unix.Unmount(s.Dir, unix.MNT_DETACH)) })
	d := s.running(t)
	_, err := d.Configure(t.Context(), withBootSector(t, sayOK).Settings)
	must(t, errors.Join(err, d.Start(t.Context(), small("idle")), d.CheckSpace()))
	d.booted(t, "idle")

	// With nothing free, a write fails before the guard has looked.
	for _, free := range []int64{25 << 20, 0} {
		leaveFree(t, s.Dir, free)
		if err := d.CheckSpace(); err == nil || !strings.Contains(err.Error(), "needs 60") {
			t.Errorf("on a full disk: %v", err)
		}
		d.await(t, "a", func(s Status) bool { return s.State == Paused })
		if idle, _ := d.Get("idle"); idle.State != Running {
			t.Errorf("the guest that does not write is %s", idle.State)
		}
		leaveFree(t, s.Dir, 100<<20)
		d.await(t, "a", func(s Status) bool { return s.State == Running })
		if boots := d.boots(t, "a"); boots != 1 || strings.Contains(d.console("a"), "E") {
			t.Errorf("with %d bytes free, the guest booted again or saw a write fail: %q", free, d.console("a"))
		}
	}
}

func TestWritesLeaveNoDirtyPagesAndFlushesReachTheDisk(t *testing.T) {
	d := withBootSector(t, writing).running(t)
	g := d.find("a")
	eventually(t, "some writes", func() bool { return allocated(g.file(diskFile)) > 1<<20 })
	must(t, g.vm.pause())
	disk, err := os.Open(g.file(diskFile))
	must(t, err)
	defer disk.Close()
	var pages unix.Cachestat_t
	must(t, unix.Cachestat(uint(disk.Fd()), &unix.CachestatRange{}, &pages, 0))
	if pages.Dirty > 0 {
		t.Errorf("%d pages of the disk are dirty, and count against the guest's cgroup", pages.Dirty)
	}
	args, err := os.ReadFile("/proc/" + strconv.Itoa(g.vm.PID) + "/cmdline")
	if must(t, err); !regexp.MustCompile(`,cache=(none|writethrough),`).Match(args) {
		t.Errorf("QEMU ignores the guest's flushes: %q", args)
	}
}
