//go:build linux

package boot

import (
	"slices"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
)

func TestControlAPIIsOpenedUnlessConfigured(t *testing.T) {
	if !slices.Contains(daemonArgs(configtest.Save(t, "config.json", "{}")), ":7443") {
		t.Error("the control API is not opened to the network")
	}
	if slices.Contains(daemonArgs(configtest.Save(t, "config.json", `{"listen": ":9000"}`)), "--listen") {
		t.Error("the configured address is overridden")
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
