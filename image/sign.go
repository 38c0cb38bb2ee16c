package image

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os/exec"
	"slices"

	"github.com/berth/berth/appliance/config/seedfs"
)

// sign adds the checksums of a seed's files and of what they include, and a signature of those by an SSH key.
// An include that could not be fetched is nil.
func sign(ctx context.Context, files map[string][]byte, included [][]byte, key string, log io.Writer) error {
	var sums []byte
	for _, name := range slices.Sorted(maps.Keys(files)) {
		sums = fmt.Appendf(sums, "%x  %s\n", sha256.Sum256(files[name]), name)
	}
	for i, data := range included {
		if data == nil {
			return errors.New("an #include cannot be fetched from here, so it cannot be signed: paste its content in")
		}
		sums = fmt.Appendf(sums, "%x  include-%d\n", sha256.Sum256(data), i+1)
	}
	// OpenSSH's own program also signs with an agent, a passphrase or a hardware key.
	command := exec.CommandContext(ctx, "ssh-keygen", "-q", "-Y", "sign", "-n", seedfs.Namespace, "-f", key)
	command.Stdin, command.Stderr = bytes.NewReader(sums), log
	signed, err := command.Output()
	if err != nil {
		return fmt.Errorf("sign the seed with %s, which needs an SSH key and OpenSSH 8.1 or later: %w", key, err)
	}
	files[seedfs.Sums], files[seedfs.Signature] = sums, signed
	return nil
}
