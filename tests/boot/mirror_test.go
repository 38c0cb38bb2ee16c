//go:build vm

package boot_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

// A mirrored machine has small disks, since each that joins is filled from end to end.
const mirrorSize = "6G"

// awaitMirror waits until both disks have the data and the system.
func (m *machine) awaitMirror(t *testing.T) {
	t.Helper()
	m.expect(t, `Data +/dev/md0.* on /dev/vd. and /dev/vd.,`)
	m.awaitWhole(t, func(string) bool { return strings.Contains(m.bootLog(t), "the mirror's other disk has this system") })
}

// awaitWhole waits until the mirror is filled and the system's status names no problem.
func (m *machine) awaitWhole(t *testing.T, filled func(status string) bool) {
	t.Helper()
	m.eventually(t, 5*time.Second, func() error {
		if status := m.ssh("system status").must(t); !filled(status) || strings.Contains(status, "Problem") {
			return fmt.Errorf("the mirror is not whole:\n%s", status)
		}
		return nil
	})
}

// hasData checks that the machine came up with its host key and its tokens, and returns their list.
func (m *machine) hasData(t *testing.T, hostKey string, tokens ...string) string {
	t.Helper()
	if key := m.awaitSSH(t); key != hostKey {
		t.Fatalf("the host key is %s, want %s", key, hostKey)
	}
	m.awaitDaemon(t)
	list := m.ssh("token list").must(t)
	rig.Contains(t, list, tokens...)
	return list
}

// bootLog returns what PID 1 has logged in this boot.
func (m *machine) bootLog(t *testing.T) string {
	log := m.bundle(t)["logs/init.log"]
	return log[strings.LastIndex(log, "Berth is starting"):]
}

func TestMirror(t *testing.T) {
	t.Parallel()
	m, s := newMachine(t, 17), story{t}
	m.serveDHCP(t)
	m.flash(t, "a")
	for _, name := range []string{"a", "b", "c"} {
		m.blank(t, name, mirrorSize)
	}
	m.blank(t, "small", "5900M")
	untouched := m.used(t, "photos", mirrorSize)
	userData := m.userData(t, "twin", "ntp: {enabled: false}\nberth:\n  spares: 0\n  mirrorDisk: {device: /dev/disk/by-id/b}\n")
	run("", berth, "image", "flash", "--yes", imageFile, m.path("a"), "--user-data", m.write(t, "seed.yaml", userData)).must(t)
	var hostKey string
	boot := func(t *testing.T, disks ...string) {
		m.cutPower()
		for i, name := range disks {
			disks[i] = m.drive(name, fmt.Sprint("virtio-blk-pci,bootindex=", i))
		}
		m.powerOn(t, disks...)
	}
	// A token is a row in PostgreSQL, and needs no cluster to start.
	write := func(t *testing.T, name string) {
		m.awaitDaemon(t)
		m.ssh("token create " + name).must(t)
	}

	s.step("the seed begins it, and an update reaches both disks", func(t *testing.T) {
		boot(t, "a", "b")
		hostKey = m.awaitSSH(t)
		write(t, "first")
		m.awaitMirror(t)
		m.ssh("system mirror /dev/vdb").mustFail(t, "already has /dev/vda and /dev/vdb")
		older := release{version: "older", change: emptyRoot, describe: func(d *description) { delete(d.Formats, "init/internal/disk.mirroredFormat") }}
		m.ssh("system update "+m.serve(t, m.build(t, older))).mustFail(t, "the data is mirrored")
		m.update(t, m.build(t, release{version: "next"}), "")
		m.expect(t, "Update +The update to next was kept")
		m.awaitMirror(t)
		write(t, "second")
	})
	s.step("the second disk boots alone, and takes a replacement", func(t *testing.T) {
		boot(t, "b", "c", "small", "photos")
		m.hasData(t, hostKey, "first", "second")
		rig.Contains(t, m.ssh("system status").must(t), "- Berth next")
		rig.Contains(t, m.ssh("status").stdout, "The mirror has only /dev/vda")
		write(t, "third")
		m.ssh("system mirror /dev/disk/by-id/small").mustFail(t, "is too small")
		m.ssh("system mirror /dev/disk/by-id/photos").mustFail(t, "is not empty")
		untouched(t)
		m.ssh("system mirror /dev/disk/by-id/c").must(t)
		m.awaitMirror(t)
	})
	s.step("the disk that it runs from dies, and the replacement goes on", func(t *testing.T) {
		write(t, "fourth")
		m.mayCrash = true
		m.monitor(t, "drive_del b")
		m.skipPast(t, "BdsDxe: starting")
		m.skipPast(t, "BdsDxe: starting")
		m.mayCrash = false
		m.hasData(t, hostKey, "first", "second", "third", "fourth")
		m.expect(t, "Problem +The mirror has only /dev/vdb")
		write(t, "fifth")
	})
	s.step("a disk that returns is not taken for the data", func(t *testing.T) {
		boot(t, "a", "c")
		m.hasData(t, hostKey, "fifth")
		m.expect(t, "Problem +The mirror has only /dev/vdb")
		m.ssh("system mirror /dev/vda").must(t)
		m.awaitMirror(t)
	})
	s.step("the other disk dies, and nothing stops", func(t *testing.T) {
		m.read = len(m.console())
		m.monitor(t, "drive_del c")
		m.ssh("token create sixth").must(t)
		m.expect(t, "Problem +The mirror has only /dev/vda, since /dev/vdb has failed")
		rig.Contains(t, m.ssh("token list").must(t), "fifth", "sixth")
	})
	s.step("a disk that is out of date starts only when the operator says so", func(t *testing.T) {
		boot(t, "c")
		m.expect(t, "Problem .*/dev/vda is out of date")
		m.forgetHostKey(t)
		m.awaitSSH(t)
		m.ssh("system accept-outdated").must(t)
		m.awaitRestart(t)
		m.forgetHostKey(t)
		if list := m.hasData(t, hostKey, "fifth"); strings.Contains(list, "sixth") {
			t.Errorf("a disk that was dead has a later write:\n%s", list)
		}
		m.ssh("system accept-outdated").mustFail(t, "not waiting")
	})
}

