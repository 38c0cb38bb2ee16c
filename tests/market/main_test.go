//go:build linux

// Package market trades on a local market through the built binary. The tests that boot guests need the tag vm.
package market

import (
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
