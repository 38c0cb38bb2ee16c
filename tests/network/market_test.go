//go:build linux

package network

import (
	"fmt"
	"net/http"
	"reflect"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func expect(h *rig.Host, market api.MarketAccess, url string, want int) {
	h.T.Helper()
	if got, _, err := h.Get(market.Hosts[market.IngressHost], market.CABundle, url); got != want {
		h.T.Errorf("%s answers %d, %v; want %d", url, got, err, want)
	}
}

func conditions(status api.MarketNetworkStatus) string {
	var all []string
	for _, condition := range status.Conditions {
		if all = append(all, condition.Type); condition.Status != metav1.ConditionTrue {
			all[len(all)-1] += "!" + condition.Reason
		}
	}
	return strings.Join(all, " ")
}

func TestLifeOfAMarket(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t).WithBlankImage()
	d := h.Serve("")
	own := "berth_" + d.Status.Appliance
	stored := func() [3]int {
		return [3]int{
			d.Count("postgres", `SELECT count(*) FROM pg_database`), d.Count("postgres", `SELECT count(*) FROM pg_roles`),
			d.Count(own, `SELECT (SELECT count(*) FROM secrets WHERE path NOT LIKE 'links/%') + (SELECT count(*) FROM trade_ledger)`),
		}
	}
	before := stored()

	h.Berth("market", "up", "--wait")
	first := await(h, "local", api.NetworkReady, "")
	if got := conditions(first); got != "ServicesReady OneStore ChildrenApplied VerifierPassed" {
		t.Errorf("the conditions are %s", got)
	}
	market, bidder, requester := first.Network, first.Apps[0].DID, first.Apps[1].DID
	record := func(pds, did, collection, key string) string {
		return fmt.Sprintf("%s/xrpc/com.atproto.repo.getRecord?repo=%s&collection=%s&rkey=%s", pds, did, collection, key)
	}
	published := func() {
		t.Helper()
		expect(h, market, market.PLCURL+"/"+bidder, http.StatusOK)
		expect(h, market, record(first.BidderPDSURL, bidder, "com.publicdomainrelay.temp.market.offering", "self"), http.StatusOK)
		expect(h, market, record(first.BidderPDSURL, bidder, "sh.tangled.graph.vouch", requester), http.StatusOK)
		expect(h, market, record(first.Components[2].URL, requester, "sh.tangled.graph.vouch", bidder), http.StatusOK)
	}
	published()

	for _, end := range []func(*rig.Daemon){(*rig.Daemon).Kill, (*rig.Daemon).Stop} {
		end(d)
		d = h.Serve("")
		h.Berth("market", "up", "--wait")
		if again := await(h, "local", api.NetworkReady, ""); !reflect.DeepEqual(again.Network, market) || again.Apps[0].DID != bidder || again.Apps[1].DID != requester {
			t.Fatalf("after a restart the market is %+v, want %+v", again, first)
		}
		published()
	}

	patch(h, "local", `{"suspend":true,"apps":[{"name":"bidder","kind":"MarketBidder"},{"name":"requester","kind":"MarketRequester"},{"name":"late","kind":"MarketRequester"}]}`)
	suspended := await(h, "local", api.NetworkSuspended, "")
	if got := conditions(suspended); !strings.HasSuffix(got, "VerifierPassed!Suspended") || !reflect.DeepEqual(suspended.Network, market) {
		t.Errorf("while suspended the conditions are %s and the network is %+v", got, suspended.Network)
	}
	if got := mustKubectl(h, "get", "marketbidders,marketrequesters", "-A", "-o", "jsonpath={.items[*].status.phase}"); got != "Suspended Suspended" {
		t.Errorf("while suspended the apps are %s", got)
	}
	h.Berth("market", "up", "--wait")
	late := await(h, "local", api.NetworkReady, "").Apps[2].DID
	expect(h, market, record(first.BidderPDSURL, bidder, "sh.tangled.graph.vouch", late), http.StatusOK)

	patch(h, "local", `{"apps":[{"name":"bidder","kind":"MarketBidder"},{"name":"requester","kind":"MarketRequester","stopped":true}]}`)
	rig.Eventually(t, func() error {
		if apps := await(h, "local", api.NetworkReady, "").Apps; len(apps) != 2 || apps[1].Phase != api.AppPending || apps[1].DID != requester {
			return fmt.Errorf("the apps are %+v", apps)
		}
		return nil
	})

	// An app that changes its kind keeps its account, and with it its password.
	patch(h, "local", `{"apps":[{"name":"bidder","kind":"MarketBidder"},{"name":"requester","kind":"Gateway"}]}`)
	rig.Eventually(t, func() error {
		if apps := await(h, "local", api.NetworkReady, "").Apps; len(apps) != 2 || apps[1].Kind != api.KindGateway || apps[1].DID != requester {
			return fmt.Errorf("the apps are %+v", apps)
		}
		return nil
	})
	if d.Count("berth_"+d.Status.Appliance, `SELECT count(*) FROM secrets WHERE path LIKE '%/alice/requester'`) != 1 {
		t.Error("the app's password is gone")
	}

	h.Berth("market", "down", "--wait")
	if left := mustKubectl(h, "get", "marketnetworks,marketbidders,marketrequesters", "-A", "-o", "name"); left != "" {
		t.Errorf("these objects are left:\n%s", left)
	}
	if after := stored(); after != before {
		t.Errorf("there are %v databases, roles and rows, want %v", after, before)
	}
	_ = h.Listen(market.Hosts[market.IngressHost]).Close()

	h.Berth("market", "up", "--wait")
	if next := await(h, "local", api.NetworkReady, ""); next.Network.CABundle == market.CABundle || next.Apps[0].DID == bidder {
		t.Error("a new market has the old one's authority or accounts")
	}
}

