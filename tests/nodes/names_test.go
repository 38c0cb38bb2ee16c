//go:build linux

package nodes

import (
	"os/exec"

	"github.com/berth/berth/tests/internal/rig"
)

type machine struct {
	*rig.Machine
	dir string
}

type agent struct {
	*machine
	ended  chan error
	signal func(name string)
}

func newMachine(h *rig.Host) *machine {
	m := rig.NewMachine(h)
	return &machine{m, m.Dir}
}

func (m *machine) shell(script string) *exec.Cmd { return m.Shell(script) }

func (m *machine) start(line string) agent {
	a := m.StartAgent(line)
	return agent{m, a.Ended, a.Signal}
}
