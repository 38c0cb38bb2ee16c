//go:build linux && vm

package network

import (
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// The LAN has no uplink, and the fence keeps the guest from all of it but the market's two ports.
func TestVMIsSoldToAPrivateMarket(t *testing.T) {
	first, second := rig.NewHost(t), rig.NewHost(t)
	startOnLAN(first, second)
	second.ShowGuests()
	_, file := invite(first, "rack", "--address", lanAddress)
	second.Berth("market", "join", file, "--allow-emulation", "--wait")
	awaitApp(first, api.AppReady)
	first.Rent("far", "--secret", "/root/token="+first.File("across"))
	first.InGuest("far", "cat /root/token", "across")
	first.Berth("vm", "release", "far")
	second.AwaitMarket(rig.Market.Idle)

	t.Log("a node on the second machine reaches its cluster on the first")
	c := first.Create("web", "--min-nodes", "1")
	claim := c.AwaitClaim("joining", func(claim api.NodeClaim) bool {
		return claim.Phase() == api.ClaimJoining || claim.Phase() == api.ClaimRunning
	})
	c.AwaitNode(claim.Name)
}
