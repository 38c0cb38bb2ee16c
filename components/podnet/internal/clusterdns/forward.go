package clusterdns

import (
	"cmp"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
)

// maxForwards bounds the sockets that wait for a silent upstream.
const maxForwards = 512

// A forwarder asks the name servers outside the cluster.
type forwarder struct {
	self       netip.AddrPort
	upstreams  []netip.AddrPort
	resolvConf string
	log        *slog.Logger
	room       *semaphore.Weighted
	warnings   rate.Sometimes
	// first is the index of the one that answered last, so that a dead one delays one question and not each.
	first atomic.Int64
}

func newForwarder(self netip.AddrPort, upstreams []netip.AddrPort, log *slog.Logger) *forwarder {
	return &forwarder{
		self: self, upstreams: upstreams, resolvConf: "/etc/resolv.conf", log: log,
		room: semaphore.NewWeighted(maxForwards), warnings: rate.Sometimes{Interval: time.Minute},
	}
}

func (f *forwarder) ask(network string, query *dns.Msg) *dns.Msg {
	if !f.room.TryAcquire(1) {
		return new(dns.Msg).SetRcode(query, dns.RcodeRefused)
	}
	defer f.room.Release(1)
	servers, err := f.servers()
	client, first := dns.Client{Net: network}, int(f.first.Load())
	for tried := range servers {
		at := (first + tried) % len(servers)
		var reply *dns.Msg
		if reply, _, err = client.Exchange(query, servers[at].String()); err == nil {
			f.first.Store(int64(at))
			return reply
		}
	}
	f.warnings.Do(func() {
		f.log.Warn("names outside the cluster cannot be looked up", "err", cmp.Or(err, errors.New(f.resolvConf+" names no other server")))
	})
	return new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
}

func (f *forwarder) servers() ([]netip.AddrPort, error) {
	servers := slices.Clone(f.upstreams)
	if len(servers) == 0 {
		// The file is read each time because DHCP may rewrite it.
		host, err := dns.ClientConfigFromFile(f.resolvConf)
		if err != nil {
			return nil, err
		}
		for _, server := range host.Servers {
			if at, err := netip.ParseAddrPort(net.JoinHostPort(server, host.Port)); err == nil {
				servers = append(servers, at)
			}
		}
	}
	return slices.DeleteFunc(servers, func(at netip.AddrPort) bool { return at == f.self }), nil
}
