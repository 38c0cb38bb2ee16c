//go:build vm

package boot_test

import (
	"bytes"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// hasPartition reports whether a partition's name in a disk's table starts with prefix.
func hasPartition(t testing.TB, disk, prefix string) bool {
	file, err := os.Open(disk)
	rig.Check(t, err)
	defer file.Close()
	table, err := io.ReadAll(io.LimitReader(file, 34*512))
	rig.Check(t, err)
	return bytes.Contains(table, []byte(strings.Join(strings.Split(prefix, ""), "\x00")))
}

// used makes a disk that holds somebody's data, and returns a check that it is untouched.
func (m *machine) used(t testing.TB, name, size string) (untouched func(testing.TB)) {
	m.write(t, name, strings.Repeat("holiday photos ", 1000))
	m.blank(t, name, size)
	state := func(t testing.TB) string { return run("", "stat", "--format", "%y %b", m.path(name)).must(t) }
	before := state(t)
	return func(t testing.TB) {
		if state(t) != before {
			t.Errorf("the disk %s was written to", name)
		}
	}
}

func TestLargeSectors(t *testing.T) {
	m, s := newMachine(t, 15), story{t}
	m.serveDHCP(t)
	const large = "logical_block_size=4096,physical_block_size=4096"
	m.blank(t, "first", "8G")
	m.blank(t, "second", "8G")
	seed := m.write(t, "seed.yaml", m.userData(t, "large", "ntp: {enabled: false}\n"))
	run("", rig.Binary(), "image", "flash", "--yes", "--sector-size", "4096", imageFile, m.path("first"), "--user-data", seed).must(t)
	awaitData := func(t *testing.T, device string) {
		m.expect(t, "Data +"+device)
		m.awaitSSH(t)
	}

	s.step("a flashed disk boots, and installs to one with small sectors", func(t *testing.T) {
		m.powerOn(t, m.drive("first", "nvme,"+large), m.drive("second", "virtio-blk-pci"))
		awaitData(t, "/dev/nvme0n1p7")
		// A rollback has to mount the boot partition to find that out.
		m.ssh("system rollback").mustFail(t, "no earlier")
		rig.Contains(t, m.ssh("system install /dev/vda").must(t), "Berth is on /dev/vda")
		m.cutPower()
	})
	s.step("that one boots, and installs to one with large sectors", func(t *testing.T) {
		m.forgetHostKey(t)
		m.forgetFirmware(t)
		m.powerOn(t, m.drive("first", "nvme,"+large), m.drive("second", "virtio-blk-pci,bootindex=0"))
		awaitData(t, "/dev/vda7")
		rig.Contains(t, m.ssh("system install --wipe /dev/nvme0n1").must(t), "Berth is on /dev/nvme0n1")
		m.cutPower()
	})
	s.step("which boots too", func(t *testing.T) {
		m.forgetHostKey(t)
		m.powerOn(t, m.drive("first", "nvme,"+large))
		awaitData(t, "/dev/nvme0n1p7")
	})
}

func TestInstallFromStick(t *testing.T) {
	t.Parallel()
	m, s := newMachine(t, 3), story{t}
	m.serveDHCP(t)
	m.flash(t, "stick")
	m.blank(t, "internal", "8G")
	untouched := m.used(t, "photos", "8G")
	m.cidata(t, "seed", m.userData(t, "installed", "ntp: {enabled: false}\nberth:\n  install: {device: /dev/disk/by-id/ata-QEMU_HARDDISK_internal, wipe: true}\n"))
	stick, seed := m.drive("stick", "usb-storage,bootindex=0"), m.drive("seed", "virtio-blk-pci")
	internal, photos := m.drive("internal", "ide-hd"), m.drive("photos", "nvme")

	s.step("the stick installs itself, and only once", func(t *testing.T) {
		m.powerOn(t, stick, seed, internal, photos)
		m.expect(t, "Restarting: Berth is installed on /dev/sd")
		m.awaitRestart(t)
		m.expect(t, "Problem .*already has Berth: remove the stick")
		m.awaitSSH(t)
	})
	s.step("system install spares a disk that is not empty", func(t *testing.T) {
		m.ssh("system install /dev/nvme0n1").mustFail(t, "is not empty")
		m.ssh("system install /dev/nvme9n1").mustFail(t, "this machine has /dev/nvme0n1 (8.0 GiB, serial photos)")
		m.ssh("system install --wipe /dev/disk/by-id/seed").mustFail(t, "holds the seed")
		// One of these is the stick, whichever name it got.
		rig.Contains(t, m.ssh("system install /dev/sda").stderr+m.ssh("system install /dev/sdb").stderr, "is in use", "is not empty")
		untouched(t)
	})
	s.step("system install --wipe erases it", func(t *testing.T) {
		done := m.ssh("system install --wipe /dev/nvme0n1")
		rig.Contains(t, done.must(t), "Berth is on /dev/nvme0n1")
		rig.Contains(t, done.stderr, "100%")
		m.ssh("system poweroff").must(t)
		m.awaitOff(t)
	})
	s.step("the firmware boots the last copy, though another disk has the same root", func(t *testing.T) {
		m.forgetHostKey(t)
		m.powerOn(t, internal, photos)
		m.expect(t, `BdsDxe: starting Boot\w+ "Berth"`)
		m.expect(t, "Data +/dev/nvme0n1p7")
		m.cutPower()
	})
	s.step("the first copy boots alone, with its seed", func(t *testing.T) {
		m.forgetFirmware(t)
		m.powerOn(t, internal)
		m.awaitSSH(t)
		m.awaitDaemon(t)
		rig.Contains(t, m.ssh("system status").must(t), "installed - Berth", "/dev/sda7", "the seed partition /dev/sda6")
	})
	s.step("reset leaves the system and its seed", func(t *testing.T) { m.reset(t, "installed", "/dev/sda7") })
}

// The seed comes from a URL in SMBIOS, so that each step can change it.
func TestDataDisk(t *testing.T) {
	t.Parallel()
	m, s := newMachine(t, 5), story{t}
	m.serveDHCP(t)
	m.flash(t, "system")
	untouched := m.used(t, "data", "2G")
	userData := m.userData(t, "store", "ntp: {enabled: false}\nberth:\n  dataDisk:\n    device: /dev/nvme0n1\n")
	url, system, data := m.serveSeed(t, userData), m.drive("system", "virtio-blk-pci,bootindex=0"), m.drive("data", "nvme")
	var key string

	s.step("a disk that is not empty is left alone", func(t *testing.T) {
		m.powerOn(t, url, system, data)
		m.expect(t, "Problem .*/dev/nvme0n1 is not empty.*wipe: true")
		m.awaitSSH(t)
		untouched(t)
	})
	s.step("wipe lets Berth have it", func(t *testing.T) {
		m.write(t, "user-data", userData+"    wipe: true\n")
		m.ssh("system reboot").must(t)
		m.awaitRestart(t)
		m.forgetHostKey(t)
		key = m.awaitSSH(t)
		m.expect(t, `Data +/dev/nvme0n1p1, .* of 1\.9 GiB`)
		m.cutPower()
	})
	s.step("without it, the machine does not start empty", func(t *testing.T) {
		m.powerOn(t, url, system)
		m.expect(t, "Problem .*was not found: connect it")
		m.expect(t, "State +Stopped by a problem")
		m.cutPower()
	})
	s.step("it is not wiped again, and grows with its disk", func(t *testing.T) {
		m.blank(t, "data", "4G")
		m.powerOn(t, url, system, data)
		if got := m.awaitSSH(t); got != key {
			t.Errorf("the host key is %s, want %s", got, key)
		}
		m.expect(t, `Data +/dev/nvme0n1p1, .* of 3\.9 GiB`)
	})
	s.step("reset erases it only for the machine's name", func(t *testing.T) {
		m.sshInput("shop\n", "system reset").mustFail(t, "nothing was erased")
		m.ssh("system reset").mustFail(t, "nothing was erased")
		m.reset(t, "store", "/dev/nvme0n1p1")
	})
}

// reset erases the data partition, and checks that the machine comes back on it with another host key.
func (m *machine) reset(t testing.TB, hostname, partition string) {
	before := m.awaitSSH(t)
	rig.Contains(t, m.sshInput(hostname+"\n", "system reset").must(t), partition+" is being erased")
	m.awaitRestart(t)
	m.forgetHostKey(t)
	if m.awaitSSH(t) == before {
		t.Error("the host key outlived the reset")
	}
	m.expect(t, "Data +"+partition)
}
