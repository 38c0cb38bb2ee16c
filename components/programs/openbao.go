package programs

import (
	"errors"
	"fmt"
	"os/exec"
)

// ErrNoOpenBao reports that no path is configured and the PATH has no bao. Berth has no source to fetch it from.
var ErrNoOpenBao = errors.New("this host has no `bao` program: install OpenBao from https://openbao.org/downloads on the daemon's PATH, " +
	"or set vault.program in the configuration to its path")

// FindOpenBao returns the real path of the configured program, or else of the bao on the PATH.
func FindOpenBao(configured string) (path string, err error) {
	if path = configured; path == "" {
		if path, err = exec.LookPath("bao"); err != nil {
			return "", ErrNoOpenBao
		}
	}
	if path, err = realProgram(path); err != nil {
		return "", fmt.Errorf("the `bao` program cannot be used (%w): set vault.program in the configuration to its path", err)
	}
	return path, nil
}