func TestFaultsAreNamed(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t)
	d := h.Serve("")
	for spec, want := range map[string]string{
		`{apps: [{name: plc, kind: MarketBidder}]}`: "the services' names", `{apps: [{name: a--b, kind: MarketBidder}]}`: "should match",
		`{apps: [{name: a, kind: Cluster}]}`: "MarketRequester", `{bindAddress: 0.0.0.0}`: "one IPv4 address",
	} {
		if result := kubectl(h, "create", "-f", manifest(h, "bad", spec)); !strings.Contains(result.Stderr, want) {
			t.Errorf("%s gives %q, want %q", spec, result.Stderr, want)
		}
	}
	const one = `{apps: [{name: a, kind: MarketRequester}]}`
	for name, spec := range map[string]string{
		"profile": `{profile: other}`, "away": `{bindAddress: 192.0.2.1}`, "asleep": `{suspend: true}`, "one": one, "two": one,
		"policy": `{apps: [{name: a, kind: MarketRequester, policy: nonesuch}]}`,
	} {
		mustKubectl(h, "create", "-f", manifest(h, name, spec))
	}
	await(h, "profile", api.NetworkFailed, "use market-network")
	await(h, "policy", api.NetworkPending, "nonesuch")
	h.Fails(h.Command(rig.Binary(), "market", "up", "away", "--wait"), "bindAddress must be an address of this machine")
	if asleep := await(h, "asleep", api.NetworkSuspended, ""); asleep.InstanceID != "" {
		t.Error("a market that was suspended from the start has services")
	}
	first, second := await(h, "one", api.NetworkReady, ""), await(h, "two", api.NetworkReady, "")
	expect(h, second.Network, second.Network.PLCURL+"/"+first.Apps[0].DID, http.StatusNotFound)

	// One market's port is taken and the other's secrets are lost. Neither is made anew, and both can be removed.
	d.Count("berth_"+d.Status.Appliance, `WITH lost AS (DELETE FROM secrets WHERE path = $1 RETURNING 1) SELECT count(*) FROM lost`, "markets/"+second.InstanceID+"/secrets")
	d.Stop()
	squatter := h.Listen(first.Network.Hosts[first.Network.IngressHost])
	d = h.Serve("")
	await(h, "one", api.NetworkFailed, "stop the program that has it")
	await(h, "two", api.NetworkFailed, "restore it")
	_ = squatter.Close()
	if again := await(h, "one", api.NetworkReady, ""); again.Port != first.Port || again.Apps[0].DID != first.Apps[0].DID {
		t.Errorf("the market came back as %+v", again)
	}
	for _, name := range []string{"profile", "away", "asleep", "policy", "one", "two", "never"} {
		h.Berth("market", "down", name, "--wait")
	}
	if left := d.Count("postgres", `SELECT count(*) FROM pg_database WHERE datname LIKE '%market%'`); left != 0 {
		t.Errorf("%d databases are left", left)
	}
}
