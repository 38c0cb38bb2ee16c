package programs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"path/filepath"
	"runtime"
)

// DumbpipeRelease is the release of n0's dumbpipe that Berth runs, and that the market's other peers run.
const DumbpipeRelease = "0.39.0"

const dumbpipe = "dumbpipe"

// DumbpipeArchives returns n0's builds for Linux, by what `uname -m` prints. Each holds the static program as ./dumbpipe.
func DumbpipeArchives() map[string]Archive {
	const prefix = "https://github.com/n0-computer/dumbpipe/releases/download/v" + DumbpipeRelease + "/dumbpipe-v" + DumbpipeRelease + "-linux-"
	return map[string]Archive{
		"x86_64":  {prefix + "x86_64.tar.gz", "9ac5e71983eba4cf4f47e92e4694dad0f0133abba4f14dd2a2a8428cece88fef"},
		"aarch64": {prefix + "aarch64.tar.gz", "8cd099afe80c69ac58bfbc975b28e29d41caea141f3dd396457345a739836a0e"},
	}
}

func dumbpipeDir(under string) string { return release{dumbpipe, DumbpipeRelease}.dir(under) }

// FindDumbpipe returns the real path of the configured program, the image's, the cache's or the one on the PATH, without using the network.
func (c Cache) FindDumbpipe(configured string) (string, error) {
	if configured != "" {
		program, err := realProgram(configured)
		if err != nil {
			return "", fmt.Errorf("market.dumbpipe names %s, but %w; name n0's dumbpipe %s, or remove the setting", configured, err, DumbpipeRelease)
		}
		return program, nil
	}
	candidates := []string{filepath.Join(dumbpipeDir(imageDir), dumbpipe), filepath.Join(dumbpipeDir(string(c)), dumbpipe)}
	if onPath, err := exec.LookPath(dumbpipe); err == nil {
		candidates = append(candidates, onPath)
	}
	for _, candidate := range candidates {
		if program, err := realProgram(candidate); !errors.Is(err, fs.ErrNotExist) {
			return program, err
		}
	}
	return "", fmt.Errorf("dumbpipe %s is %w: run `berth deps install --iroh`, or name the program in market.dumbpipe", DumbpipeRelease, ErrMissing)
}

// Dumbpipe is like FindDumbpipe, but fetches n0's release if the program is missing. Report may be nil.
func (c Cache) Dumbpipe(ctx context.Context, configured string, report Progress) (string, error) {
	machine := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	return c.installDumbpipe(ctx, configured, DumbpipeArchives()[machine], report)
}

func (c Cache) installDumbpipe(ctx context.Context, configured string, from Archive, report Progress) (string, error) {
	find := func() (string, error) { return c.FindDumbpipe(configured) }
	return findOrFetch(ctx, c, find, func(scratch string, _ error) error {
		if err := (release{dumbpipe, DumbpipeRelease}).fetch(ctx, c, scratch, from, report); err != nil {
			return fmt.Errorf("cannot get dumbpipe %s: check the network, or build it with `cargo install --locked dumbpipe@%[1]s`"+
				" and name it in market.dumbpipe (%w)", DumbpipeRelease, err)
		}
		return nil
	})
}
