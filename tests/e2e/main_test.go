//go:build linux

// Package e2e drives the built binary and a real kubectl, as a user would.
package e2e

import (
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// serve starts a daemon on a new host, beside the other tests.
func serve(t *testing.T, config string) *rig.Daemon {
	t.Helper()
	t.Parallel()
	return rig.NewHost(t).Serve(config)
}
