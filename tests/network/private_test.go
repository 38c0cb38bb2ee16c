//go:build linux

package network

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

const lanAddress = "192.168.7.1"

// startOnLAN joins two hosts by a cable, and starts a market on the first that has only a requester.
func startOnLAN(first, second *rig.Host) (daemon, other *rig.Daemon) {
	first.Cable("lan", lanAddress+"/24", second, "192.168.7.2/24")
	daemon, other = first.Serve(""), second.Serve("")
	mustKubectl(first, "create", "-f", manifest(first, "local", `{apps: [{name: buyer, kind: MarketRequester}]}`))
	return daemon, other
}

// invite returns an invitation and its file.
func invite(h *rig.Host, args ...string) (invitation api.Invitation, file string) {
	h.T.Helper()
	file = filepath.Join(h.T.TempDir(), "invitation")
	h.Berth(append([]string{"market", "invite", "--file", file}, args...)...)
	text, err := os.ReadFile(file)
	rig.Check(h.T, err)
	rig.Check(h.T, json.Unmarshal(text, &invitation))
	return invitation, file
}

// awaitApp waits until the market is Ready, and its last app has a phase.
func awaitApp(h *rig.Host, phase api.AppPhase) (status api.MarketNetworkStatus) {
	h.T.Helper()
	rig.Eventually(h.T, func() error {
		status = await(h, "local", api.NetworkReady, "")
		if app := status.Apps[len(status.Apps)-1]; app.Phase != phase {
			return fmt.Errorf("%s is %s (%s), want %s", app.Name, app.Phase, app.Message, phase)
		}
		return nil
	})
	return status
}

// rentToReceipt goes as far as the boot, which a blank image never finishes.
func rentToReceipt(h *rig.Host, bidder string) {
	h.T.Helper()
	h.Berth("vm", "rent", "box", "--memory", "256M", "--wait=false")
	if got := h.AwaitVM("box", func(s api.ComputeContractStatus) bool { return s.Contract.ReceiptAt != nil }); got.Contract.Winner != bidder || got.Chosen.DID != bidder {
		h.T.Errorf("the VM is from %s, chosen as %+v, want %s", got.Contract.Winner, got.Chosen, bidder)
	}
}

func TestASecondMachineSellsToAPrivateMarket(t *testing.T) {
	t.Parallel()
	first, second := rig.NewHost(t), rig.NewHost(t).WithBlankImage()
	daemon, other := startOnLAN(first, second)
	buyer := await(first, "local", api.NetworkReady, "").Apps[0].DID
	first.BerthFails("market invite rack", "add --address")
	first.BerthFails("market invite buyer --address "+lanAddress, "an app on this machine")
	first.BerthFails("market invite rack --address 192.168.7.9", "is Failed", "the listener ingress")
	invitation, file := invite(first, "rack", "--address", lanAddress)

	second.Fails(second.Command(rig.Binary(), "market", "join", second.File(`{"berthInvitation": 1, "password": "x"`)), "not a whole invitation")
	second.Fails(second.Command(rig.Binary(), "market", "join", second.File(`{"berthInvitation": 2}`)), "update it")
	first.Fails(first.Command(rig.Binary(), "market", "join", file), "another market with the names")
	second.Berth("market", "join", file, "--allow-emulation", "--wait")
	mustKubectl(second, "wait", "marketbidder/rack", "-n", "local--rack", "--for=condition=Ready")
	second.BerthFails("market up", "has joined a market of that name")
	if got := conditions(awaitApp(first, api.AppReady)); !strings.HasSuffix(got, "VerifierPassed AliceIngressReady BobIngressReady") {
		t.Errorf("the conditions are %s", got)
	}
	for h, peer := range map[*rig.Host]string{first: invitation.DID, second: buyer} {
		if got := h.Berth("market", "trust", "list"); !strings.Contains(got, peer) {
			t.Errorf("%s is not vouched for:\n%s", peer, got)
		}
	}
	second.Berth("market", "check")
	rentToReceipt(first, invitation.DID)

	t.Log("the other machine comes back by itself, and a new invitation ends the old one")
	daemon.Kill()
	daemon = first.Serve("")
	awaitApp(first, api.AppReady)
	replaced := file
	again, file := invite(first, "rack")
	awaitApp(first, api.AppPending)
	second.Berth("market", "join", file)
	second.Fails(second.Command(rig.Binary(), "market", "join", replaced), "a later invitation")
	awaitApp(first, api.AppReady)
	shown := mustKubectl(first, "get", "marketnetworks,marketrequesters", "-A", "-o", "yaml") + mustKubectl(second, "get", "marketbidders", "-A", "-o", "yaml") + daemon.Log() + other.Log()
	if again.DID != invitation.DID || strings.Contains(shown, invitation.Password) || strings.Contains(shown, again.Password) {
		t.Errorf("the DID went from %s to %s, or a password is in an object or a log", invitation.DID, again.DID)
	}

	first.BerthFails("market remove rack", "box", "--yes")
	second.BerthFails("market leave", "box", "--yes")
	mustKubectl(first, "patch", "computecontract/box", "-n", "local--buyer", "--type=merge", "-p", `{"spec": {"release": true}}`)
	if end := first.AwaitVM("box", func(s api.ComputeContractStatus) bool { return s.Phase.Finished() }); end.Release == nil || end.Contract.Termination == nil {
		t.Errorf("the contract has ended with %+v and %+v", end.Release, end.Contract.Termination)
	}
	if quotas := second.AwaitMarket(rig.Market.Idle).Bidders[0].Status.Quotas; len(quotas) != 2 || quotas[0] != (api.QuotaUsage{Name: "maxGuests", Limit: 64}) {
		t.Errorf("the bidder's quotas are %v", quotas)
	}
	first.Berth("market", "remove", "rack")
	if got := first.Berth("market", "trust", "list"); strings.Contains(got, invitation.DID) {
		t.Errorf("the removed machine is still vouched for:\n%s", got)
	}
	second.AwaitMarket(func(m rig.Market) bool {
		return m.Bidders[0].Status.Phase == api.AppPending && strings.Contains(m.Bidders[0].Status.Message, "replaced or withdrawn")
	})
	second.Berth("market", "leave")
	second.Fails(second.Command(rig.Binary(), "market", "join", file, "--wait"), "rack cannot join", "replaced or withdrawn")
	second.Berth("market", "leave", "rack")
	if left := other.Count("berth_"+other.Status.Appliance, `SELECT count(*) FROM secrets WHERE path LIKE 'market/%'`); left != 0 {
		t.Errorf("%d secrets are left", left)
	}
}

