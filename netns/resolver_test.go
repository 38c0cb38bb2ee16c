//go:build linux

package netns

import (
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/berth/berth/netns/internal/resolver"
)

// nameServer plays the operator's on an address of the host's loopback, and counts its questions.
func nameServer(t *testing.T, address string, records ...string) *atomic.Int64 {
	var zone []dns.RR
	for _, text := range records {
		record, err := dns.NewRR(text)
		must(t, err)
		zone = append(zone, record)
	}
	glue, err := dns.NewRR("ns.corp.internal. A 10.0.0.53")
	must(t, err)
	asked := new(atomic.Int64)
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		asked.Add(1)
		reply, question := new(dns.Msg).SetRcode(query, dns.RcodeNameError), query.Question[0]
		reply.Extra, reply.Authoritative = []dns.RR{glue}, dns.IsSubDomain("own.example.net.", question.Name)
		for _, record := range zone {
			if header := record.Header(); question.Qtype == dns.TypeAXFR || strings.EqualFold(header.Name, question.Name) {
				reply.Rcode = dns.RcodeSuccess
				if alias, isAlias := record.(*dns.CNAME); isAlias {
					reply.Answer, question.Name = append(reply.Answer, record), alias.Target
				} else if header.Rrtype == question.Qtype || question.Qtype >= dns.TypeIXFR {
					reply.Answer = append(reply.Answer, record)
				}
			}
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(dns.MinMsgSize)
		}
		_ = w.WriteMsg(reply)
	})
	udp, err := net.ListenPacket("udp4", address+":53")
	must(t, err)
	tcp, err := net.Listen("tcp4", address+":53")
	must(t, err)
	t.Cleanup(func() { _, _ = udp.Close(), tcp.Close() })
	for _, server := range []*dns.Server{{PacketConn: udp, Handler: handler}, {Listener: tcp, Handler: handler}} {
		go func() { _ = server.ActivateAndServe() }()
	}
	return asked
}

func resolvingCluster(t *testing.T, resolvConf string) (*Fabric, place) {
	f, err := OpenFabric("aaaaaaaa", netip.MustParsePrefix("10.100.0.0/16"), nil, slog.New(slog.DiscardHandler))
	must(t, err)
	path := filepath.Join(t.TempDir(), "resolv.conf")
	must(t, os.WriteFile(path, []byte(resolvConf), 0o600))
	f.upstream = resolver.NewUpstream(path)
	tenant, err := f.Attach(0)
	must(t, err)
	t.Cleanup(func() { stop(t, f, tenant) })
	return f, tenant.Do
}

// dig takes "NAME TYPE", and returns the reply's code and the data of all its records.
func (p place) dig(t *testing.T, network, question string) string {
	name, kind, _ := strings.Cut(question, " ")
	var reply *dns.Msg
	if err := p(func() (err error) {
		// A stub resolver waits this long.
		client := dns.Client{Net: network, Timeout: 5 * time.Second}
		reply, _, err = client.Exchange(new(dns.Msg).SetQuestion(name+".", dns.StringToType[kind]), ResolverAddress+":53")
		return err
	}); err != nil {
		t.Errorf("%s: %v", question, err)
		return ""
	}
	words := []string{dns.RcodeToString[reply.Rcode]}
	for _, record := range slices.Concat(reply.Answer, reply.Ns, reply.Extra) {
		words = append(words, strings.TrimPrefix(record.String(), record.Header().String()))
	}
	return strings.Join(words, " ")
}

