//go:build vm

package boot_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

func peek(t testing.TB, disk string, at int64, size int) []byte {
	file, err := os.Open(disk)
	rig.Check(t, err)
	defer file.Close()
	data := make([]byte, size)
	_, err = file.ReadAt(data, at)
	rig.Check(t, err)
	return data
}

func poke(t testing.TB, disk string, at int64, data []byte) {
	file, err := os.OpenFile(disk, os.O_WRONLY, 0)
	rig.Check(t, err)
	_, err = file.WriteAt(data, at)
	rig.Check(t, errors.Join(err, file.Close()))
}

// erofsMagic is 1024 bytes into a root.
const erofsMagic = "\xe2\xe1\xf5\xe0"

// One machine with Secure Boot, a TPM and encrypted data goes through it all, so that each boot checks several things.
// The host key is on the data partition, so ssh fails after any boot that did not open that.
func TestUpdate(t *testing.T) {
	t.Parallel()
	m, hardware := secureMachine(t, 7)
	s, disk := story{t}, m.path("disk")
	idle := offset(t, disk, rootB) + 1024
	var broken string

	s.step("the first boot enrols the key and encrypts the data", func(t *testing.T) {
		m.powerOn(t, hardware...)
		// The loader counts down before it enrols.
		broken = m.build(t, release{version: "broken", change: "rm -r usr/lib/postgresql"})
		m.awaitSSH(t)
		rig.Contains(t, m.ssh("system status").must(t), "/dev/vda7 (encrypted)", "has no recovery key")
		key := strings.TrimSpace(m.ssh("system recovery-key").must(t))
		m.ssh("system recovery-key").mustFail(t, "was shown already")
		header := m.write(t, "header", string(peek(t, disk, offset(t, disk, dataPartition), 17<<20)))
		run(key+"\n", "cryptsetup", "open", "--test-passphrase", "--type", "luks2", header).must(t)
	})
	s.step("bad updates touch nothing", func(t *testing.T) {
		file := m.build(t, release{version: "unsigned", change: emptyRoot, unsigned: true})
		data, err := os.ReadFile(file)
		rig.Check(t, err)
		m.sshInput(string(data[:1<<20]), "system update -").mustFail(t, "cut short")
		m.ssh("system update "+m.serve(t, file)).mustFail(t, "Secure Boot is on, and would not start")
		if string(peek(t, disk, idle, 4)) == erofsMagic || len(kernelImages(t, disk)) != 1 {
			t.Error("a refused update was written")
		}
	})
	s.step("power is cut during the write", func(t *testing.T) {
		go m.ssh("system update " + m.serve(t, broken))
		m.eventually(t, time.Millisecond, func() error {
			if string(peek(t, disk, idle, 4)) != erofsMagic {
				return errors.New("the idle root is not being written")
			}
			return nil
		})
		m.cutPower()
		if images := kernelImages(t, disk); len(images) != 1 {
			t.Fatalf("the cut came after the write: the disk has %q", images)
		}
		m.seed(t, "stolen")
		m.powerOn(t, hardware...)
		m.awaitSSH(t)
	})
	s.step("a changed seed does not apply without a signature", func(t *testing.T) {
		rig.Contains(t, m.ssh("system status").must(t), "vault - Berth", "needs the operator's signature, but it has none")
		m.seed(t, "renamed", "--sign", m.path("key"))
	})
	s.step("an update whose daemon cannot start is undone", func(t *testing.T) {
		m.update(t, broken, "")
		m.expect(t, "Machine +renamed - Berth broken")
		m.awaitRestart(t)
		rig.Contains(t, m.awaitUndone(t, "broken"), "the daemon cannot start", "PostgreSQL")
	})
	s.step("an update is kept", func(t *testing.T) {
		m.update(t, m.build(t, release{version: "next"}), "")
		m.expect(t, "Update +The update to next was kept")
		m.awaitSSH(t)
		m.cutPower()
	})
	s.step("its root does not boot once it is changed", func(t *testing.T) {
		// Only the kept root is changed, so this also shows that the loader now takes that one.
		poke(t, disk, idle+64, []byte("thief")) // the volume's name, which EROFS itself would accept
		m.mayCrash = true
		m.powerOn(t, hardware...)
		m.expect(t, "Berth cannot start: the root partition /dev/vda4 is damaged or was changed")
		m.cutPower()
	})
	s.step("nor does a kernel image that asks for another root", func(t *testing.T) {
		images := kernelImages(t, disk)
		run("", "mdel", "-i", disk+"@@1M", images[0]).must(t)
		editKernel(t, disk, func(name string, image []byte) (string, []byte) {
			hash := name[len(name)-len(".efi")-64:][:64]
			return name, bytes.ReplaceAll(image, []byte(hash), fmt.Appendf(nil, "%064d", 0))
		})
		m.powerOn(t, hardware...)
		m.expect(t, `(?i)Error loading .*\.efi: Access denied`)
	})
}
