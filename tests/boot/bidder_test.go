//go:build vm

package boot_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

// The seed alone makes a bidder, with an account on Bluesky's PDS. Its router is a public Berth, which relays for it
// and rents from it. The guest is emulated within an emulated machine, so it is followed only into its boot loader.
func TestSeededBidder(t *testing.T) {
	t.Parallel()
	m, public := newMachine(t, 6), rig.NewHost(t)
	var err error
	public.Namespace, err = netns.OfProcess(os.Getpid())
	rig.Check(t, err)
	t.Cleanup(public.Close)
	public.AddAddress("lo", "11.0.1.2/32")
	pds := peer.Start(public)
	seller, buyer := pds.Account("seller"), pds.Account("buyer")
	access := fmt.Sprintf(`plcUrl: %q, hosts: {"localhost:2582": "11.0.1.2:2582", "localhost:2583": "11.0.1.2:2583", example.org: "11.0.1.2:443"}`, peer.PLC)
	public.Serve("links: {addresses: [11.0.1.2]}")
	var relay, own api.Link
	rig.Check(t, json.Unmarshal([]byte(public.Berth("link", "show", "-o", "json")), &relay))

	m.serveDHCP(t)
	m.flash(t, "disk")
	m.cidata(t, "seed", m.userData(t, "seller", fmt.Sprintf(`ntp: {enabled: false}
berth:
  links: {relay: %s}
  market: {%s, bidder: {%s, trust: [%q], endpoint: {dispatcher: true}, sell: {memory: 1Gi, bandwidthMbit: 100, allowEmulation: true}}}
`, relay.Ticket, access, seller.Settings(), buyer.DID)))
	m.powerOn(t, m.drive("disk", "virtio-blk-pci"), m.drive("seed", "virtio-blk-pci"))
	m.awaitSSH(t)
	m.awaitDaemon(t)
	rig.Check(t, json.Unmarshal([]byte(m.ssh("link show -o json").must(t)), &own))

	ca, err := pki.NewCA("test")
	rig.Check(t, err)
	leaf, err := ca.Issue(pki.Leaf{Hosts: []string{"*.apps.example.org"}, NotAfter: time.Now().Add(24 * time.Hour)})
	rig.Check(t, err)
	public.Berth("config", "apply", public.File(fmt.Sprintf(`
links: {addresses: [11.0.1.2], peers: [%s], dispatcher: {url: "https://apps.example.org", certFile: %q, keyFile: %[2]q}}
market: {%s, caFile: %q, requester: {%s, trust: [%q]}}`,
		own.Key, public.File(string(leaf.PEM())), access, public.File(string(ca.CertPEM())), buyer.Settings(), seller.DID)))
	m.expect(t, "Bidder +.*Ready, 0 guests, 1 of 1 CPUs and 1024 of 1024 MiB free, offered as "+seller.DID)

	public.Berth("vm", "rent", "inner", "--memory", "512M", "--boot-timeout", "1h", "--wait=false")
	m.expect(t, "Bidder +.*1 guests, 0 of 1 CPUs and 512 of 1024 MiB free")
	var sold rig.Market
	rig.Check(t, json.Unmarshal([]byte(m.ssh("market status -o json").must(t)), &sold))
	m.eventually(t, 2*time.Second, func() error {
		if log := m.ssh("market logs " + sold.Bidders[0].Status.Guests[0].ID); !strings.Contains(log.stdout, "SYSLINUX") {
			return errors.Join(errors.New("the guest has not booted"), log.err())
		}
		return nil
	})
	m.read = len(m.console())
	public.Berth("vm", "release", "inner")
	m.expect(t, "Bidder +.*0 guests, 1 of 1 CPUs")

	for name, text := range m.bundle(t) {
		if strings.Contains(text, seller.Password) {
			t.Errorf("the support bundle has the password in %s", name)
		}
	}
}
