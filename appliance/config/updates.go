package config

import (
	"fmt"
	"strings"

	"golang.org/x/crypto/ssh"
)

// updateKeys never quotes a line, which may be a private key.
func (c *checker) updateKeys(keys []string) {
	for i := range keys {
		keys[i] = strings.TrimSpace(keys[i])
		_, _, options, _, err := ssh.ParseAuthorizedKey([]byte(keys[i]))
		c.require(err == nil && len(options) == 0 && !strings.Contains(keys[i], "\n"), fmt.Sprintf("updateKeys[%d]", i),
			"this is not an SSH public key: give the whole line of one .pub file, like ssh-ed25519 AAAA... you@host")
	}
}
