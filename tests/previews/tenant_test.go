//go:build linux

package previews

import (
	"fmt"
	"net"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// serveTXT answers on the host itself, at the address of the name server that its programs ask. It has one record, once that is stored.
func serveTXT(h *rig.Host, record *atomic.Pointer[dns.TXT]) {
	settings, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	rig.Check(h.T, err)
	address := settings.Servers[0]
	if !net.ParseIP(address).IsLoopback() {
		h.AddAddress("lo", address+"/32")
	}
	server := &dns.Server{Handler: dns.HandlerFunc(func(w dns.ResponseWriter, question *dns.Msg) {
		answer := new(dns.Msg).SetRcode(question, dns.RcodeNameError)
		if known := record.Load(); known != nil && known.Hdr.Name == question.Question[0].Name {
			answer.Rcode, answer.Answer = dns.RcodeSuccess, []dns.RR{known}
		}
		_ = w.WriteMsg(answer) // the daemon asks again
	})}
	rig.Check(h.T, h.Do(func() (err error) {
		server.PacketConn, err = net.ListenPacket("udp", net.JoinHostPort(address, "53"))
		return err
	}))
	go func() { _ = server.ActivateAndServe() }() // it ends with its socket
	h.T.Cleanup(func() { server.PacketConn.Close() })
}

func TestTenantNeedsProofAndQuota(t *testing.T) {
	t.Parallel()
	const owner, host = "did:web:ada.example.org", "shop.example.com"
	h := rig.NewInternet(t).Connect(rig.NewHost(t))
	var proof atomic.Pointer[dns.TXT]
	serveTXT(h, &proof)
	ca, err := pki.NewCA("team")
	rig.Check(t, err)
	h.Serve(fmt.Sprintf(`sharedPort: {url: "https://%s", certFile: %q, keyFile: %[2]q}`, domain, h.Certificate(ca, domain, "*."+domain)))
	pair, authority := h.Certificate(ca, host), h.File(string(ca.CertPEM()))
	publish := func(name string, flags ...string) *rig.Cluster {
		h.Berth(append([]string{"cluster", "create", name, "--wait"}, flags...)...)
		c := h.ReachAtPort(name)
		c.Kubectl("create", "service", "loadbalancer", "web", "--tcp=8080")
		c.Kubectl("create", "secret", "tls", "shop", "--cert", pair, "--key", pair)
		c.Kubectl("create", "ingress", "shop", "--rule="+host+"/*=web:8080,tls=shop")
		return c
	}
	visit := func() string {
		got := h.Run(h.Command("curl", "--silent", "--show-error", "--cacert", authority, "--connect-to", "::"+applianceAddress+":", "https://"+host))
		return got.Stdout + got.Stderr
	}

	t.Log("a name is served once its TXT record is there")
	tenant, value := publish("tenant", "--owner", owner), "berth="+api.Namespace(owner)
	tenant.AwaitKubectl(value, "events", "--for", "ingress/shop")
	rig.Contains(t, visit(), "unrecognized name")
	proof.Store(&dns.TXT{Hdr: dns.RR_Header{Name: "_berth.example.com.", Rrtype: dns.TypeTXT, Class: dns.ClassINET}, Txt: []string{value}})
	tenant.AwaitKubectl(domain, "get", "ingress", "shop")
	rig.Contains(t, visit(), "no ready pod")

	t.Log("not even the operator's cluster takes it, and that one's LoadBalancer needs no quota")
	other, ports := publish("other"), []string{"get", "service", "web", "-o", "jsonpath={.status.loadBalancer.ingress[*].ports[*].port}"}
	other.AwaitKubectl("belongs to another cluster", "events", "--for", "ingress/shop")
	other.AwaitKubectl("8080", ports...)

	t.Log("a tenant's has no port until it is allowed one, and then gets one that is free")
	tenant.AwaitKubectl("Warning", "events", "--for", "service/web")
	if got := tenant.Kubectl(ports...); got != "" {
		t.Errorf("it has the port %s", got)
	}
	h.Berth("cluster", "set", "tenant", "--load-balancer-ports", "1")
	tenant.AwaitKubectl(applianceAddress, "get", "service", "web")
	if got := tenant.Kubectl(ports...); got == "" || got == "8080" {
		t.Errorf("it has the port %q", got)
	}
}
