//go:build linux && vm

package volumes

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestVMVolumeOutlivesItsContract(t *testing.T) {
	w := newWorld(t)
	a := w.appliance(rig.NewHost(t))
	d := a.Serve(fmt.Sprintf("volumes: {dir: %q}", a.volumesDir))
	a.ShowGuests()
	a.Berth("market", "up", "--wait")
	c := a.Create("web")
	loadImage(c)
	lines := c.StartLines()
	// Under emulation, the boot and the join may each need a Patience.
	guest := c.AwaitClaim("booted", func(claim api.NodeClaim) bool {
		return claim.Phase() == api.ClaimJoining || claim.Phase() == api.ClaimRunning
	})
	c.AwaitNode(guest.Name)
	lines.AwaitNext()
	awaitMore := func() {
		t.Helper()
		want := lines.Synced + 20
		c.Await(func() error {
			if got := lines.Note(c.Kubectl("exec", "lines-0", "--", "/program", "read", "/node/synced")); got < want {
				return fmt.Errorf("%d lines are synced, want %d", got, want)
			}
			return nil
		})
	}
	awaitMore()

	t.Log("the volume grows while it is mounted")
	c.Kubectl("patch", "pvc", "data-lines-0", "--patch", `{"spec": {"resources": {"requests": {"storage": "5Gi"}}}}`)
	c.AwaitKubectl("5Gi", "get", "pvc", "data-lines-0", "--output=jsonpath={.status.capacity.storage}")
	size, err := strconv.Atoi(strings.TrimSpace(c.Kubectl("exec", "lines-0", "--", "/program", "capacity", "/data")))
	if rig.Check(t, err); size < 4<<30 {
		t.Errorf("the pod's file system has %d bytes", size)
	}
	awaitMore()
	lines.CheckUndisturbed()

	t.Log("the contract ends under the pod, which a disruption budget has kept there")
	c.ApplyFlow("{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: lines}, spec: {minAvailable: 1, selector: {matchLabels: {app: lines}}}}")
	// A machine stands in for the next guest, which saves a boot. The end is moved close, in place of waiting a day for it.
	desk := w.join(c, "desk")
	c.AwaitNode("desk")
	awaitMore()
	c.Admin().Kubectl("patch", "nodeclaim", guest.Name, "--subresource=status", "--type=merge",
		"--patch", fmt.Sprintf(`{"status": {"expiresAt": %q}}`, time.Now().UTC().Format(time.RFC3339)))
	d.AwaitMarket(rig.Market.Idle)
	lines.AwaitNext()
	lines.AwaitMore(desk.Machine)
	c.Unmounted("lines", func() { a.CheckFileSystem(a.onlyDisk()) })
}
