// Package signaturetest signs for tests, with OpenSSH's own program.
package signaturetest

import (
	"bytes"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
)

// A Key is an operator's SSH key.
type Key struct {
	// Public is its line of authorized_keys.
	Public string
	file   string
}

// NewKey makes a key of one of ssh-keygen's types.
func NewKey(t testing.TB, kind string) Key {
	file := filepath.Join(t.TempDir(), "key")
	configtest.Run(t, "ssh-keygen", "-q", "-t", kind, "-N", "", "-C", "", "-f", file)
	return Key{Public: strings.TrimSpace(string(configtest.Load(t, file+".pub"))), file: file}
}

// Signer returns a function that signs for a namespace.
func (k Key) Signer(namespace string) func(message []byte) ([]byte, error) {
	return func(message []byte) ([]byte, error) {
		command := exec.Command("ssh-keygen", "-q", "-Y", "sign", "-n", namespace, "-f", k.file)
		command.Stdin = bytes.NewReader(message)
		return command.Output()
	}
}
