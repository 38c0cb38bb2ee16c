//go:build linux

package netns

import (
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"
)

// ResolverAddress is where programs in a tenant's namespace find DNS.
const ResolverAddress = "127.0.0.1"

// A resolver passes a tenant's questions to the host's name servers, which are usually behind the fence.
// Its sockets are inside the namespace, so the fence needs no opening for it.
type resolver struct {
	udp   net.PacketConn
	tcp   net.Listener
	limit *rate.Limiter
	// hosts is set for a guest.
	hosts atomic.Pointer[map[string]netip.Addr]
}

func startResolver(ns *Namespace, address string) (*resolver, error) {
	r := &resolver{limit: rate.NewLimiter(100, 200)}
	err := ns.Do(func() (err error) {
		if r.udp, err = net.ListenPacket("udp4", address+":53"); err != nil {
			return err
		}
		if r.tcp, err = net.Listen("tcp4", address+":53"); err != nil {
			r.udp.Close()
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("serve DNS in the namespace: %w", err)
	}
	for _, server := range []*dns.Server{
		{PacketConn: r.udp, Handler: r, UDPSize: dns.DefaultMsgSize},
		{Listener: netutil.LimitListener(r.tcp, 16), Handler: r},
	} {
		go server.ActivateAndServe() //nolint:errcheck // it returns only when its socket is closed
	}
	return r, nil
}

func (r *resolver) ServeDNS(w dns.ResponseWriter, question *dns.Msg) {
	_ = w.WriteMsg(r.answer(w.LocalAddr().Network(), question))
}

func (r *resolver) answer(network string, question *dns.Msg) *dns.Msg {
	if !r.limit.Allow() {
		return new(dns.Msg).SetRcode(question, dns.RcodeRefused)
	}
	if hosts := r.hosts.Load(); hosts != nil {
		if answer := answerFrom(*hosts, question); answer != nil {
			return answer
		}
	}
	// The file is read each time because DHCP may rewrite it.
	if host, err := dns.ClientConfigFromFile("/etc/resolv.conf"); err == nil {
		client := dns.Client{Net: network}
		for _, server := range host.Servers {
			if answer, _, err := client.Exchange(question, net.JoinHostPort(server, host.Port)); err == nil {
				answer.Compress = true
				return answer
			}
		}
	}
	return new(dns.Msg).SetRcode(question, dns.RcodeServerFailure)
}

func (r *resolver) close() {
	r.udp.Close()
	r.tcp.Close()
}

// answerFrom answers a question from the most specific entry of hosts, or returns nil if there is none.
func answerFrom(hosts map[string]netip.Addr, question *dns.Msg) *dns.Msg {
	if len(question.Question) != 1 {
		return nil
	}
	asked := question.Question[0]
	best, found := "", netip.Addr{}
	for name, address := range hosts {
		if len(name) > len(best) && dns.IsSubDomain(dns.Fqdn(name), asked.Name) {
			best, found = name, address
		}
	}
	if best == "" {
		return nil
	}
	if found.IsLoopback() {
		found = netip.MustParseAddr(GuestGateway)
	}
	answer := new(dns.Msg).SetReply(question)
	answer.Authoritative, answer.RecursionAvailable = true, true
	if asked.Qtype == dns.TypeA && found.Is4() {
		header := dns.RR_Header{Name: asked.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 30}
		answer.Answer = []dns.RR{&dns.A{Hdr: header, A: found.AsSlice()}}
	}
	return answer
}
