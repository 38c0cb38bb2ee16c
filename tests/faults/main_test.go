//go:build linux

// Package faults breaks what the built binary depends on, and checks what its users see. The quick tests are part of make test.
// Those behind the tag vm take minutes each, and make test-faults runs them all.
package faults

import (
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