func TestResolverKeepsInternalNames(t *testing.T) {
	nameServer(t, "127.0.0.2",
		"www.example.com. A 203.0.113.1", "www.example.com. AAAA 2001:db8::1", "example.com. MX 1 mail.example.com.", "example.com. TXT public",
		"cdn.example.com. CNAME edge.example.org.", "edge.example.org. A 203.0.113.2", "shop.co.za. TXT public", "shop.com.np. TXT public",
		"mixed.example.com. A 10.0.0.1", "mixed.example.com. A 203.0.113.3", "mixed.example.com. AAAA fd00::1", "mixed.example.com. HTTPS 1 . ipv4hint=10.0.0.1",
		"split.example.com. A 192.168.1.9", "lure.example.com. CNAME db.corp.internal.",
		"db.corp.internal. A 10.0.0.2", "db.corp.internal. TXT secret", "nas. A 10.0.0.3", "_ldap._tcp.corp.lan. SRV 0 0 389 dc.corp.lan.",
		"wiki.hq.example.org. TXT secret", "wiki.hq.example.org. A 203.0.113.4", "own.example.net. TXT secret",
		"2.0.0.10.in-addr.arpa. PTR db.corp.internal.", "1.113.0.203.in-addr.arpa. PTR www.example.com.")
	f, cluster := resolvingCluster(t, "nameserver 127.0.0.2\nsearch hq.example.org\n")
	for question, want := range map[string]string{
		"www.example.com A": "NOERROR 203.0.113.1", "www.example.com AAAA": "NOERROR 2001:db8::1", "example.com MX": "NOERROR 1 mail.example.com.",
		"example.com TXT": `NOERROR "public"`, "shop.co.za TXT": `NOERROR "public"`, "shop.com.np TXT": `NOERROR "public"`,
		"cdn.example.com A": "NOERROR edge.example.org. 203.0.113.2", "1.113.0.203.in-addr.arpa PTR": "NOERROR www.example.com.",
		"wiki.hq.example.org A": "NOERROR 203.0.113.4", "missing.example.com A": "NXDOMAIN", "example.com A": "NOERROR",

		"example.com AXFR": "REFUSED", "example.com IXFR": "REFUSED", "db.corp.internal ANY": "REFUSED",
		"mixed.example.com A": "NOERROR 203.0.113.3", "mixed.example.com AAAA": "NOERROR", "mixed.example.com HTTPS": "NOERROR",
		"split.example.com A": "NXDOMAIN", "lure.example.com A": "NXDOMAIN", "lure.example.com TXT": "NOERROR",
		"db.corp.internal A": "NXDOMAIN", "DB.Corp.INTERNAL TXT": "NOERROR", "missing.corp.internal A": "NXDOMAIN", "missing.corp.internal TXT": "NOERROR",
		"nas A": "NXDOMAIN", "_ldap._tcp.corp.lan SRV": "NOERROR", "wiki.hq.example.org TXT": "NOERROR", "own.example.net TXT": "NOERROR",
		"2.0.0.10.in-addr.arpa PTR": "NOERROR",
	} {
		for _, network := range []string{"udp", "tcp"} {
			if got := cluster.dig(t, network, question); got != want {
				t.Errorf("%s by %s gives %q, want %q", question, network, got, want)
			}
		}
	}

	t.Log("an address that the operator opens can be found by its name")
	must(t, f.Allow([]netip.Prefix{netip.MustParsePrefix("10.0.0.2/32")}))
	for question, want := range map[string]string{"db.corp.internal A": "NOERROR 10.0.0.2", "lure.example.com A": "NOERROR 10.0.0.2", "nas A": "NXDOMAIN"} {
		if got := cluster.dig(t, "udp", question); got != want {
			t.Errorf("%s gives %q, want %q", question, got, want)
		}
	}
}

func TestResolverAnswersWithItsTenantsOwnNames(t *testing.T) {
	f, other := resolvingCluster(t, "nameserver 127.0.0.2\n")
	nameServer(t, "127.0.0.2", "www.desk. A 203.0.113.1")
	tenant, err := f.Attach(1)
	must(t, err)
	t.Cleanup(func() { must(t, tenant.Detach()) })
	tenant.ResolveWith(func(name string) (netip.Addr, bool) { return netip.MustParseAddr("10.42.3.1"), name == "desk" })
	for question, want := range map[string]string{
		"desk A": "NOERROR 10.42.3.1", "Desk A": "NOERROR 10.42.3.1", "desk AAAA": "NOERROR", "www.desk A": "NOERROR 203.0.113.1", "shelf A": "NXDOMAIN",
	} {
		if got := place(tenant.Do).dig(t, "udp", question); got != want {
			t.Errorf("%s gives %q, want %q", question, got, want)
		}
	}
	if got := other.dig(t, "udp", "desk A"); got != "NXDOMAIN" {
		t.Errorf("another tenant gets %q", got)
	}
}

func TestResolverPassesSilentServersAndCaches(t *testing.T) {
	for _, address := range []string{"127.0.0.3:53", "127.0.0.4:53"} {
		silent, err := net.ListenPacket("udp4", address)
		must(t, err)
		defer silent.Close()
	}
	const names, rounds = 400, 3
	records := []string{"brief.example.com. 0 A 203.0.113.1", "long.example.com. TXT" + strings.Repeat(" "+strings.Repeat("x", 200), 10)}
	for i := range names {
		records = append(records, fmt.Sprintf("n%d.example.com. A 203.0.113.1", i))
	}
	asked := nameServer(t, "127.0.0.2", records...)
	_, cluster := resolvingCluster(t, "nameserver 127.0.0.3\nnameserver 127.0.0.4\nnameserver 127.0.0.2\n")
	if got := cluster.dig(t, "tcp", "long.example.com TXT"); strings.Count(got, "x") != 2000 {
		t.Fatalf("an answer that needs TCP is %.50q", got)
	}

	asked.Store(0)
	var clients sync.WaitGroup
	for client := range 40 {
		clients.Go(func() {
			for i := client; i < names*rounds; i += 40 {
				if got := cluster.dig(t, "udp", fmt.Sprintf("n%d.example.com A", i%names)); got != "NOERROR 203.0.113.1" {
					t.Errorf("question %d gives %q", i, got)
					return
				}
			}
		})
	}
	clients.Wait()
	cluster.dig(t, "udp", "brief.example.com A")
	cluster.dig(t, "udp", "brief.example.com A")
	if asked.Load() != names+2 {
		t.Errorf("the server was asked %d times, want once for each of %d names and twice for one that has expired", asked.Load(), names)
	}
}
