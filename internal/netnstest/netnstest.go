//go:build linux

// Package netnstest runs a package's tests in a network namespace with loopback and no way out.
package netnstest

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
)

const insideVariable = "BERTH_TEST_INSIDE"

// Main is such a package's TestMain.
func Main(m *testing.M) {
	var err error
	if os.Getenv(insideVariable) == "" {
		tests := exec.Command("/proc/self/exe", os.Args[1:]...)
		tests.Env, tests.Stdout, tests.Stderr = append(os.Environ(), insideVariable+"=1"), os.Stdout, os.Stderr
		tests.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		err = tests.Run()
	} else if err = netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}); err == nil {
		os.Exit(m.Run())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
