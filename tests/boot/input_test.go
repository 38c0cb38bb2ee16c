//go:build vm

package boot_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// plug gives the running machine a USB disk in place of the one before.
func (m *machine) plug(t testing.TB, name, before string) {
	if before != "" {
		m.monitor(t, "device_del "+before+"-stick")
	}
	m.monitor(t, fmt.Sprintf("drive_add 0 if=none,id=%s,format=raw,file=%s", name, m.path(name)))
	m.monitor(t, fmt.Sprintf("device_add usb-storage,id=%s-stick,drive=%[1]s", name))
}

// A machine that was never configured names each fault, stays up, and takes a good seed when one comes.
func TestBadInput(t *testing.T) {
	t.Parallel()
	m, s := newMachine(t, 4), story{t}
	m.card = "rtl8139"
	m.flash(t, "disk")
	// Without RDRAND, the machine has to find its own entropy.
	m.powerOn(t, m.drive("disk", "virtio-blk-pci"), "-cpu qemu64")

	s.step("no seed", func(t *testing.T) {
		m.expect(t, "Problem +This machine is not configured: no first-boot data was found")
		m.expect(t, "Log in +not possible until a seed gives ssh_authorized_keys")
	})
	s.step("a misspelt key", func(t *testing.T) {
		m.cidata(t, "typo", "#cloud-config\nberth:\n  clustres: []\n")
		m.plug(t, "typo", "")
		rig.Contains(t, m.expect(t, "Problem +(.*clustres.*)"), "line 3", "clusters")
	})
	s.step("more than 16 MiB unpacked", func(t *testing.T) {
		var packed bytes.Buffer
		packer := gzip.NewWriter(&packed)
		fmt.Fprint(packer, "#cloud-config\n", strings.Repeat("#\n", 9<<20))
		rig.Check(t, packer.Close())
		m.cidata(t, "huge", packed.String())
		m.plug(t, "huge", "typo")
		m.expect(t, "Problem .*16 MiB")
		if hasPartition(t, m.path("disk"), "berth-data") {
			t.Error("a data partition was made without a configuration")
		}
	})
	s.step("no DHCP answer", func(t *testing.T) {
		m.cidata(t, "good", m.userData(t, "late", "runcmd: [reboot]\nntp:\n  servers: ["+m.address(1)+"]\n"))
		m.plug(t, "good", "huge")
		m.expect(t, "Problem .*DHCP")
		m.expect(t, "Warning .*runcmd")
	})
	s.step("no time server", func(t *testing.T) {
		m.serveDHCP(t)
		m.awaitSSH(t)
		m.expect(t, "Problem +No time server answers")
		m.awaitDaemon(t)
		if boots := strings.Count(m.console(), "BdsDxe: starting"); boots != 1 {
			t.Errorf("the machine booted %d times, want 1", boots)
		}
	})
	s.step("a broken seed leaves the last good configuration", func(t *testing.T) {
		m.plug(t, "typo", "good")
		m.monitor(t, "sendkey ctrl-alt-delete")
		m.awaitRestart(t)
		m.expect(t, "Problem +The last good configuration is in use.*clustres")
		m.awaitSSH(t)
		m.expect(t, "Machine +late")
	})
	s.step("no key", func(t *testing.T) {
		m.cidata(t, "keyless", "#cloud-config\nhostname: keyless\n")
		m.plug(t, "keyless", "typo")
		m.ssh("system reboot").must(t)
		m.awaitRestart(t)
		m.expect(t, "Problem +Nobody can log in.*Add ssh_authorized_keys")
		m.expect(t, "Addresses +"+m.address(10))
		m.ssh("system status").mustFail(t, "Permission denied")
	})
}

// serveSeed serves a NoCloud directory on the machine's network, and returns the QEMU argument that points to it.
func (m *machine) serveSeed(t testing.TB, userData string) string {
	m.write(t, "user-data", userData)
	listener, err := net.Listen("tcp", m.address(1)+":0")
	rig.Check(t, err)
	m.owner.Cleanup(func() { listener.Close() })
	go http.Serve(listener, http.FileServer(http.Dir(m.dir))) //nolint:errcheck // it ends with the listener
	return "-smbios type=1,serial=ds=nocloud;s=http://" + listener.Addr().String() + "/"
}
