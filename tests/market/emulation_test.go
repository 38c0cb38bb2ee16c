//go:build linux

package market

import (
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestBidderWithoutKVM(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t).WithFailingImage()
	h.Serve("")
	h.Berth("market", "up", "--wait")
	for _, command := range [][]string{{"market", "status"}, {"status"}, {"doctor"}} {
		rig.Contains(t, h.Berth(command...), "KVM does not work")
	}

	const public = "market: {bidder: {handle: rack7.example.org, password: x, endpoint: {url: 'https://rack7.example.org', certFile: /cert, keyFile: /key}}}"
	rig.Contains(t, h.Fails(h.Command(rig.Binary(), "doctor", "--config", h.File(public))).Stdout, "so the bidder sells nothing")

	// Without its label, the bidder is like one on any other market.
	patch := func(json string) {
		h.Output(h.Command(rig.Program("kubectl"), "--kubeconfig", h.State+"/admin.kubeconfig", "patch", "marketbidder", "bidder", "-n", "local--bidder", "--type=merge", "-p", json))
	}
	patch(`{"metadata": {"labels": null}, "spec": {"sell": {"cpus": 1}}}`)
	h.AwaitMarket(func(m rig.Market) bool { return m.Bidders[0].Status.Phase == api.AppSuspended })
	rig.Contains(t, h.Berth("status"), "sells nothing", "sell.allowEmulation")
	rig.Contains(t, h.Fails(h.Command(rig.Binary(), "market", "check", "--app", "bidder"), "1 of the checks failed").Stdout, "FAILED: KVM does not work")
	h.Fails(h.Command(rig.Binary(), "vm", "rent", "unsold", "--bid-timeout", "2s"), "offers no VMs")

	patch(`{"spec": {"sell": {"allowEmulation": true}}}`)
	if status := h.AwaitMarket(rig.Market.Ready).Bidders[0].Status; status.Accelerator != "tcg" || !strings.Contains(status.Message, "emulated") {
		t.Errorf("the bidder's status is %+v", status)
	}
}
