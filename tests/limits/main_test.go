//go:build linux

// Package limits gives the built binary input that is endless, or that unfolds to far more than it looks, under a cap on its memory.
// Whatever took such input whole would die of the cap. Most limits on counts and rates have tests in their own packages.
package limits

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// memoryCap bounds a process's writable memory, touched or not.
const memoryCap = 512 << 20

func TestMain(m *testing.M) { rig.Main(m) }

// capped puts a command under the cap. Its threads' stacks count, so their number must not follow the machine's size.
func capped(h *rig.Host, cmd *exec.Cmd) *exec.Cmd {
	under := h.Command("prlimit", append([]string{fmt.Sprint("--data=", memoryCap)}, cmd.Args...)...)
	under.Env = append(under.Env, "GOMAXPROCS=2")
	return under
}

// An endless reader repeats a text after its head.
type endless struct {
	head, text string
	given      int
}

func (e *endless) Read(p []byte) (int, error) {
	n := copy(p, e.head)
	e.head = e.head[n:]
	for ; n < len(p); n++ {
		p[n] = e.text[e.given%len(e.text)]
		e.given++
	}
	return n, nil
}