func TestAMarketMovesToAPublicNameAndBack(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	public, home := net.Connect(rig.NewHost(t).WithBlankImage()), net.BehindNAT()
	daemon := public.Serve("")
	home.Serve("")
	mustKubectl(public, "create", "-f", manifest(public, "local", `{apps: [{name: seller, kind: MarketBidder}, {name: gateway, kind: Gateway}]}`))
	before := await(public, "local", api.NetworkReady, "")
	seller := before.Apps[0].DID
	// servedAt checks, as a peer on a host does, where the seller's DID leads.
	servedAt := func(from *rig.Host, address, pds string) {
		t.Helper()
		status := await(public, "local", api.NetworkReady, "")
		_, document, err := from.Get(address, status.Network.CABundle, status.Network.PLCURL+"/"+seller)
		if status.Apps[0].DID != seller || status.BidderPDSURL != pds || !strings.Contains(document, `"`+pds+`"`) {
			t.Fatalf("the seller is %s at %s with the document %s (%v), want %s at %s", status.Apps[0].DID, status.BidderPDSURL, document, err, seller, pds)
		}
	}

	ca, err := pki.NewCA("test")
	rig.Check(t, err)
	leaf, err := ca.Issue(pki.Leaf{Hosts: []string{"*.market.example.org"}, NotAfter: time.Now().Add(time.Hour)})
	rig.Check(t, err)
	patch(public, "local", fmt.Sprintf(`{"ingress": {"url": "https://market.example.org", "certFile": %q, "keyFile": %[1]q}}`, public.File(string(leaf.PEM()))))
	waiting := await(public, "local", api.NetworkPending, "unknown authority")
	if !meta.IsStatusConditionFalse(waiting.Conditions, api.ConditionBobIngressReady) || waiting.BidderPDSURL != before.BidderPDSURL {
		t.Errorf("with a certificate that no app trusts, the conditions are %s and the PDS is %s", conditions(waiting), waiting.BidderPDSURL)
	}
	patch(public, "local", fmt.Sprintf(`{"ingress": {"caFile": %q}}`, public.File(string(ca.PEM()))))
	servedAt(home, "11.0.1.2:443", "https://bob.market.example.org")
	daemon.Stop()
	public.Serve("")
	servedAt(home, "11.0.1.2:443", "https://bob.market.example.org")

	// The test has no DNS, so the invitation carries the address.
	invitation, file := invite(public, "laptop", "--requester", "--address", "11.0.1.2")
	if strings.Contains(invitation.Network.CABundle, "PRIVATE KEY") {
		t.Error("the key in caFile is published")
	}
	home.Berth("market", "join", file, "--wait")
	await(public, "local", api.NetworkReady, "")
	if got, _, err := home.Get("11.0.1.2:443", invitation.Network.CABundle, "https://gateway.market.example.org/xrpc/com.publicdomainrelay.temp.cluster.listClusters"); got != http.StatusUnauthorized {
		t.Errorf("the gateway answers a stranger %d, %v", got, err)
	}
	rentToReceipt(home, seller)
	home.Berth("market", "leave", "--yes")
	public.AwaitMarket(rig.Market.Idle)

	patch(public, "local", `{"ingress": {"url": "https://other.example.org:8443", "certFile": null, "keyFile": null, "caFile": null}}`)
	servedAt(home, "11.0.1.2:8443", "https://bob.other.example.org:8443")
	patch(public, "local", `{"ingress": null}`)
	servedAt(public, before.Network.Hosts[before.Network.IngressHost], before.BidderPDSURL)
	after := await(public, "local", api.NetworkReady, "")
	expect(public, after.Network, after.BidderPDSURL+"/xrpc/com.atproto.repo.getRecord?collection=sh.tangled.graph.vouch&repo="+seller+"&rkey="+invitation.DID, http.StatusOK)
	if conditions(after) != conditions(before) || len(after.Listeners) != 1 {
		t.Errorf("without an ingress the conditions are %s and the listeners %v", conditions(after), after.Listeners)
	}
	for _, address := range []string{":443", ":8443"} {
		_ = public.Listen(address).Close()
	}
}
