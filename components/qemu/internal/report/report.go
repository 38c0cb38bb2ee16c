// Package report reads what a guest says about itself. A guest is a stranger's, so all of it is checked.
package report

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"
)

// The market's limits.
const (
	maxAddress  = 2048
	maxHostKeys = 8
)

// HostKey is a key of the guest's sshd, in the form of the market's vm.hostKeys event.
type HostKey struct {
	Type string `json:"type"`
	// PublicKey is the base64 blob alone.
	PublicKey   string `json:"publicKey"`
	Fingerprint string `json:"fingerprint"`
}

// Address returns the first line of text.
func Address(text []byte) (string, error) {
	line, _, _ := strings.Cut(strings.TrimPrefix(string(text), "\ufeff"), "\n")
	line = strings.TrimSpace(line)
	if line == "" || len(line) > maxAddress || strings.ContainsFunc(line, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", fmt.Errorf("the first line of /run/guest-fqdn must be 1 to %d printable ASCII characters without blanks", maxAddress)
	}
	return line, nil
}

// SameEndpoint reports whether two addresses lead to the same listener. An iroh ticket starts with the listener's key,
// and goes on with its relay and its IP addresses, which may change.
func SameEndpoint(a, b string) bool {
	key := regexp.MustCompile(`^(?:iroh://)?(endpoint[a-z2-7]{52}).*`)
	return key.ReplaceAllString(a, "$1") == key.ReplaceAllString(b, "$1")
}

// HostKeys returns the first key of each type from lines in the format of sshd's .pub files.
func HostKeys(text []byte) ([]HostKey, error) {
	var keys []HostKey
	has := func(kind string) bool {
		return slices.ContainsFunc(keys, func(k HostKey) bool { return k.Type == kind })
	}
	for line := range bytes.Lines(text) {
		// A key of a type that is not known here is no reason to withhold the others.
		key, _, _, _, err := ssh.ParseAuthorizedKey(line)
		if _, certificate := key.(*ssh.Certificate); err != nil || certificate || has(key.Type()) {
			continue
		}
		blob := base64.StdEncoding.EncodeToString(key.Marshal())
		keys = append(keys, HostKey{Type: key.Type(), PublicKey: blob, Fingerprint: ssh.FingerprintSHA256(key)})
	}
	if !has(ssh.KeyAlgoED25519) || len(keys) > maxHostKeys {
		return nil, errors.New("the host keys must be at most 8, with one of type ssh-ed25519 among them")
	}
	return keys, nil
}
