package programs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"runtime"
)

// OpenBaoRelease is the release of OpenBao that Berth fetches for a host that has none.
const OpenBaoRelease = "2.7.1"

const bao = "bao"

func openBao() release { return release{bao, OpenBaoRelease} }

// OpenBaoArchive returns the OpenBao project's build for Linux on a Go architecture, or nothing if it has none.
func OpenBaoArchive(arch string) Archive {
	const prefix = "https://github.com/openbao/openbao/releases/download/v" + OpenBaoRelease + "/openbao_" + OpenBaoRelease + "_linux_"
	return map[string]Archive{
		"amd64": {prefix + "amd64.tar.gz", "0e2f1ce10d124e03112b50dd2fbec6b78003783253bc3a91587938f39d1e2243"},
		"arm64": {prefix + "arm64.tar.gz", "2b3807d90f224df05d4fe1fdede7f052d2227596c648a56bd291381f8fd01840"},
	}[arch]
}

// FindOpenBao returns the real path of the configured program, the one on the PATH, the image's or the cache's, without using the network.
// The host's own comes before the cache's because it may be newer, and an older OpenBao may not read what a newer one stored.
func (c Cache) FindOpenBao(configured string) (string, error) {
	if configured == "" {
		configured, _ = exec.LookPath(bao)
	}
	if configured == "" {
		return findOpenBaoRelease(imageDir, string(c))
	}
	program, err := realProgram(configured)
	if err != nil {
		return "", fmt.Errorf("the `bao` program cannot be used (%w): set vault.program in the configuration to its path", err)
	}
	return program, nil
}

func findOpenBaoRelease(under ...string) (string, error) {
	for _, dir := range under {
		if program, err := realProgram(openBao().path(dir)); !errors.Is(err, fs.ErrNotExist) {
			return program, err
		}
	}
	return "", fmt.Errorf("OpenBao is %w: run `berth deps install --vault`, or name its `bao` program in vault.program", ErrMissing)
}

// OpenBao is like FindOpenBao, but fetches the project's release if the program is missing. Report may be nil.
func (c Cache) OpenBao(ctx context.Context, configured string, report Progress) (string, error) {
	if program, err := c.FindOpenBao(configured); !errors.Is(err, ErrMissing) {
		return program, err
	}
	return c.FetchOpenBao(ctx, OpenBaoArchive(runtime.GOARCH), report)
}

// FetchOpenBao returns the cache's copy of the release, and fetches that first if need be. It never returns another program of the host's.
func (c Cache) FetchOpenBao(ctx context.Context, from Archive, report Progress) (string, error) {
	find := func() (string, error) { return findOpenBaoRelease(string(c)) }
	return findOrFetch(ctx, c, find, func(scratch string, _ error) error {
		if err := openBao().fetch(ctx, c, scratch, from, report); err != nil {
			return fmt.Errorf("cannot get OpenBao %s: check the network, or install it from https://openbao.org/downloads"+
				" and name its `bao` program in vault.program (%w)", OpenBaoRelease, err)
		}
		return nil
	})
}
