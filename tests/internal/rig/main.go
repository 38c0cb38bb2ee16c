//go:build linux

// Package rig runs the built binary for tests. Every Host is a network namespace with no uplink, and the whole
// test process lives in namespaces of its own, so that whatever it started ends with it.
package rig

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const (
	binaryVariable = "BERTH_TEST_BINARY"
	// builtVariable is how make says that it has just built Berth, and where.
	builtVariable = "BERTH_TEST_BUILT"
	// Patience is how long a test waits for anything. It is no measure of speed.
	Patience = 4 * time.Minute
)

// Binary returns the path of the program under test.
func Binary() string { return os.Getenv(binaryVariable) }

// Main is a package's TestMain. It builds Berth, fetches its programs, and runs the tests cut off from the machine.
func Main(m *testing.M) {
	run := runInside
	if Binary() == "" {
		run = runOutside
	}
	code, err := run(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, "cannot run the tests:", err)
		code = 1
	}
	os.Exit(code)
}

func runOutside(*testing.M) (int, error) {
	if os.Geteuid() != 0 {
		return 0, errors.New("they need root, for namespaces and cgroups")
	}
	dir, err := os.MkdirTemp("", "berth-test-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	// PostgreSQL's user runs the binary too.
	binary := filepath.Join(dir, "berth")
	if err := os.Chmod(dir, 0o755); err != nil {
		return 0, err
	}
	build := []string{"go", "build", "-trimpath", "-ldflags=-s -w", "-o", binary, "github.com/berth/berth"}
	if built := os.Getenv(builtVariable); built != "" {
		build = []string{"install", built, binary}
	}
	for _, args := range [][]string{build, {binary, "deps", "install", "--state-dir", dir}} {
		step := exec.Command(args[0], args[1:]...)
		step.Env = append(os.Environ(), "CGO_ENABLED=0")
		if output, err := step.CombinedOutput(); err != nil {
			return 0, fmt.Errorf("%v: %w: %s", args, err, output)
		}
	}
	// The shell stays as the namespace's init, and reaps the processes that outlive a daemon.
	inside := exec.Command("/bin/sh", append([]string{"-c", `"$@"; exit $?`, "sh"}, os.Args...)...)
	inside.Env = append(os.Environ(), binaryVariable+"="+binary, "TMPDIR="+dir)
	inside.Stdout, inside.Stderr = os.Stdout, os.Stderr
	inside.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWPID, Unshareflags: unix.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL,
	}
	if err := inside.Run(); inside.ProcessState == nil {
		return 0, err
	}
	return inside.ProcessState.ExitCode(), nil
}

func runInside(m *testing.M) (int, error) {
	for target, fsType := range map[string]string{"/proc": "proc", "/run/berth": "tmpfs", "/var/lib/berth-host": "tmpfs"} {
		if err := errors.Join(os.MkdirAll(target, 0o755), unix.Mount(fsType, target, fsType, 0, "")); err != nil {
			return 0, fmt.Errorf("mount %s: %w", target, err)
		}
	}
	return m.Run(), nil
}

// Eventually waits until look returns nil, and fails the test with its last error if it never does.
// Most looks start a program, which takes the processor from what is awaited, so they get rarer in a long wait.
func Eventually(t testing.TB, look func() error) {
	t.Helper()
	for began := time.Now(); ; time.Sleep(min(200*time.Millisecond+time.Since(began)/10, time.Second)) {
		err := look()
		if err == nil {
			return
		}
		if time.Since(began) > Patience {
			t.Fatalf("still after %s: %v", Patience, err)
		}
	}
}

// Check fails the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Contains fails the test unless a text has each of the words.
func Contains(t testing.TB, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("want %q in:\n%.8000s", word, text)
		}
	}
}
