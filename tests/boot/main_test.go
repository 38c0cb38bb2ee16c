//go:build vm

// Package boot_test boots out/berth.raw in QEMU through OVMF, and uses it as an operator would: with the console, ssh
// and kubectl. `make test-vm` builds the image and runs it.
package boot_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config"
)

const (
	imageFile = "../../out/berth.raw"
	berth     = "../../bin/berth"
	// patience bounds each wait. It is for an emulated processor on a busy host, and says nothing about speed.
	patience = 15 * time.Minute
)

// TestMain runs the tests in a network namespace that has no way out.
func TestMain(m *testing.M) {
	const marker = "BERTH_BOOT_TEST_ISOLATED"
	if os.Getenv(marker) != "" {
		os.Exit(m.Run())
	}
	again := exec.Command("/proc/self/exe", os.Args[1:]...)
	again.Env = append(os.Environ(), marker+"=1")
	again.Stdout, again.Stderr = os.Stdout, os.Stderr
	// As the first process of a PID namespace, the tests take every QEMU with them however they end.
	again.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWPID, Pdeathsig: syscall.SIGKILL}
	if err := again.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "the boot tests, which need root, failed:", err)
		os.Exit(1)
	}
}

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
	// `make image` leaves kubectl in the cache, with the programs that go into the image.
	program := filepath.Join(cmp.Or(os.Getenv("BERTH_CACHE_DIR"), "/var/cache/berth"), "kubernetes", config.Default().Kubernetes.Version, "kubectl")
	return run("", append([]string{program, "--kubeconfig", kubeconfig, "--cache-dir", kubeconfig + ".cache", "--request-timeout", "2m"}, args...)...)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%.4000s", part, text)
		}
	}
}

// A story is a test whose steps build on each other, so it ends with the first that fails.
type story struct{ *testing.T }

func (s story) step(name string, do func(t *testing.T)) {
	if !s.Run(name, do) {
		s.FailNow()
	}
}
