//go:build linux && vm

package network

import (
	"fmt"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/openbao/baotest"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

// trade makes the public Berth requester, relay and dispatcher, beside the PDS. The bidder at home takes no connection,
// and neither do its guests.
func trade(public, home *rig.Host, more string) *rig.Daemon {
	t := public.T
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
	bidder := home.Serve(more + fmt.Sprintf("links: {relay: %s}\nmarket: {%s, bidder: {%s, trust: [%q], endpoint: {dispatcher: true}, sell: {cpus: 2, memory: 2Gi, allowEmulation: true}}}",
		showLink(public).Ticket, access, seller.Settings(), buyer.DID))
	public.Berth("config", "apply", public.File(fmt.Sprintf(`
links: {addresses: [11.0.1.2], peers: [%s], dispatcher: {url: "https://apps.example.org", %s}}
market: {%s, requester: {%s, trust: [%q], endpoint: {url: "https://buyer.example.org", %[2]s}}}`,
		showLink(home).Key, certificate, access, buyer.Settings(), seller.DID)))
	home.AwaitMarket(rig.Market.Ready)
	public.AwaitMarket(rig.Market.Ready)
	return bidder
}

func TestVMIsSoldFromBehindNAT(t *testing.T) {
	net := rig.NewInternet(t)
	public, home := net.Connect(rig.NewHost(t)), net.BehindNAT()
	trade(public, home, "")
	public.Rent("far", "--secret", "/root/token="+public.File("across"))
	public.InGuest("far", "cat /root/token", "across")
	public.Berth("vm", "release", "far")
	home.AwaitMarket(rig.Market.Idle)
}

func TestFaultPDSRelayAndVaultAreAway(t *testing.T) {
	net := rig.NewInternet(t)
	public, home := net.Connect(rig.NewHost(t)), net.BehindNAT()
	bao := baotest.Start(t, home.Namespace)
	d := trade(public, home, fmt.Sprintf("vault: {openbao: {address: %q, tokenFile: %q}}\n", baotest.Address, bao.TokenFile(time.Hour)))
	writes := home.Create("demo").StartWriter()
	home.Create("sleeper")
	sleeper := home.Reach("sleeper")
	home.Berth("cluster", "sleep", "sleeper")
	public.Rent("lasting")
	public.InGuest("lasting", "echo kept >/run/mark", "")
	public.Berth("vm", "rent", "brief", "--memory", "512M", "--wait=false")
	public.AwaitVM("brief", func(s api.ComputeContractStatus) bool { return s.Contract.ReceiptAt != nil })
	var brief string
	home.AwaitMarket(func(m rig.Market) bool {
		for _, guest := range m.Bidders[0].Status.Guests {
			if guest.Role == "brief" {
				brief = guest.ID
			}
		}
		return brief != ""
	})

	forward := func(value string) {
		net.Output(net.Command("sh", "-c", "echo "+value+" >/proc/sys/net/ipv4/ip_forward"))
	}
	forward("0")
	rig.Check(t, bao.Root.Sys().Seal())
	d.BreakGuest(brief)
	for began := time.Now(); time.Since(began) < 5*time.Minute; time.Sleep(30 * time.Second) {
		writes.AwaitMore()
	}
	sleeper.Kubectl("get", "namespaces")
	home.BerthFails("status", "sealed")
	if heard := public.AwaitVM("lasting", func(api.ComputeContractStatus) bool { return true }); heard.Phase != api.ContractHeld {
		t.Errorf("the contract is %s: %s", heard.Phase, heard.Message)
	}
	bao.Unseal()
	forward("1")

	end := public.AwaitVM("brief", func(s api.ComputeContractStatus) bool { return s.Contract.Termination != nil })
	if end.Contract.Termination.Reason != "vmm_exited" {
		t.Errorf("the guest that was killed has ended with %+v", end.Contract.Termination)
	}
	rig.Eventually(t, func() error {
		if got := public.Run(public.Command(rig.Binary(), "vm", "ssh", "lasting", "--", "cat /run/mark")); got.Stdout != "kept\n" {
			return fmt.Errorf("the other guest gives %+v", got)
		}
		return nil
	})
	writes.CheckKept()
	public.Berth("vm", "release", "lasting")
	home.AwaitMarket(func(m rig.Market) bool { return m.Ready() && m.Idle() })
}
