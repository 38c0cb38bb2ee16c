//go:build linux

package boot

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/berth/berth/appliance/config"
)

func TestHandOverKeepsWhatWasApplied(t *testing.T) {
	dir := t.TempDir()
	file, seed := filepath.Join(dir, "state/config.json"), config.Default()
	boot := func() []string {
		if err := handOver(seed, file, filepath.Join(dir, "record")); err != nil {
			t.Fatal(err)
		}
		return daemonArgs(file)
	}
	if !slices.Contains(boot(), ":7443") {
		t.Error("the control API is not opened to the network")
	}
	if err := os.WriteFile(file, []byte(`{"listen": ":9000"}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if slices.Contains(boot(), "--listen") {
		t.Error("an unchanged seed replaced the applied configuration")
	}
	seed.Hostname = "renamed"
	boot()
	if got, err := config.Load(file); err != nil || got.Hostname != "renamed" || got.Listen != "" {
		t.Errorf("after the seed changed, the daemon has %+v (%v)", got, err)
	}
}

func TestSSHReachesNoOtherRole(t *testing.T) {
	for _, args := range [][]string{{"serve"}, {"--state-dir", "/tmp", "serve"}, {"--postgres-helper"}} {
		if refuse(args) == nil {
			t.Errorf("%q is allowed", args)
		}
	}
	for _, args := range [][]string{{"--help"}, {"cluster", "create", "serve"}} {
		if err := refuse(args); err != nil {
			t.Errorf("%q: %v", args, err)
		}
	}
}
