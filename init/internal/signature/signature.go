// Package signature checks the signatures that `ssh-keygen -Y sign` makes.
package signature

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/hiddeco/sshsig"
	"golang.org/x/crypto/ssh"
)

// ErrChanged means that a trusted key signed something else than the message.
var ErrChanged = errors.New("it was changed after it was signed")

// ForeignError names a signer who is not trusted.
type ForeignError struct{ Fingerprint string }

func (e *ForeignError) Error() string {
	return "it is signed by the key " + e.Fingerprint + ", which this machine does not trust"
}

// Verify checks that one of the keys, which are lines of authorized_keys, signed the message for the namespace.
func Verify(message, armored []byte, namespace string, keys []string) error {
	signed, err := sshsig.Unarmor(bytes.TrimPrefix(armored, []byte("\uFEFF")))
	if err != nil {
		return errors.New("its signature is damaged")
	}
	for _, line := range keys {
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(line))
		if err != nil || !bytes.Equal(key.Marshal(), signed.PublicKey.Marshal()) {
			continue
		}
		if signed.Namespace != namespace {
			return fmt.Errorf("it is signed for %.40q, and not for %q", signed.Namespace, namespace)
		}
		if sshsig.Verify(bytes.NewReader(message), signed, key, signed.HashAlgorithm, namespace) != nil {
			return ErrChanged
		}
		return nil
	}
	return &ForeignError{Fingerprint: ssh.FingerprintSHA256(signed.PublicKey)}
}
