//go:build linux && vm

package network

import (
	"fmt"
	"testing"
	"time"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

// The public Berth is requester, relay and dispatcher. The bidder takes no connection, and neither does its guest.
func TestVMIsSoldFromBehindNAT(t *testing.T) {
	net := rig.NewInternet(t)
	public, home := net.Connect(rig.NewHost(t)), net.BehindNAT()
	pds := peer.Start(public)
	seller, buyer := pds.Account("seller"), pds.Account("buyer")
	ca, err := pki.NewCA("test")
	rig.Check(t, err)
	leaf, err := ca.Issue(pki.Leaf{Hosts: []string{"*.apps.example.org", "buyer.example.org"}, NotAfter: time.Now().Add(24 * time.Hour)})
	rig.Check(t, err)
	certificate := fmt.Sprintf("certFile: %q, keyFile: %[1]q", public.File(string(leaf.PEM())))
	access := fmt.Sprintf(`plcUrl: %q, caFile: %q, hosts: {"localhost:2582": "11.0.1.2:2582", "localhost:2583": "11.0.1.2:2583", example.org: "11.0.1.2:443"}`,
		peer.PLC, public.File(string(ca.CertPEM())))

	public.Serve("links: {addresses: [11.0.1.2]}")
	home.Serve(fmt.Sprintf("links: {relay: %s}\nmarket: {%s, bidder: {%s, trust: [%q], endpoint: {dispatcher: true}, sell: {cpus: 1, memory: 1Gi}}}",
		showLink(public).Ticket, access, seller.Settings(), buyer.DID))
	public.Berth("config", "apply", public.File(fmt.Sprintf(`
links: {addresses: [11.0.1.2], peers: [%s], dispatcher: {url: "https://apps.example.org", %s}}
market: {%s, requester: {%s, trust: [%q], endpoint: {url: "https://buyer.example.org", %[2]s}}}`,
		showLink(home).Key, certificate, access, buyer.Settings(), seller.DID)))
	home.AwaitMarket(rig.Market.Ready)
	public.AwaitMarket(rig.Market.Ready)

	public.Rent("far", "--secret", "/root/token="+public.File("across"))
	public.InGuest("far", "cat /root/token", "across")
	public.Berth("vm", "release", "far")
	home.AwaitMarket(rig.Market.Idle)
}
