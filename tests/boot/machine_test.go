//go:build vm

package boot_test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/kballard/go-shellquote"

	"github.com/berth/berth/tests/internal/rig"
)

// A machine is a QEMU guest on a network of its own, 10.N.0.0/24, where the host is .1 and the guest .10.
type machine struct {
	// owner is the test that the machine lasts for.
	owner    testing.TB
	dir, tap string
	number   int
	// card is QEMU's name for the network card.
	card string
	// secure gives it firmware with Secure Boot, and a TPM.
	secure bool
	// mayCrash is set while a test expects a boot to fail.
	mayCrash bool

	qemu    *exec.Cmd
	off     chan struct{}
	stopTPM func()
	// boots counts the times that the power came on, and read is how much of this boot's console was matched.
	boots, read int
}

// newMachine makes a machine that has no disk and is off. Each test gives it another number.
func newMachine(t testing.TB, number int) *machine {
	m := &machine{owner: t, dir: t.TempDir(), tap: fmt.Sprint("tap", number), number: number, card: "virtio-net-pci"}
	run("", "ip", "tuntap", "add", m.tap, "mode", "tap").must(t)
	run("", "ip", "address", "add", m.address(1)+"/24", "dev", m.tap).must(t)
	for _, link := range []string{"lo", m.tap} {
		run("", "ip", "link", "set", link, "up").must(t)
	}
	run("", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", m.path("key")).must(t)
	m.forgetFirmware(t)
	t.Cleanup(func() {
		if t.Failed() {
			m.explain()
		}
		m.cutPower()
		run("", "ip", "link", "delete", m.tap).must(t)
	})
	return m
}

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }
func (m *machine) address(host int) string { return fmt.Sprintf("10.%d.0.%d", m.number, host) }
func (m *machine) mac() string             { return fmt.Sprintf("52:54:00:00:00:%02x", m.number) }

func (m *machine) write(t testing.TB, name, text string) string {
	rig.Check(t, os.WriteFile(m.path(name), []byte(text), 0o600))
	return m.path(name)
}

func (m *machine) forgetFirmware(t testing.TB) {
	run("", "cp", "/usr/share/OVMF/OVMF_VARS_4M.fd", m.path("vars")).must(t)
}

// serveDHCP starts dnsmasq on the machine's network.
func (m *machine) serveDHCP(t testing.TB) {
	server := exec.Command("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--leasefile-ro", "--no-ping",
		"--bind-interfaces", "--interface="+m.tap, "--dhcp-authoritative", "--dhcp-range="+m.address(10)+","+m.address(10))
	rig.Check(t, server.Start())
	m.owner.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
}

// blank makes an empty disk.
func (m *machine) blank(t testing.TB, name, size string) {
	run("", "truncate", "--size", size, m.path(name)).must(t)
}

// flash makes a disk of 8 GiB that starts with the image.
func (m *machine) flash(t testing.TB, name string) {
	run("", "cp", "--sparse=always", imageFile, m.path(name)).must(t)
	m.blank(t, name, "8G")
}

// userData returns a cloud-config with the machine's key, followed by more.
func (m *machine) userData(t testing.TB, hostname, more string) string {
	key, err := os.ReadFile(m.path("key.pub"))
	rig.Check(t, err)
	return fmt.Sprintf("#cloud-config\nhostname: %s\nssh_authorized_keys:\n  - %s%s", hostname, key, more)
}

// cidata makes a seed disk with cloud-init's own tool.
func (m *machine) cidata(t testing.TB, name, userData string) {
	run("", "cloud-localds", m.path(name), m.write(t, "user-data", userData)).must(t)
}

// drive returns QEMU's arguments for a disk on a bus. Its serial number is its name. Flushes end in the host's memory,
// which a cut of the machine's power does not lose.
func (m *machine) drive(name, device string) string {
	return fmt.Sprintf("-drive if=none,id=%s,format=raw,cache=unsafe,discard=unmap,file=%s -device %s,drive=%[1]s,serial=%[1]s", name, m.path(name), device)
}

// powerOn starts the machine with more of QEMU's arguments. It emulates, since KVM does not work on every build host.
// There is one processor: with two, QEMU 7.2 can run code that the kernel has just patched away, which panics it.
func (m *machine) powerOn(t testing.TB, hardware ...string) {
	m.boots, m.read = m.boots+1, 0
	firmware := "OVMF_CODE_4M.fd"
	if m.secure {
		firmware, hardware = "OVMF_CODE_4M.secboot.fd", append(hardware, m.startTPM(t), "-global driver=cfi.pflash01,property=secure,value=on")
	}
	args, err := shellquote.Split(fmt.Sprintf(`-machine q35 -accel tcg -cpu qemu64,+rdrand -m 3G -nodefaults -display none -device VGA,xres=1024,yres=400
		-drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/%s -drive if=pflash,format=raw,file=%s
		-netdev tap,id=net,ifname=%s,script=no,downscript=no -device %s,netdev=net,romfile=,mac=%s
		-device qemu-xhci -serial file:%s -qmp unix:%s,server=on,wait=off %s`,
		firmware, m.path("vars"), m.tap, m.card, m.mac(), m.consoleFile(m.boots), m.path("qmp"), strings.Join(hardware, " ")))
	rig.Check(t, err)
	qemu, off := exec.Command("qemu-system-x86_64", args...), make(chan struct{})
	qemu.Stderr = os.Stderr
	rig.Check(t, qemu.Start())
	m.qemu, m.off = qemu, off
	go func() {
		_ = qemu.Wait()
		close(off)
	}()
}

