//go:build vm

// Package boot_test boots out/berth.raw in QEMU through OVMF, and uses it as an operator would: with the console, ssh
// and kubectl. `make test-vm` builds the image and runs it.
package boot_test

import (
	"bytes"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

const (
	imageFile = "../../out/berth.raw"
	berth     = "../../bin/berth"
	// patience bounds each wait. It is for an emulated processor on a busy host, and says nothing about speed.
	patience = 15 * time.Minute
)

func TestMain(m *testing.M) { rig.Main(m) }

// result is how a program ended.
type result struct {
	stdout, stderr string
	code           int
}

func (r result) err() error {
	if r.code == 0 {
		return nil
	}
	return fmt.Errorf("exit code %d: %.500s%s", r.code, r.stdout, r.stderr)
}

// must returns the output of a program that had to succeed.
func (r result) must(t testing.TB) string {
	t.Helper()
	if err := r.err(); err != nil {
		t.Fatal(err)
	}
	return r.stdout
}

// mustFail checks that a program failed, and said why on standard error.
func (r result) mustFail(t testing.TB, why string) {
	t.Helper()
	if r.code == 0 || !strings.Contains(r.stderr, why) {
		t.Fatalf("got %+v, want a failure that says %q", r, why)
	}
}

func run(stdin string, args ...string) result {
	command := exec.Command("timeout", append([]string{fmt.Sprint(patience.Seconds())}, args...)...)
	var stdout, stderr bytes.Buffer
	command.Stdin, command.Stdout, command.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := command.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		return result{stderr: err.Error(), code: -1}
	}
	return result{stdout.String(), stderr.String(), command.ProcessState.ExitCode()}
}

func kubectl(kubeconfig string, args ...string) result {
	return run("", append([]string{rig.Program("kubectl"), "--kubeconfig", kubeconfig, "--cache-dir", kubeconfig + ".cache", "--request-timeout", "2m"}, args...)...)
}

// A story is a test whose steps build on each other, so it ends with the first that fails.
type story struct{ *testing.T }

func (s story) step(name string, do func(t *testing.T)) {
	if !s.Run(name, do) {
		s.FailNow()
	}
}
