//go:build linux

package e2e

import (
	"bufio"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// TestMakeRun covers what `make run` does after the set-up that it shares with `make test`.
func TestMakeRun(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t)
	host.Env = []string{"BERTH=" + rig.Binary(), "DEMO_KUBECONFIG=" + host.File("")}
	// The second run finds what the first one made.
	for _, round := range []struct{ finds, makes string }{{"kube-system", "kept"}, {"kept", "more"}} {
		demo := host.Command("../../.ci/demo")
		demo.Stderr, demo.SysProcAttr = t.Output(), &syscall.SysProcAttr{Setpgid: true}
		output, err := demo.StdoutPipe()
		rig.Check(t, err)
		host.Start(demo)
		lines := bufio.NewScanner(output)
		for lines.Scan() && !strings.Contains(lines.Text(), "--kubeconfig") {
		}
		rig.Contains(t, host.Output(host.Command("/bin/bash", "-c", lines.Text())), round.finds)
		host.Reach("demo").Kubectl("create", "namespace", round.makes)
		rig.Check(t, syscall.Kill(-demo.Process.Pid, syscall.SIGINT))
		rig.Check(t, demo.Wait())
		host.BerthFails("status", "no daemon")
	}
}
