//go:build linux

// Package tpm seals a secret to a TPM 2.0, so that only the start of a boot that Secure Boot allowed can read it.
//
// The policy has three registers. PCR 7 holds Secure Boot's state and the certificate that the kernel image was
// checked with, so every image from the same key qualifies. PCR 12 holds what the loader added to that image. PCR 15
// must be zero, and Lock extends it: a thief who boots the same image on data of their own, and logs in, comes too late.
package tpm

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"

	"github.com/google/go-tpm/tpm2"
	"github.com/google/go-tpm/tpm2/transport"
	"github.com/google/go-tpm/tpm2/transport/linuxtpm"
)

const (
	device    = "/dev/tpmrm0"
	lockPCR   = 15
	nonceSize = 16
)

// errMissing means that the machine has no TPM 2.0.
var errMissing = errors.New("this machine has no TPM 2.0")

// Sealed is a secret that only the TPM which sealed it can open.
type Sealed struct {
	Public  []byte `json:"public"`
	Private []byte `json:"private"`
}

// A Chip is the machine's TPM, for one goroutine at a time.
type Chip struct {
	// Open replaces the kernel's device.
	Open func() (transport.TPMCloser, error)

	locked bool
	// foreign is set if something before Berth had extended the lock's register.
	foreign bool
}

func (c *Chip) use(work func(transport.TPM) error) error {
	open := c.Open
	if open == nil {
		open = func() (transport.TPMCloser, error) { return linuxtpm.Open(device) }
	}
	t, err := open()
	if errors.Is(err, fs.ErrNotExist) {
		return errMissing
	} else if err != nil {
		return fmt.Errorf("open the TPM: %w", err)
	}
	defer t.Close()
	return work(t)
}

func selection() tpm2.TPMLPCRSelection {
	return tpm2.TPMLPCRSelection{PCRSelections: []tpm2.TPMSPCRSelection{
		{Hash: tpm2.TPMAlgSHA256, PCRSelect: tpm2.PCClientCompatible.PCRs(7, 12, lockPCR)},
	}}
}

// registers returns those of the policy, in order.
func registers(t transport.TPM) (values [3][sha256.Size]byte, err error) {
	read, err := tpm2.PCRRead{PCRSelectionIn: selection()}.Execute(t)
	if err != nil {
		return values, fmt.Errorf("read the TPM's registers: %w", err)
	}
	for i, digest := range read.PCRValues.Digests[:min(len(values), len(read.PCRValues.Digests))] {
		copy(values[i][:], digest.Buffer)
	}
	return values, nil
}

// Locked reports whether Lock has been called, after which Unseal fails until the next boot.
func (c *Chip) Locked() bool { return c.locked }

// Lock makes every sealed secret unreadable for the rest of the boot. Without a TPM it does nothing.
func (c *Chip) Lock() error {
	if c.locked {
		return nil
	}
	err := c.use(func(t transport.TPM) error {
		values, err := registers(t)
		if err != nil {
			return err
		}
		c.foreign = values[2] != [sha256.Size]byte{}
		event := sha256.Sum256([]byte("Berth has left its early boot"))
		_, err = tpm2.PCRExtend{
			PCRHandle: tpm2.AuthHandle{Handle: lockPCR, Auth: tpm2.PasswordAuth(nil)},
			Digests:   tpm2.TPMLDigestValues{Digests: []tpm2.TPMTHA{{HashAlg: tpm2.TPMAlgSHA256, Digest: event[:]}}},
		}.Execute(t)
		return err
	})
	if err != nil && !errors.Is(err, errMissing) {
		return fmt.Errorf("lock the TPM: %w", err)
	}
	c.locked = true
	return nil
}

// A parent is the storage key, which the TPM derives anew each time. Sessions are salted with it, so that a secret
// never crosses the bus in the clear.
type parent struct {
	handle tpm2.NamedHandle
	salted tpm2.AuthOption
}

func (c *Chip) withParent(work func(transport.TPM, parent) error) error {
	return c.use(func(t transport.TPM) error {
		made, err := tpm2.CreatePrimary{PrimaryHandle: tpm2.TPMRHOwner, InPublic: tpm2.New2B(tpm2.ECCSRKTemplate)}.Execute(t)
		if err != nil {
			return fmt.Errorf("make the TPM's storage key (clear the TPM if it has an owner's password): %w", err)
		}
		defer flush(t, made.ObjectHandle)
		public, err := made.OutPublic.Contents()
		if err != nil {
			return err
		}
		return work(t, parent{tpm2.NamedHandle{Handle: made.ObjectHandle, Name: made.Name}, tpm2.Salted(made.ObjectHandle, *public)})
	})
}

