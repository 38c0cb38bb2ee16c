//go:build linux

package storage

import (
	"errors"
	"fmt"

	"github.com/berth/berth/init/internal/efi"
	"github.com/berth/berth/init/internal/luks"
)

// mappedName is the device-mapper name of the opened data partition.
const mappedName = "data"

var errSecureBootOff = errors.New("Secure Boot is off, so the TPM would give the key to any system")

// Encrypted reports whether the mounted partition is encrypted.
func (s *Store) Encrypted() bool { return s.Mounted() && s.volume != nil }

// Unsealed reports whether the TPM has given out the key of data from an earlier boot, be that mounted or not.
func (s *Store) Unsealed() bool { return s.unsealed }

// encrypt makes a new partition a LUKS volume, and returns the device inside it.
func (s *Store) encrypt(partition string) (string, error) {
	if !efi.SecureBoot() {
		return "", fmt.Errorf("it cannot be encrypted: %w; boot a signed image with Secure Boot on, or remove encryptData", errSecureBootOff)
	}
	s.volume = &luks.Volume{Device: partition, TPM: &s.tpm, Run: s.Run}
	if err := s.volume.Format(); err != nil {
		return "", fmt.Errorf("it cannot be encrypted: %w; fix that and restart, or remove encryptData", err)
	}
	return s.volume.Open(mappedName)
}

// decrypt returns the device that holds an old partition's file system. It locks the TPM before that is read.
func (s *Store) decrypt(partition string) (string, error) {
	if !luks.Is(partition) {
		s.lockTPM()
		return partition, nil
	}
	s.volume = &luks.Volume{Device: partition, TPM: &s.tpm, Run: s.Run}
	if s.tpm.Locked() {
		return "", fmt.Errorf("%s is encrypted, and opens only at the start of a boot: restart the machine", partition)
	}
	err := s.volume.Unseal()
	if s.sealed, s.unsealed = err != nil, err == nil; s.sealed {
		return "", fmt.Errorf("%s is locked: %w; undo the change and restart, or give `system unlock` the recovery key", partition, err)
	}
	if err := s.tpm.Lock(); err != nil {
		return "", err
	}
	return s.volume.Open(mappedName)
}

// lockTPM is for a boot that has no use for the TPM. Whoever logs in to it must not find it open.
func (s *Store) lockTPM() {
	if err := s.tpm.Lock(); err != nil {
		s.Log.Warn("cannot lock the TPM", "error", err)
	}
}

// NeedsRecoveryKey reports whether the partition is encrypted, and nobody was given a recovery key for it.
func (s *Store) NeedsRecoveryKey() bool {
	if !s.Encrypted() {
		return false
	}
	has, err := s.volume.HasRecoveryKey()
	return err == nil && !has
}

// NewRecoveryKey makes the recovery key, which is stored nowhere.
func (s *Store) NewRecoveryKey(replace bool) (string, error) {
	if !s.Encrypted() {
		return "", errors.New("no encrypted data partition is open: `system status` shows the data's state")
	}
	if has, err := s.volume.HasRecoveryKey(); err != nil {
		return "", err
	} else if has && !replace {
		return "", errors.New("the recovery key was shown already, and is stored nowhere: give --replace to make a new one and invalidate the old one")
	}
	return s.volume.NewRecoveryKey()
}

// Unlock takes the recovery key of a partition that the TPM did not open, so that the next boot opens it.
func (s *Store) Unlock(recoveryKey string) error {
	switch {
	case !s.sealed:
		return errors.New("the data partition is not locked: `system status` shows its state")
	case !efi.SecureBoot():
		return fmt.Errorf("%w: turn it on in the firmware's settings first", errSecureBootOff)
	}
	return s.volume.Reseal(recoveryKey)
}