func TestMirrorOfEncryptedData(t *testing.T) {
	t.Parallel()
	m, hardware := secureMachine(t, 18)
	s := story{t}
	m.blank(t, "disk", mirrorSize)
	m.blank(t, "second", mirrorSize)
	second := m.drive("second", "virtio-blk-pci")
	var hostKey string

	s.step("a command begins it on a machine in use", func(t *testing.T) {
		m.powerOn(t, append(hardware, second)...)
		hostKey = m.awaitSSH(t)
		m.ssh("system recovery-key").must(t)
		m.ssh("system mirror /dev/vda").mustFail(t, "is the disk that has the data")
		m.ssh("system mirror /dev/disk/by-id/second").must(t)
		m.awaitRestart(t)
		m.awaitSSH(t)
		m.awaitMirror(t)
	})
	s.step("the TPM opens the second disk alone", func(t *testing.T) {
		m.cutPower()
		m.powerOn(t, hardware[1], second)
		if key := m.awaitSSH(t); key != hostKey {
			t.Errorf("the host key is %s, want %s", key, hostKey)
		}
		m.expect(t, `Data +/dev/md0 \(encrypted\)`)
	})
	s.step("a reset erases both disks, and a seed begins again", func(t *testing.T) {
		m.cutPower()
		m.powerOn(t, append(hardware, second)...)
		m.awaitSSH(t)
		m.seedWith(t, "vault", "  mirrorDisk: {device: /dev/disk/by-id/second}\n")
		rig.Contains(t, m.sshInput("vault\n", "system reset").must(t), "/dev/md0 is being erased")
		m.awaitRestart(t)
		m.forgetHostKey(t)
		if m.awaitSSH(t) == hostKey {
			t.Error("the host key outlived the reset")
		}
		m.expect(t, `Data +/dev/md0 \(encrypted\) on /dev/vda and /dev/vdc`)
		m.awaitDaemon(t)
	})
}

// The seed comes from a URL, so that it outlives the system disk.
func TestMirrorOfADataDisk(t *testing.T) {
	t.Parallel()
	m, s := newMachine(t, 22), story{t}
	m.serveDHCP(t)
	m.flash(t, "system")
	for _, name := range []string{"a", "b", "c"} {
		m.blank(t, name, "2G")
	}
	userData := func(data, mirror string) string {
		return m.userData(t, "store", fmt.Sprintf("ntp: {enabled: false}\nberth:\n  spares: 0\n"+
			"  dataDisk: {device: /dev/disk/by-id/%s}\n  mirrorDisk: {device: /dev/disk/by-id/%s}\n", data, mirror))
	}
	url := m.serveSeed(t, userData("a", "b"))
	boot := func(t *testing.T, disks ...string) {
		m.cutPower()
		hardware := []string{url, m.drive("system", "virtio-blk-pci,bootindex=0")}
		for _, name := range disks {
			hardware = append(hardware, m.drive(name, "virtio-blk-pci"))
		}
		m.powerOn(t, hardware...)
	}
	onBoth := func(status string) bool { return strings.Contains(status, "on /dev/vdb and /dev/vdc,") }
	var hostKey string

	s.step("the seed begins it", func(t *testing.T) {
		boot(t, "a", "b")
		hostKey = m.awaitSSH(t)
		m.awaitDaemon(t)
		m.ssh("token create first").must(t)
		m.awaitWhole(t, onBoth)
	})
	s.step("the disk that the seed names is lost, and replaced", func(t *testing.T) {
		boot(t, "b", "c")
		m.hasData(t, hostKey, "first")
		m.expect(t, "Problem +The mirror has only /dev/vdb")
		m.ssh("token create second").must(t)
		m.ssh("system mirror /dev/disk/by-id/c").must(t)
		m.awaitWhole(t, onBoth)
	})
	s.step("a new system disk finds both", func(t *testing.T) {
		m.cutPower()
		m.flash(t, "system")
		m.write(t, "user-data", userData("c", "b"))
		boot(t, "b", "c")
		m.hasData(t, hostKey, "first", "second")
		m.awaitWhole(t, onBoth)
	})
}
