//go:build linux

package iroh

import (
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestDumbpipeIsFoundWhereItIsNamed(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t)
	rig.Contains(t, h.Berth("deps", "install", "--iroh"), h.Dumbpipe())
	const requester = "requester: {handle: buyer.test, password: unused}, network: public"
	rig.Contains(t, h.Berth("deps", "install", "--config", h.File("market: {dumbpipe: "+h.StandIn()+", "+requester+"}")), h.StandIn())
	missing := h.File("market: {dumbpipe: /nowhere/dumbpipe}")
	rig.Contains(t, h.Fails(h.Command(rig.Binary(), "doctor", "--config", missing)).Stdout, "market.dumbpipe names /nowhere/dumbpipe")
	h.Fails(h.Command(rig.Binary(), "config", "check", h.File("market: {dumbpipe: dumbpipe}")), "market.dumbpipe")
}
