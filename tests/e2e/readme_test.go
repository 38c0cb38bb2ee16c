//go:build linux

package e2e

import (
	"bufio"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// The README has five blocks of commands. The last three flash a machine, and tests/boot runs those.
func TestReadme(t *testing.T) {
	t.Parallel()
	blocks := rig.ReadmeBlocks(t, "sh")
	if len(blocks) != 5 || !strings.HasPrefix(blocks[0], "make run ") {
		t.Fatalf("the README has commands that no test runs: %q", blocks)
	}
	host, checkout := rig.NewHost(t), t.TempDir()
	host.Env = []string{"BERTH=" + rig.Binary(), "DEMO_KUBECONFIG=" + host.File("")}
	rig.Check(t, os.Symlink(filepath.Dir(rig.Binary()), filepath.Join(checkout, "bin")))

	whileRunning(host, func(pods string) {
		rig.Contains(t, pods, "hello", "Running")
		host.Reach("demo").Kubectl("create", "namespace", "kept")
		terminal := host.Command("/bin/bash", "-ec", `PATH=$PATH:$0; `+blocks[1], filepath.Dir(rig.Program("kubectl")))
		terminal.Dir = checkout
		rig.Contains(t, host.Output(terminal), "kube-system", "demo", "web")
	})
	whileRunning(host, func(pods string) {
		rig.Contains(t, pods+host.Reach("demo").Kubectl("get", "namespaces"), "hello", "kept")
	})
}

// whileRunning does `make run`, without the set-up that it shares with `make test`. It hands on what the line that it prints gives.
func whileRunning(host *rig.Host, use func(pods string)) {
	run := host.Command("make", "--directory=../..", "--assume-old=deps", "run")
	run.Stderr, run.SysProcAttr = host.T.Output(), &syscall.SysProcAttr{Setpgid: true}
	output, err := run.StdoutPipe()
	rig.Check(host.T, err)
	host.Start(run)
	lines := bufio.NewScanner(output)
	for lines.Scan() && !strings.Contains(lines.Text(), "--kubeconfig") {
	}
	use(host.Output(host.Command("/bin/bash", "-c", lines.Text())))
	rig.Check(host.T, syscall.Kill(-run.Process.Pid, syscall.SIGINT))
	_ = run.Wait() // make ends by the signal, once the daemon has
	host.BerthFails("status", "no daemon")
}
