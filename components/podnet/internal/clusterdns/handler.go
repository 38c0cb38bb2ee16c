// Package clusterdns answers for cluster.local by version 1.1.0 of the Kubernetes DNS specification, and forwards the rest.
//
// CoreDNS's plugin cannot be given a client, and merely linking it claims global flags and client-go's metrics for the
// whole program.
package clusterdns

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"

	"github.com/miekg/dns"
	"k8s.io/client-go/kubernetes"
)

const (
	// maxUDP is the largest answer that fits a pod's MTU.
	maxUDP = 1120
	// maxAliases is how many ExternalNames one question may lead through.
	maxAliases = 8
)

type handler struct {
	zone      *zone
	forwarder *forwarder
}

// New returns once it has read the cluster's objects, and follows them until ctx ends. self is where it will be served.
// Without upstreams, those in /etc/resolv.conf are used.
func New(ctx context.Context, client kubernetes.Interface, self netip.AddrPort, upstreams []netip.AddrPort, log *slog.Logger) (dns.Handler, error) {
	objects, err := watch(ctx, client)
	if err != nil {
		return nil, err
	}
	return &handler{zone: &zone{objects: objects, self: self.Addr()}, forwarder: newForwarder(self, upstreams, log)}, nil
}

func (h *handler) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	network, options := w.LocalAddr().Network(), query.IsEdns0()
	var reply *dns.Msg
	switch {
	case query.Opcode != dns.OpcodeQuery:
		reply = new(dns.Msg).SetRcode(query, dns.RcodeNotImplemented)
	case len(query.Question) != 1:
		reply = new(dns.Msg).SetRcodeFormatError(query)
	case options != nil && options.Version() != 0:
		reply = new(dns.Msg).SetRcode(query, dns.RcodeBadVers)
	case query.Question[0].Qtype == dns.TypeAXFR || query.Question[0].Qtype == dns.TypeIXFR:
		reply = new(dns.Msg).SetRcode(query, dns.RcodeRefused)
	default:
		reply = h.answer(network, query, maxAliases)
	}
	size := dns.MinMsgSize
	if options != nil {
		size = min(int(options.UDPSize()), maxUDP)
		if reply.IsEdns0() == nil {
			reply.SetEdns0(maxUDP, options.Do())
		}
	}
	if network == "tcp" {
		size = dns.MaxMsgSize
	}
	reply.RecursionAvailable = true
	reply.Truncate(size)
	_ = w.WriteMsg(reply) // a client that is gone needs no answer
}

func (h *handler) answer(network string, query *dns.Msg, aliasesLeft int) *dns.Msg {
	question := query.Question[0]
	records, exists := h.zone.lookup(dns.CanonicalName(question.Name))
	inside := dns.IsSubDomain(origin, question.Name)
	if !exists && !inside {
		return h.forwarder.ask(network, query)
	}
	reply := new(dns.Msg).SetReply(query)
	if question.Qclass != dns.ClassINET {
		return reply.SetRcode(query, dns.RcodeRefused)
	}
	reply.Authoritative = true
	for _, record := range records {
		if kind := record.Header().Rrtype; kind == question.Qtype || kind == dns.TypeCNAME || question.Qtype == dns.TypeANY {
			// Some clients vary the case of a name and expect it back.
			record.Header().Name = question.Name
			reply.Answer = append(reply.Answer, record)
		}
	}
	if len(reply.Answer) == 0 {
		if !exists {
			reply.Rcode = dns.RcodeNameError
		}
		if inside {
			reply.Ns = []dns.RR{soa()}
		}
	} else if alias, ok := reply.Answer[0].(*dns.CNAME); ok && question.Qtype != dns.TypeCNAME && question.Qtype != dns.TypeANY {
		h.follow(network, query, reply, alias.Target, aliasesLeft)
	} else if question.Qtype == dns.TypeSRV {
		reply.Extra = h.zone.addressesOfTargets(reply.Answer)
	}
	return reply
}

// follow completes a reply that holds an alias, since pods' resolvers do not ask on by themselves.
func (h *handler) follow(network string, query, reply *dns.Msg, target string, aliasesLeft int) {
	if aliasesLeft == 0 {
		reply.Rcode = dns.RcodeServerFailure
		return
	}
	next := query.Copy()
	next.Question[0].Name = target
	rest := h.answer(network, next, aliasesLeft-1)
	reply.Answer, reply.Ns, reply.Truncated = slices.Concat(reply.Answer, rest.Answer), rest.Ns, rest.Truncated
	reply.Rcode = rest.Rcode
}
