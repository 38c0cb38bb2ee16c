//go:build linux

package market

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestJoining(t *testing.T) {
	t.Parallel()
	h := rig.NewInternet(t).Connect(rig.NewHost(t)).WithBlankImage()
	h.Serve("")
	kubectl := func(args ...string) string {
		return h.Output(h.Command(rig.Program("kubectl"), append([]string{"--kubeconfig", h.State + "/admin.kubeconfig"}, args...)...))
	}
	h.BerthFails("market check", "no such bidder or requester")
	h.BerthFails("market offers", "no account to rent with")
	kubectl("create", "-f", h.File(`{apiVersion: socialweb.computer/v1alpha1, kind: MarketNetwork, metadata: {name: local},
		spec: {apps: [{name: seller, kind: MarketBidder, endpoint: {iroh: true}}, {name: buyer, kind: MarketRequester}]}}`))
	apps := h.AwaitMarket(func(m rig.Market) bool { return m.Ready() && len(m.Bidders) == 1 && len(m.Requesters) == 1 })
	seller, buyer := apps.Bidders[0].Status.DID, apps.Requesters[0].Status.DID

	checked := h.Berth("market", "check")
	t.Log(checked)
	rig.Contains(t, checked, "can write", "fresh heartbeat", "lists this bidder", "is followed", "a call by iroh arrived", "a call to https://buyer.", "token keys are served by iroh alone")
	var offers api.OfferList
	rig.Check(t, json.Unmarshal([]byte(h.Berth("market", "offers", "-o", "json")), &offers))
	if len(offers.Items) != 1 || offers.Items[0].Handle != "seller.bob.test" || offers.Items[0].TheirVouch != api.VouchPresent {
		t.Errorf("got %+v", offers)
	}

	h.BerthFails("market trust add nobody.bob.test", "resolve nobody.bob.test", "give the account's DID")
	h.BerthFails("market trust add https://bsky.app/profile/x", "neither a handle nor a DID")
	rig.Contains(t, h.Berth("market", "trust", "remove", "\u202a@Seller.bob.test\u202c", "--app", "buyer"), "no longer vouches for seller.bob.test, which is "+seller)
	mend := "berth market trust add " + seller + " --app local--buyer/buyer"
	// Each rental ends only when its time for bids is cut short, which happens once the reason is known.
	rent := func(name string, reason api.BidReason, words ...string) {
		t.Helper()
		var steps strings.Builder
		cmd := h.Command(rig.Binary(), "vm", "rent", name)
		cmd.Stderr = &steps
		h.Start(cmd)
		h.AwaitVM(name, func(s api.ComputeContractStatus) bool { return len(s.Bids) == 1 && s.Bids[0].Reason == reason })
		kubectl("patch", "computecontract", name, "-n", "local--buyer", "--type=merge", "-p", `{"spec": {"bidTimeoutSec": 1}}`)
		if cmd.Wait() == nil {
			t.Error("the rental succeeded")
		}
		t.Log(&steps)
		_, failure, _ := strings.Cut(steps.String(), "is Failed")
		rig.Contains(t, steps.String(), "bidder   "+seller+": ")
		rig.Contains(t, failure, words...)
	}
	rent("denied", api.BidDenied, "no bid was allowed", mend)
	h.Berth("market", "trust", "remove", "buyer.alice.test", "--app", "seller")
	rent("silent", api.BidSilent, "it has no vouch for "+buyer, mend)
	h.Berth("cluster", "create", "web", "--min-nodes", "1")
	rig.Eventually(t, func() error {
		if shown := h.Berth("cluster", "get", "web"); !strings.Contains(shown, seller+": it was asked and stays silent") {
			return errors.New("the cluster does not say why it has no node:\n" + shown)
		}
		return nil
	})
	h.Berth("cluster", "delete", "web", "--wait")

	listed := h.Berth("market", "offers")
	t.Log(listed)
	rig.Contains(t, listed, "iroh", "yours, theirs", mend, "ask its operator to vouch for "+buyer)
	h.Berth(strings.Fields(mend)[1:]...)
	h.Berth("market", "trust", "add", "buyer.alice.test", "--app", "seller")
	rig.Contains(t, h.Berth("market", "trust", "list"), "seller.bob.test", "buyer.alice.test")
	if listed := h.Berth("market", "offers"); !strings.HasSuffix(listed, " none\n") {
		t.Errorf("a vouch is still missing:\n%s", listed)
	}

	// An account with a wrong password, on the local market's PDS.
	var network api.MarketNetwork
	rig.Check(t, json.Unmarshal([]byte(kubectl("get", "marketnetwork", "local", "-o", "json")), &network))
	hosts, err := json.Marshal(network.Status.Network.Hosts)
	rig.Check(t, err)
	h.Berth("config", "apply", h.File(fmt.Sprintf("market: {network: public, plcUrl: %q, hosts: %s, caFile: %q, requester: {handle: buyer.alice.test, password: wrong, pds: %q, trust: [Seller.bob.test]}}",
		network.Status.Network.PLCURL, hosts, h.File(network.Status.Network.CABundle), apps.Requesters[0].Spec.Account.PDS)))
	rig.Contains(t, kubectl("get", "marketrequester", "requester", "-o", "yaml"), "iroh: true", "relay1.us-east.bsky.network", "jetstream.us-west", "- seller.bob.test")
	failed := h.Fails(h.Command(rig.Binary(), "market", "check", "--app", "default/requester"), "2 of the checks failed")
	t.Log(failed.Stdout)
	rig.Contains(t, failed.Stdout, "give an app password of that account")
	h.BerthFails("market offers --requester default/requester", "is not running")
}