// cutPower loses all that the guest has not handed to its disks.
func (m *machine) cutPower() {
	if m.qemu != nil {
		_ = m.qemu.Process.Kill()
		<-m.off
	}
	if m.stopTPM != nil {
		m.stopTPM()
	}
}

func (m *machine) isOff() bool {
	select {
	case <-m.off:
		return true
	default:
		return false
	}
}

// awaitOff waits for the machine to turn itself off in good order.
func (m *machine) awaitOff(t testing.TB) {
	t.Helper()
	m.expect(t, "Turning off: everything has stopped, and the data is safe")
	select {
	case <-m.off:
	case <-time.After(patience):
		t.Fatal("the machine stayed on")
	}
}

// monitor runs a command of QEMU's monitor.
func (m *machine) monitor(t testing.TB, command string) {
	t.Helper()
	conn, err := net.Dial("unix", m.path("qmp"))
	rig.Check(t, err)
	defer conn.Close()
	fmt.Fprintf(conn, `{"execute": "qmp_capabilities"} {"execute": "human-monitor-command", "arguments": {"command-line": %q}}`, command)
	for replies, answered := json.NewDecoder(conn), 0; answered < 2; {
		var reply struct{ Return, Error any }
		rig.Check(t, replies.Decode(&reply))
		if text, _ := reply.Return.(string); reply.Error != nil || text != "" && !strings.HasPrefix(text, "OK") {
			t.Fatalf("%s: %v", command, reply)
		}
		if reply.Return != nil {
			answered++
		}
	}
}

func (m *machine) consoleFile(boot int) string { return m.path(fmt.Sprint("console", boot)) }

// console returns what the serial line has printed since the power came on.
func (m *machine) console() string {
	text, _ := os.ReadFile(m.consoleFile(m.boots))
	return string(text)
}

// eventually waits until try succeeds, and gives up at once if the machine is off or has crashed.
func (m *machine) eventually(t testing.TB, pause time.Duration, try func() error) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(pause) {
		said := m.console()[m.read:]
		dead := m.isOff() || !m.mayCrash && (strings.Contains(said, "Kernel panic") || strings.Contains(said, "Berth cannot start"))
		err := try()
		if err == nil {
			return
		}
		if dead || time.Since(start) > patience {
			t.Fatalf("gave up after %v: %v", time.Since(start).Round(time.Second), err)
		}
	}
}

// expect waits for a line of the console, from the last restart on, and returns the pattern's last group.
func (m *machine) expect(t testing.TB, pattern string) (group string) {
	t.Helper()
	line := regexp.MustCompile(pattern + `.*\n`)
	m.eventually(t, 100*time.Millisecond, func() error {
		match := line.FindStringSubmatch(m.console()[m.read:])
		if match == nil {
			return fmt.Errorf("the console does not say %q", pattern)
		}
		group = match[len(match)-1]
		return nil
	})
	return group
}

// awaitRestart waits for the machine to restart in good order, and forgets what the console said before.
func (m *machine) awaitRestart(t testing.TB) {
	t.Helper()
	m.expect(t, "Restarting: everything has stopped, and the data is safe")
	m.skipPast(t, "reboot: Restarting system")
}

// skipPast waits for some words on the console, and forgets all up to their end.
func (m *machine) skipPast(t testing.TB, words string) {
	t.Helper()
	m.expect(t, regexp.QuoteMeta(words))
	m.read += strings.Index(m.console()[m.read:], words) + len(words)
}

// explain logs what is known of a machine whose test failed.
func (m *machine) explain() {
	for boot := 1; boot <= m.boots; boot++ {
		text, _ := os.ReadFile(m.consoleFile(boot))
		m.owner.Logf("console of start %d:\n%s", boot, regexp.MustCompile(`\x1b\[[0-9;=?]*[a-zA-Z]|\r`).ReplaceAll(text, nil))
	}
	if bundle := m.ssh("system support-bundle"); bundle.code == 0 {
		m.owner.Log(run(bundle.stdout, "sh", "-c", "tar -xz --wildcards '*/logs/*' --to-command 'echo == $TAR_FILENAME; tail -n 40'").stdout)
	}
}
