//go:build vm

package boot_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// TestReadme flashes a stick, boots it and installs it, with the README's own words.
func TestReadme(t *testing.T) {
	t.Parallel()
	m, blocks := newMachine(t, 40), rig.ReadmeBlocks(t, "sh")[2:]
	if blocks[0] != "make image\n" {
		t.Fatalf("the README builds the image with %q, and the tests with make image", blocks[0])
	}
	m.serveDHCP(t)
	m.blank(t, "stick", "6G")
	m.blank(t, "internal", "6G")
	for _, dir := range []string{"bin", "out"} {
		built, err := filepath.Abs("../../" + dir)
		rig.Check(t, err)
		rig.Check(t, os.Symlink(built, m.path(dir)))
	}
	key, err := os.ReadFile(m.path("key.pub"))
	rig.Check(t, err)
	m.write(t, "user-data.yaml", regexp.MustCompile(`ssh-ed25519 .*\n`).ReplaceAllString(rig.ReadmeBlocks(t, "yaml")[0], string(key))+slowStart)
	// The test's network has no resolver for mDNS, which TestTwoMachines asks itself.
	terminal := fmt.Sprintf(`cd %q; ssh() { command ssh -F /dev/null -i key -o UserKnownHostsFile=known_hosts -o HostName=%s "$@"; }; `, m.dir, m.address(10))

	run("yes\n", "bash", "-ec", terminal+strings.ReplaceAll(blocks[1], "/dev/sdX", "stick")).must(t)
	m.powerOn(t, m.drive("stick", "usb-storage,bootindex=0"), m.drive("internal", "nvme"))
	m.awaitSSH(t)
	m.expect(t, "Machine +pier-1")
	m.expect(t, "Cluster +web +Ready")
	rig.Contains(t, run("", "bash", "-ec", terminal+blocks[2]).must(t), "Berth is on /dev/nvme0n1")
	rig.Contains(t, m.kubectl(t, m.path("web.kubeconfig"), "get", "namespaces"), "kube-system")
}