// flush needs no check: the kernel drops what is left when the device is closed.
func flush(t transport.TPM, handle tpm2.TPMHandle) {
	_, _ = tpm2.FlushContext{FlushHandle: handle}.Execute(t)
}

// Seal seals a secret for the start of boots like this one. It works after Lock too.
func (c *Chip) Seal(secret []byte) (sealed Sealed, err error) {
	err = c.withParent(func(t transport.TPM, p parent) error {
		values, err := registers(t)
		var zero [sha256.Size]byte
		switch {
		case err != nil:
			return err
		case values[0] == zero:
			return errors.New("the firmware does not record Secure Boot's state in the TPM: turn on the TPM's SHA-256 bank in its settings")
		case c.foreign:
			return errors.New("the firmware or a loader uses the TPM's PCR 15, which Berth needs: start Berth directly from the firmware")
		}
		digest := sha256.Sum256(bytes.Join([][]byte{values[0][:], values[1][:], zero[:]}, nil))
		policy, err := tpm2.NewPolicyCalculator(tpm2.TPMAlgSHA256)
		if err == nil {
			err = tpm2.PolicyPCR{Pcrs: selection(), PcrDigest: tpm2.TPM2BDigest{Buffer: digest[:]}}.Update(policy)
		}
		if err != nil {
			return err
		}
		made, err := tpm2.Create{
			ParentHandle: tpm2.AuthHandle{
				Handle: p.handle.Handle, Name: p.handle.Name,
				Auth: tpm2.HMAC(tpm2.TPMAlgSHA256, nonceSize, p.salted, tpm2.AESEncryption(128, tpm2.EncryptIn)),
			},
			InSensitive: tpm2.TPM2BSensitiveCreate{Sensitive: &tpm2.TPMSSensitiveCreate{
				Data: tpm2.NewTPMUSensitiveCreate(&tpm2.TPM2BSensitiveData{Buffer: secret}),
			}},
			// Without UserWithAuth, only the policy opens it. With NoDA, power cuts do not count as guesses.
			InPublic: tpm2.New2B(tpm2.TPMTPublic{
				Type: tpm2.TPMAlgKeyedHash, NameAlg: tpm2.TPMAlgSHA256, AuthPolicy: tpm2.TPM2BDigest{Buffer: policy.Hash().Digest},
				ObjectAttributes: tpm2.TPMAObject{FixedTPM: true, FixedParent: true, AdminWithPolicy: true, NoDA: true},
			}),
		}.Execute(t)
		if err != nil {
			return fmt.Errorf("seal the key: %w", err)
		}
		sealed = Sealed{Public: made.OutPublic.Bytes(), Private: made.OutPrivate.Buffer}
		return nil
	})
	return sealed, err
}

// Unseal returns the secret, if the machine booted as it did for Seal and is not locked yet.
func (c *Chip) Unseal(sealed Sealed) (secret []byte, err error) {
	err = c.withParent(func(t transport.TPM, p parent) error {
		loaded, err := tpm2.Load{
			ParentHandle: p.handle,
			InPublic:     tpm2.BytesAs2B[tpm2.TPMTPublic](sealed.Public), InPrivate: tpm2.TPM2BPrivate{Buffer: sealed.Private},
		}.Execute(t)
		if err != nil {
			return fmt.Errorf("its key was sealed by another TPM, or this one was cleared (%w)", err)
		}
		defer flush(t, loaded.ObjectHandle)
		session, end, err := tpm2.PolicySession(t, tpm2.TPMAlgSHA256, nonceSize, p.salted, tpm2.AESEncryption(128, tpm2.EncryptOut))
		if err != nil {
			return fmt.Errorf("start a session with the TPM: %w", err)
		}
		defer end() //nolint:errcheck // as in flush
		if _, err := (tpm2.PolicyPCR{PolicySession: session.Handle(), Pcrs: selection()}).Execute(t); err != nil {
			return fmt.Errorf("check the TPM's PCR policy: %w", err)
		}
		opened, err := tpm2.Unseal{ItemHandle: tpm2.AuthHandle{Handle: loaded.ObjectHandle, Name: loaded.Name, Auth: session}}.Execute(t)
		if errors.Is(err, tpm2.TPMRCPolicyFail) {
			return errors.New("the TPM withholds its key, because Secure Boot's settings or the image's signer have changed")
		} else if err != nil {
			return fmt.Errorf("unseal its key: %w", err)
		}
		secret = opened.OutData.Buffer
		return nil
	})
	return secret, err
}
