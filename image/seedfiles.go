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
	"strings"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/internal/bounded"
)

// seedPaths are the operator's files. Only userData is required.
type seedPaths struct{ userData, metaData, networkConfig, signingKey string }

// read checks the files as the machine will, and returns them unchanged, by their names in a seed.
func (s seedPaths) read(ctx context.Context, log io.Writer) (map[string][]byte, error) {
	files := map[string][]byte{seedfs.MetaData: []byte("instance-id: nocloud\n")}
	var meta *config.MetaData
	var included [][]byte
	for _, file := range []struct {
		path, name string
		check      func(data []byte) (warnings []string, err error)
	}{
		{s.metaData, seedfs.MetaData, func(data []byte) (_ []string, err error) {
			meta, err = config.ParseMetaData(data)
			return nil, err
		}},
		{s.networkConfig, seedfs.NetworkConfig, func(data []byte) ([]string, error) {
			_, warnings, err := netconfig.Parse(data)
			return warnings, err
		}},
		{s.userData, seedfs.UserData, func(data []byte) ([]string, error) { return checkUserData(ctx, data, meta, &included) }},
	} {
		if file.path == "" && file.name != seedfs.UserData {
			continue
		}
		// It may be a pipe, so that user data with secrets need not be saved.
		data, err := bounded.ReadFile(file.path, config.MaxSize)
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", file.name, err)
		}
		warnings, err := file.check(data)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file.path, err)
		}
		for _, warning := range warnings {
			fmt.Fprintf(log, "warning: %s: %s\n", file.path, warning)
		}
		files[file.name] = data
	}
	if s.signingKey == "" {
		return files, nil
	}
	return files, sign(ctx, files, included, s.signingKey, log)
}

// includeTimeout is for all includes together, as on the machine.
const includeTimeout = time.Minute

// checkUserData adds what it fetches to fetched.
func checkUserData(ctx context.Context, data []byte, meta *config.MetaData, fetched *[][]byte) ([]string, error) {
	if len(bytes.TrimSpace(data)) == 0 {
		return nil, errors.New("it is empty: write a #cloud-config with ssh_authorized_keys")
	}
	ctx, cancel := context.WithTimeout(ctx, includeTimeout)
	defer cancel()
	var unchecked []string
	reader := config.Reader{MetaData: meta, Fetch: func(address string) ([]byte, error) {
		if !strings.HasPrefix(strings.ToLower(address), "http") {
			return nil, errors.New("the machine will not have this computer's files: paste the content in, or give an http or https URL")
		}
		included, err := config.Fetch(ctx, address)
		*fetched = append(*fetched, included)
		if errors.Is(err, config.ErrUnavailable) {
			// It may be a server that only the machine can reach.
			unchecked = append(unchecked, fmt.Sprintf("an #include is not checked: %v", err))
			return nil, nil
		}
		return included, err
	}}
	cfg, warnings, err := reader.Read(data)
	if err != nil {
		return nil, err
	}
	if len(cfg.SSHAuthorizedKeys) == 0 && len(unchecked) == 0 {
		warnings = append(warnings, config.NobodyCanLogIn)
	}
	return append(warnings, unchecked...), nil
}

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
