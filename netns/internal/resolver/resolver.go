// Package resolver is the name server of a cluster or a guest. It asks the host's name servers, and keeps what they know of
// the operator's own networks from the tenant.
package resolver

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
	"k8s.io/utils/lru"
)

// These limits are each tenant's. The last three apply only to questions that the cache cannot answer.
const (
	maxConnections = 16
	// maxUDP is the largest answer that no common path fragments.
	maxUDP       = 1232
	maxPerSecond = 1000
	maxAtOnce    = 128
	// maxWait is how long a question waits for its turn.
	maxWait = 2 * time.Second
)

// View is what a tenant may learn.
type View struct {
	// Reachable reports whether the fence lets the tenant reach an IPv4 address.
	Reachable func(netip.Addr) bool
	// Hosts answers for a name and for all names below it.
	Hosts map[string]netip.Addr
	// Names, unless it is nil, is asked first. It gets a name in lower case, without the last dot.
	Names func(name string) (netip.Addr, bool)
}

// Resolver serves one tenant.
type Resolver struct {
	upstream *Upstream
	view     func() View
	cache    cache
	asking   singleflight.Group
	limit    *rate.Limiter
	room     *semaphore.Weighted
	udp      net.PacketConn
	tcp      net.Listener
}

// Start serves on an address of the calling thread's network namespace, and asks upstream from the process's.
func Start(address string, upstream *Upstream, view func() View) (_ *Resolver, err error) {
	r := &Resolver{
		upstream: upstream, view: view, cache: cache{lru.New(maxCached)},
		limit: rate.NewLimiter(maxPerSecond, maxPerSecond), room: semaphore.NewWeighted(maxAtOnce),
	}
	if r.udp, err = net.ListenPacket("udp4", address); err != nil {
		return nil, fmt.Errorf("serve DNS: %w", err)
	}
	if r.tcp, err = net.Listen("tcp4", address); err != nil {
		r.udp.Close()
		return nil, fmt.Errorf("serve DNS: %w", err)
	}
	for _, server := range []*dns.Server{
		{PacketConn: r.udp, Handler: r, UDPSize: dns.DefaultMsgSize},
		{Listener: netutil.LimitListener(r.tcp, maxConnections), Handler: r},
	} {
		go server.ActivateAndServe() //nolint:errcheck // it returns only when its socket is closed
	}
	return r, nil
}

// Close ends the service.
func (r *Resolver) Close() {
	r.udp.Close()
	r.tcp.Close()
}

// ServeDNS answers one query.
func (r *Resolver) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply, size := new(dns.Msg).SetReply(query), dns.MinMsgSize
	reply.RecursionAvailable = true
	if query.Opcode == dns.OpcodeQuery && len(query.Question) == 1 && isPlain(query.Question[0]) {
		found := r.resolve(query.Question[0])
		reply.Rcode, reply.Answer = found.code, found.records
	} else {
		reply.Rcode = dns.RcodeRefused
	}
	if options := query.IsEdns0(); options != nil {
		size = min(int(options.UDPSize()), maxUDP)
		reply.SetEdns0(maxUDP, false)
	}
	if w.LocalAddr().Network() == "tcp" {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	_ = w.WriteMsg(reply) // a client that is gone needs no answer
}

// isPlain is false of zone transfers, ANY, the other meta-types of RFC 6895, and questions about the server itself.
func isPlain(question dns.Question) bool {
	return question.Qclass == dns.ClassINET && (question.Qtype < 128 || question.Qtype > dns.TypeANY)
}

// An answer is a reply without its other sections, which would name the operator's servers and zones.
type answer struct {
	code    int
	records []dns.RR
	// authoritative says that the host's name server holds the zone itself.
	authoritative bool
}

func (r *Resolver) resolve(question dns.Question) answer {
	view := r.view()
	if found, listed := view.fromHosts(question); listed {
		return found
	}
	servers := r.upstream.read()
	screen := screen{reachable: view.Reachable, domains: servers.search}
	if question.Qtype != dns.TypeA && screen.isInternal(question.Name) {
		return answer{}
	}
	key := question
	key.Name = dns.CanonicalName(key.Name)
	found, cached := r.cache.get(key, time.Now())
	if !cached {
		shared, _, _ := r.asking.Do(key.String(), func() (any, error) { return r.ask(servers, key), nil })
		found = shared.(answer).aged(0)
	}
	return screen.filter(question, found)
}

func (r *Resolver) ask(servers hostConfig, question dns.Question) answer {
	ctx, cancel := context.WithTimeout(context.Background(), maxWait)
	defer cancel()
	// Wait fails at once if the turn would come too late, which bounds the questions that wait.
	if r.limit.Wait(ctx) != nil || r.room.Acquire(ctx, 1) != nil {
		return answer{code: dns.RcodeServerFailure}
	}
	reply := r.upstream.exchange(servers, question, func() { r.room.Release(1) })
	if reply == nil {
		return answer{code: dns.RcodeServerFailure}
	}
	return r.cache.add(question, reply, time.Now())
}

// addressOf goes by Names, and then by the most specific entry of Hosts.
func (v View) addressOf(asked string) (netip.Addr, bool) {
	if v.Names != nil {
		if address, ok := v.Names(strings.TrimSuffix(dns.CanonicalName(asked), ".")); ok {
			return address, true
		}
	}
	best := ""
	for name := range v.Hosts {
		if len(name) > len(best) && dns.IsSubDomain(dns.Fqdn(name), asked) {
			best = name
		}
	}
	return v.Hosts[best], best != ""
}

// fromHosts answers for a name that the view has an address for.
func (v View) fromHosts(question dns.Question) (found answer, listed bool) {
	address, listed := v.addressOf(question.Name)
	if question.Qtype == dns.TypeA && address.Is4() {
		header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 30}
		found.records = []dns.RR{&dns.A{Hdr: header, A: address.AsSlice()}}
	}
	return found, listed
}
