package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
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
		data, err := readFile(file.path)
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

// readFile also takes a pipe, so that user data with secrets need not be saved.
func readFile(path string) ([]byte, error) { return bounded.ReadFile(path, config.MaxSize) }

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
		warnings = append(warnings, "there is no key under ssh_authorized_keys, so nobody will be able to manage the machine")
	}
	return append(warnings, unchecked...), nil
}
