//go:build linux && vm

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

func TestVMOnTheReferencePDS(t *testing.T) {
	h := rig.NewHost(t)
	pds := peer.Start(h)
	seller, buyer := pds.Account("seller"), pds.Account("buyer")
	ca, err := pki.NewCA("test")
	rig.Check(t, err)
	leaf, err := ca.Issue(pki.Leaf{Hosts: []string{"*.apps.internal"}, NotAfter: time.Now().Add(24 * time.Hour)})
	rig.Check(t, err)
	caFile, leafFile := h.File(string(ca.CertPEM())), h.File(string(leaf.PEM()))
	configuration := func(bidderComms, requesterComms string) string {
		endpoint := func(name string) string {
			return fmt.Sprintf("endpoint: {url: 'https://%s.apps.internal:8443', listen: '127.0.0.1:8443', certFile: %q, keyFile: %[2]q}", name, leafFile)
		}
		return fmt.Sprintf(`market:
  plcUrl: %s
  relays: [%q]
  caFile: %q
  hosts: {apps.internal: "127.0.0.1:8443"}
  bidder: {%s, %s, comms: %s, sell: {allowEmulation: true}}
  requester: {%s, %s, comms: %s, trust: [%q]}
`, peer.PLC, peer.PDS, caFile, seller.Settings(), endpoint("bidder"), bidderComms, buyer.Settings(), endpoint("requester"), requesterComms, seller.DID)
	}
	trade := func(name string) {
		h.Rent(name, "--secret", "/root/token="+h.File("for "+name))
		h.InGuest(name, "cat /root/token", "for "+name)
		h.Berth("vm", "release", name)
		h.AwaitMarket(rig.Market.Idle)
	}

	d := h.Serve(configuration("xrpc", "xrpc"))
	h.AwaitMarket(rig.Market.Ready)
	h.Berth("vm", "rent", "stranger", "--wait=false")
	h.AwaitMarket(func(m rig.Market) bool { return len(m.Bidders[0].Status.Declines) > 0 })
	if status := h.Berth("market", "status"); !strings.Contains(status, "has no vouch for "+buyer.DID) {
		t.Errorf("the status does not name the missing vouch:\n%s", status)
	}
	if status := h.AwaitVM("stranger", func(api.ComputeContractStatus) bool { return true }); status.Contract.Bid.URI != "" {
		t.Errorf("a stranger got the bid %s", status.Contract.Bid.URI)
	}
	h.Berth("vm", "release", "stranger")
	h.Berth("market", "trust", "add", buyer.DID, "--app", "bidder")
	trade("by-calls")

	h.Berth("config", "apply", h.File(configuration("both", "firehose")))
	h.AwaitMarket(rig.Market.Ready)
	trade("by-firehose")

	// The passwords are in the vault alone, and serve the next start.
	saved, err := os.ReadFile(filepath.Join(h.State, "config.json"))
	rig.Check(t, err)
	shown := string(saved) + d.Log() + h.Berth("config", "check", h.File(configuration("both", "both"))) + h.Berth("market", "status", "-o", "json")
	if strings.Contains(shown, seller.Password) || strings.Contains(shown, buyer.Password) {
		t.Error("a password is shown outside the vault")
	}
	d.Stop()
	h.Serve("")
	rig.Eventually(t, func() error {
		if result := h.Run(h.Command(rig.Binary(), "market", "trust", "list", "--app", "bidder")); !strings.Contains(result.Stdout, buyer.DID) {
			return fmt.Errorf("the vouches are %+v", result)
		}
		return nil
	})
}
