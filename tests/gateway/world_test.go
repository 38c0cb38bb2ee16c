//go:build linux

// Package gateway drives the built binary's gateway with accounts on Bluesky's own PDS. The tests that boot guests need the tag vm.
package gateway

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/browser"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

func TestMain(m *testing.M) { rig.Main(m) }

const origin = "https://" + peer.Berth

// A world is a PDS and a daemon with a gateway. The operator vouches for alice and bob, and not for carol.
// Worlds share /etc/hosts, so no two tests may have one at a time.
type world struct {
	*rig.Daemon
	pds                         *peer.Public
	operator, alice, bob, carol peer.Account
	// more are the configuration's other lines.
	more []string
}

// newWorld starts one on a host. Its gateway gets some more settings, as the inside of a flow mapping.
func newWorld(h *rig.Host, settings string, more ...string) *world {
	w := &world{more: more, pds: peer.StartPublic(h, "olivia", "alice", "bob", "carol")}
	w.operator, w.alice, w.bob, w.carol = w.pds.Account("olivia"), w.pds.Account("alice"), w.pds.Account("bob"), w.pds.Account("carol")
	for _, tenant := range []peer.Account{w.alice, w.bob} {
		vouch(h, w.operator, tenant.DID)
	}
	w.Daemon = h.Serve(w.configuration("", settings))
	awaitGateway(h, "default", "gateway", api.GatewayReady, "")
	return w
}

// configuration takes more settings for market and for gateway, each as the inside of a flow mapping.
func (w *world) configuration(market, gateway string) string {
	return fmt.Sprintf("market: {%s, %s}\ngateway: {operator: %q, endpoint: %s, %s}\n%s\n",
		w.pds.Access(), market, w.operator.DID, w.pds.Endpoint(""), gateway, strings.Join(w.more, "\n"))
}

// sell makes the operator's account a bidder, whom the gateway asks. It sells to those that the operator vouches for.
func (w *world) sell(gateway string) {
	w.T.Helper()
	w.Berth("config", "apply", w.File(w.selling(gateway)))
	w.AwaitMarket(rig.Market.Ready)
	awaitGateway(w.Host, "default", "gateway", api.GatewayReady, "")
}

// selling returns the configuration that sell applies.
func (w *world) selling(gateway string) string {
	bidder := fmt.Sprintf("bidder: {%s, endpoint: %s, sell: {allowEmulation: true}}", w.operator.Settings(), w.pds.Endpoint("bidder."))
	return w.configuration(bidder, fmt.Sprintf("bidders: [%q], %s", w.operator.DID, gateway))
}

func vouch(h *rig.Host, voucher peer.Account, subject string) {
	h.T.Helper()
	const nsid = "sh.tangled.graph.vouch"
	record := map[string]string{"$type": nsid, "kind": "vouch", "createdAt": "2026-01-01T00:00:00Z"}
	rig.Check(h.T, voucher.API.Post(h.T.Context(), "com.atproto.repo.putRecord", map[string]any{"repo": voucher.DID, "collection": nsid, "rkey": subject, "record": record}, nil))
}

// admin runs kubectl on the control API.
func admin(h *rig.Host, args ...string) string {
	h.T.Helper()
	return (&rig.Cluster{Host: h, Kubeconfig: filepath.Join(h.State, "admin.kubeconfig")}).Kubectl(args...)
}

// awaitGateway returns a gateway's status once it is about the newest spec, has a phase and has some words in its message.
func awaitGateway(h *rig.Host, namespace, name string, phase api.GatewayPhase, words string) api.GatewayStatus {
	h.T.Helper()
	var g api.Gateway
	rig.Eventually(h.T, func() error {
		g = api.Gateway{}
		rig.Check(h.T, json.Unmarshal([]byte(admin(h, "get", "gateway", name, "-n", namespace, "-o", "json")), &g))
		if s := g.Status; s.ObservedGeneration != g.Generation || s.Phase != phase || !strings.Contains(s.Message, words) {
			return fmt.Errorf("gateway %s is %s (%s), want %s (%s)", name, s.Phase, s.Message, phase, words)
		}
		return nil
	})
	return g.Status
}

// approve goes through the PDS's own pages, at which the browser is about to arrive, and back to the gateway.
func approve(b *browser.Browser, account peer.Account) {
	b.T.Helper()
	const password = `input[name="password"]`
	b.Await("https://" + peer.PublicPDS)
	b.Do(chromedp.WaitVisible(chromedp.CSS(password)), chromedp.SendKeys(chromedp.CSS(password), account.Secret))
	b.Press("Sign in")
	b.Press("Authorize")
	rig.Eventually(b.T, func() error {
		if text := b.Text(); !strings.HasPrefix(text, origin) {
			return fmt.Errorf("the browser has not come back:\n%s", text)
		}
		return nil
	})
}

// signIn returns a new browser in which an account has given its grant. It does not use the console's own form.
func (w *world) signIn(account peer.Account) *browser.Browser {
	w.T.Helper()
	b := browser.Start(w.Host)
	b.Do(chromedp.Navigate(origin))
	var next struct{ URL string }
	rig.Check(w.T, json.Unmarshal([]byte(fetch(b, "POST", "/oauth/start", map[string]string{"handle": account.Handle})), &next))
	b.Eval(`location.assign(%s)`, next.URL)
	approve(b, account)
	return b
}

// fetch calls a route from the page that a browser shows. It must answer 200.
func fetch(b *browser.Browser, method, path string, body any) string {
	b.T.Helper()
	status, text, _ := strings.Cut(b.Eval(`fetch(%s, {method: %s, body: (body => body && JSON.stringify(body))(%s)}).then(async r => r.status + " " + await r.text())`, path, method, body), " ")
	if status != "200" {
		b.T.Fatalf("%s %s answers %s: %s", method, path, status, text)
	}
	return text
}
