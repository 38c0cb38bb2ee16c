//go:build linux && vm

package iroh

import (
	"strings"
	"testing"

	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/tests/internal/rig"
)

// tradeGuest rents a guest with a secret, reaches it by a route, and gives it back. The guest's dumbpipe must be the given program.
func (p parties) tradeGuest(route, dumbpipe string) {
	t := p.buyer.T
	p.tickets()
	held := p.buyer.Rent("far", "--secret", "/root/token="+p.buyer.File("across"))
	wantRoute(t, parseOrigin(t, held.Contract.VMAddress), route)
	p.buyer.InGuest("far", "cat /root/token", "across")

	sum, err := programs.SumOf(dumbpipe)
	rig.Check(t, err)
	p.buyer.InGuest("far", "sha256sum </usr/local/bin/dumbpipe", sum+"  -")
	p.buyer.InGuest("far", "cat /usr/local/bin/dumbpipe.version", programs.DumbpipeRelease)
	// More than one flight of packets has to pass in each direction, and the end of the input too.
	text := strings.Repeat("a line of text\n", 1<<16)
	echo := p.buyer.Command(rig.Binary(), "vm", "ssh", "far", "--", "cat")
	echo.Stdin = strings.NewReader(text)
	if got := p.buyer.Output(echo); got != text {
		t.Errorf("%d bytes came back, want %d", len(got), len(text))
	}

	p.buyer.Berth("vm", "release", "far")
	p.seller.AwaitMarket(rig.Market.Idle)
}

func TestVMOverStockDumbpipe(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.serve(w.Connect(rig.NewHost(t)), w.Connect(rig.NewHost(t)), "").tradeGuest("11.0.2.2", w.Dumbpipe())
}

func TestVMThroughTheRelay(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.StartIrohRelay()
	w.serve(w.BehindNAT().WithStandInGuests(), w.BehindNAT(), w.StandIn()).tradeGuest(rig.IrohRelay, w.StandIn())
}
