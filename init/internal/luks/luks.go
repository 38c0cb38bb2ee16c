//go:build linux

// Package luks keeps a LUKS2 volume through cryptsetup. One key slot opens with a key that is sealed to the TPM and
// stored in the header as a token, and another with the operator's recovery key.
package luks

import (
	"bytes"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/init/internal/tpm"
)

const (
	program      = "/usr/sbin/cryptsetup"
	tpmSlot      = "0"
	recoverySlot = "1"
	keySize      = 32
	cipher       = "aes-xts-plain64"
)

// A Volume is an encrypted partition.
type Volume struct {
	Device string
	TPM    *tpm.Chip
	// Run runs a program, as a Reaper does.
	Run func(args ...string) (output string, err error)

	// key is the TPM's. It is kept to add a recovery key with, since the TPM gives it out only once in a boot.
	key []byte
	// checked is the copy of the header that Open uses. A thief's disk could answer a second read with another.
	checked []byte
}

// Is reports whether a partition starts with a LUKS header.
func Is(device string) bool {
	file, err := os.Open(device)
	if err != nil {
		return false
	}
	defer file.Close()
	magic := make([]byte, 6)
	_, err = file.ReadAt(magic, 0)
	return err == nil && string(magic) == "LUKS\xba\xbe"
}

// cryptsetup takes strings as they are. It hands bytes over in a file in memory, to keep them off the command line.
func (v *Volume) cryptsetup(args ...any) (string, error) {
	line := []string{program, "--batch-mode"}
	for _, arg := range args {
		switch arg := arg.(type) {
		case string:
			line = append(line, arg)
		case []string:
			line = append(line, arg...)
		case []byte:
			fd, err := unix.MemfdCreate("cryptsetup", unix.MFD_CLOEXEC)
			if err != nil {
				return "", err
			}
			defer unix.Close(fd)
			if _, err := unix.Write(fd, arg); err != nil {
				return "", err
			}
			line = append(line, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd))
		}
	}
	return v.Run(line...)
}

// inSlot describes a new key slot. Its key is 256 random bits, which no slow hash would make harder to guess.
func inSlot(slot string) []string {
	return []string{"--key-slot", slot, "--pbkdf", "pbkdf2", "--pbkdf-force-iterations", "1000"}
}

func random() []byte {
	key := make([]byte, keySize)
	rand.Read(key)
	return key
}

// Format makes a new volume, with no recovery key yet.
func (v *Volume) Format() error {
	key := random()
	sealed, err := v.TPM.Seal(key)
	if err != nil {
		return err
	}
	if _, err := v.cryptsetup("luksFormat", "--type", "luks2", "--cipher", cipher, "--sector-size", "4096", inSlot(tpmSlot), "--key-file", key, v.Device); err != nil {
		return err
	}
	if err := v.store(sealed); err != nil {
		return err
	}
	v.key = key
	_, err = v.checkHeader()
	return err
}

func (v *Volume) store(sealed tpm.Sealed) error {
	text, err := json.Marshal(token{Type: tokenType, Keyslots: []string{tpmSlot}, Format: tokenFormat, Sealed: sealed})
	if err == nil {
		_, err = v.cryptsetup("token", "import", "--token-id", tpmSlot, "--token-replace", "--json-file", text, v.Device)
	}
	return err
}

// Unseal gets the volume's key from the TPM.
func (v *Volume) Unseal() error {
	sealed, err := v.checkHeader()
	if err == nil {
		v.key, err = v.TPM.Unseal(sealed)
	}
	return err
}

// Open maps the volume under a name, once after Format or Unseal, and returns the device.
func (v *Volume) Open(name string) (string, error) {
	_, err := v.cryptsetup("open", "--header", v.checked, "--key-slot", tpmSlot, "--key-file", v.key, v.Device, name)
	v.checked = nil
	return "/dev/mapper/" + name, err
}

// Reopen is Open after Close, for a volume that may now be on another device.
func (v *Volume) Reopen(device, name string) (string, error) {
	v.Device = device
	if _, err := v.checkHeader(); err != nil {
		return "", err
	}
	return v.Open(name)
}

// Close undoes Open.
func (v *Volume) Close(name string) error {
	_, err := v.cryptsetup("close", name)
	return err
}

// HasRecoveryKey reports whether one was made.
func (v *Volume) HasRecoveryKey() (bool, error) {
	h, err := v.header(v.Device)
	return h.Keyslots[recoverySlot] != nil, err
}

// NewRecoveryKey makes one in place of any before, after Format or Unseal. It is a passphrase for cryptsetup too.
func (v *Volume) NewRecoveryKey() (string, error) {
	key := grouped(hex.AppendEncode(nil, random()))
	return string(key), v.replace(recoverySlot, key, v.key)
}

func grouped(digits []byte) []byte {
	return bytes.Join(slices.Collect(slices.Chunk(digits, 8)), []byte("-"))
}

// replace puts a key into a slot. After a power cut in between, the other slot still opens the volume.
func (v *Volume) replace(slot string, key, other []byte) error {
	h, err := v.header(v.Device)
	if err == nil && h.Keyslots[slot] != nil {
		_, err = v.cryptsetup("luksKillSlot", "--key-file", other, v.Device, slot)
	}
	if err == nil {
		_, err = v.cryptsetup("luksAddKey", inSlot(slot), "--key-file", other, v.Device, key)
	}
	return err
}

// Reseal takes the recovery key as a person typed it, and seals a new key to the TPM as it is now.
func (v *Volume) Reseal(typed string) error {
	digits := regexp.MustCompile(`[\s\x{FEFF}-]`).ReplaceAllString(strings.ToLower(typed), "")
	if raw, err := hex.DecodeString(digits); err != nil || len(raw) != keySize {
		return errors.New("a recovery key is 8 groups of 8 hexadecimal digits: give it on standard input")
	}
	recovery := grouped([]byte(digits))
	if _, err := v.cryptsetup("open", "--test-passphrase", "--key-file", recovery, v.Device); err != nil {
		return fmt.Errorf("this is not the recovery key of %s: check it for typing errors (%w)", v.Device, err)
	}
	key := random()
	sealed, err := v.TPM.Seal(key)
	if err == nil {
		err = v.replace(tpmSlot, key, recovery)
	}
	if err != nil {
		return err
	}
	return v.store(sealed)
}
