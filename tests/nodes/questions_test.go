//go:build linux

package nodes

import (
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/creack/pty"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// answer runs a command of Berth's in a terminal, and types a line.
func (c cluster) answer(line string, args ...string) rig.Result {
	keyboard, terminal, err := pty.Open()
	rig.Check(c.T, err)
	defer keyboard.Close()
	defer terminal.Close()
	_, err = io.WriteString(keyboard, line+"\n")
	rig.Check(c.T, err)
	cmd := c.Command(rig.Binary(), args...)
	cmd.Stdin = terminal
	return c.Run(cmd)
}

// giveVolume puts a volume on the rented node that is booting, and returns its claim.
func (c cluster) giveVolume() api.NodeClaim {
	claim := c.AwaitClaim("booting", func(claim api.NodeClaim) bool { return claim.Live() && claim.Status.Contract.Receipt.URI != "" })
	c.Apply(rig.LocalVolume(claim.Name))
	return c.AwaitClaim("holding a volume", func(claim api.NodeClaim) bool { return claim.HoldsVolumes() })
}

// checkQuestions is for a cluster with a guest that is booting. It leaves the cluster stopped.
func checkQuestions(c cluster) {
	t, backup := c.T, filepath.Join(c.T.TempDir(), "backup")
	c.Berth("cluster", "backup", c.Name, "--to", backup)
	claim := c.giveVolume()
	named := "default/data on node " + claim.Name
	kept := func() {
		t.Helper()
		if !slices.ContainsFunc(c.Claims(), func(now api.NodeClaim) bool { return now.UID == claim.UID && now.HoldsVolumes() }) {
			t.Fatalf("the node was not kept:\n%s", c.Berth("node", "list"))
		}
	}

	t.Log("no command destroys a volume unasked")
	for _, args := range [][]string{
		{"cluster", "stop", c.Name}, {"cluster", "delete", c.Name}, {"cluster", "restore", c.Name, "--from", backup},
		{"node", "delete", claim.Name}, {"vm", "release", claim.Status.Infra.Contract}, {"market", "down"},
	} {
		c.Fails(c.Command(rig.Binary(), args...), named, "--yes")
	}
	if got := c.answer("", "cluster", "stop", c.Name); got.Code == 0 || !strings.Contains(got.Stderr, named) {
		t.Errorf("with no answer, the stop gives %+v", got)
	}
	kept()

	t.Log("a stop that cannot ask keeps the node")
	c.admin("patch", "cluster", c.Name, "--type=merge", "-p", `{"spec": {"running": false}}`)
	c.AwaitReason(c.Name, api.ReasonStopped)
	kept()
	c.Await(func() error {
		if shown := c.Berth("cluster", "get", c.Name); !strings.Contains(shown, "stays rented until") {
			return fmt.Errorf("there is no warning in:\n%s", shown)
		}
		return nil
	})
	if got := c.answer("y", "cluster", "stop", c.Name, "--wait"); got.Code != 0 {
		t.Errorf("with a yes, the stop gives %+v", got)
	}
}
