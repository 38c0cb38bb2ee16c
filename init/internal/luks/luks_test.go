//go:build linux

package luks

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-tpm/tpm2"
	"github.com/google/go-tpm/tpm2/transport"
	"github.com/google/go-tpm/tpm2/transport/linuxudstpm"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/init/internal/tpm"
)

// A machine has a file for its partition, and swtpm for its TPM.
type machine struct {
	t           *testing.T
	file, state string
	powerOff    func()
}

func newMachine(t *testing.T) *machine {
	m := &machine{t: t, file: configtest.Save(t, "partition", ""), state: t.TempDir(), powerOff: func() {}}
	configtest.Must(t, os.Truncate(m.file, 20<<20))
	t.Cleanup(func() { m.powerOff() })
	return m
}

// boot starts the TPM anew, and records in it what firmware would: a word for each register.
func (m *machine) boot(measured map[tpm2.TPMHandle]string) *Volume {
	m.powerOff()
	socket := filepath.Join(m.t.TempDir(), "s")
	server := exec.Command("swtpm", "socket", "--tpm2", "--flags", "not-need-init,startup-clear", "--tpmstate", "dir="+m.state, "--server", "type=unixio,path="+socket)
	configtest.Must(m.t, server.Start())
	m.powerOff = func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	}
	open := func() (transport.TPMCloser, error) { return linuxudstpm.Open(socket) }
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		chip, err := open()
		if err == nil {
			_, err = tpm2.GetRandom{BytesRequested: 1}.Execute(chip)
		}
		if err != nil && time.Since(start) < time.Minute {
			continue
		}
		configtest.Must(m.t, err)
		for register, word := range measured {
			_, err := tpm2.PCREvent{PCRHandle: tpm2.AuthHandle{Handle: register, Auth: tpm2.PasswordAuth(nil)}, EventData: tpm2.TPM2BEvent{Buffer: []byte(word)}}.Execute(chip)
			configtest.Must(m.t, err)
		}
		return &Volume{Device: m.file, TPM: &tpm.Chip{Open: open}, Run: run}
	}
}

// run stops short of mapping a volume, which would be for the whole host.
func run(args ...string) (string, error) {
	if slices.Contains(args, "open") {
		args = append(args, "--test-passphrase")
	}
	output, err := exec.Command(args[0], args[1:]...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, output)
	}
	return string(output), nil
}

func signedBy(signer string) map[tpm2.TPMHandle]string { return map[tpm2.TPMHandle]string{7: signer} }

// opens checks that the TPM gives out a key, and that cryptsetup takes it.
func opens(t *testing.T, v *Volume) {
	t.Helper()
	configtest.Must(t, v.Unseal())
	_, err := v.Open("data")
	configtest.Must(t, err)
}

func TestKeyIsForTheStartOfTheSameBoot(t *testing.T) {
	m := newMachine(t)
	configtest.WantError(t, m.boot(nil).Format(), "does not record Secure Boot's state")
	v := m.boot(signedBy("operator"))
	configtest.Must(t, v.TPM.Lock())
	configtest.Must(t, v.Format())

	v = m.boot(signedBy("operator"))
	opens(t, v)
	configtest.Must(t, v.TPM.Lock())
	configtest.WantError(t, v.Unseal(), "withholds its key")
	configtest.WantError(t, m.boot(signedBy("another")).Unseal(), "withholds its key")
	configtest.WantError(t, m.boot(map[tpm2.TPMHandle]string{7: "operator", 12: "init=/bin/sh"}).Unseal(), "withholds its key")
}

func TestRecoveryKey(t *testing.T) {
	m := newMachine(t)
	v := m.boot(signedBy("operator"))
	configtest.Must(t, v.Format())
	void, err := v.NewRecoveryKey()
	configtest.Must(t, err)
	key, err := v.NewRecoveryKey()
	configtest.Must(t, err)

	m.state = t.TempDir()
	v = m.boot(signedBy("operator"))
	configtest.WantError(t, v.Unseal(), "sealed by another TPM")
	configtest.WantError(t, v.Reseal(key[1:]), "8 groups of 8")
	configtest.WantError(t, v.Reseal(void), "not the recovery key")
	for _, typed := range []string{key, "\uFEFF" + strings.ToUpper(key) + "\r\n", strings.ReplaceAll(key, "-", " ")} {
		configtest.Must(t, v.Reseal(typed))
	}
	opens(t, m.boot(signedBy("operator")))
}

func TestChangedHeaderIsRefused(t *testing.T) {
	m := newMachine(t)
	v := m.boot(signedBy("operator"))
	configtest.Must(t, v.Format())
	h, err := v.header(v.Device)
	configtest.Must(t, err)

	_, err = v.cryptsetup("token", "import", "--token-id", tpmSlot, "--token-replace", "--json-file", []byte(`{"type": "berth-tpm2", "keyslots": [], "format": 2}`), v.Device)
	configtest.Must(t, err)
	configtest.WantError(t, v.Unseal(), "boot the newer image")

	_, err = v.cryptsetup("luksFormat", "--type", "luks2", "--cipher", "aes-ecb", inSlot(tpmSlot), "--key-file", v.key, v.Device)
	configtest.Must(t, err)
	configtest.WantError(t, v.Unseal(), "no sealed key")
	configtest.Must(t, v.store(h.Tokens[tpmSlot].Sealed))
	configtest.WantError(t, v.Unseal(), "names another cipher")
}

// editHeader replaces some text in both copies of the header's JSON, and mends their checksums.
func (m *machine) editHeader(old, changed string) {
	const size, textAt, sumAt = 16 << 10, 4 << 10, 448
	partition := configtest.Load(m.t, m.file)
	for part := range slices.Chunk(partition[:2*size], size) {
		if !bytes.Contains(part, []byte(old)) {
			m.t.Fatalf("the header has no %s", old)
		}
		copy(part[textAt:], bytes.Replace(part[textAt:], []byte(old), []byte(changed), 1))
		clear(part[sumAt:][:64])
		sum := sha256.Sum256(part)
		copy(part[sumAt:], sum[:])
	}
	configtest.Must(m.t, os.WriteFile(m.file, partition, 0o600))
}

func TestNullCipherBehindADecoyIsRefused(t *testing.T) {
	m := newMachine(t)
	v := m.boot(signedBy("operator"))
	configtest.Must(t, v.Format())
	m.editHeader(`"encryption":"`+cipher+`","sector_size"`, `"encryption":"cipher_null-ecb","Encryption":"`+cipher+`","sector_size"`)
	configtest.WantError(t, v.Unseal(), "names another cipher")
}

func TestHeaderIsReadOnce(t *testing.T) {
	m := newMachine(t)
	v := m.boot(signedBy("operator"))
	configtest.Must(t, v.Format())
	configtest.Must(t, v.Unseal())
	configtest.Must(t, os.WriteFile(m.file, make([]byte, 20<<20), 0o600))
	_, err := v.Open("data")
	configtest.Must(t, err)
}
