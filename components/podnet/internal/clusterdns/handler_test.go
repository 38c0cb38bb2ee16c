package clusterdns

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	k8stesting "k8s.io/client-go/testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func self() netip.AddrPort { return netip.MustParseAddrPort("169.254.20.10:53") }

func service(name, address string) *corev1.Service {
	return &corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}, Spec: corev1.ServiceSpec{
		ClusterIP: address, ClusterIPs: []string{address}, Ports: []corev1.ServicePort{{Name: "http", Protocol: corev1.ProtocolTCP, Port: 80}},
	}}
}

func alias(name, target string) *corev1.Service {
	s := service(name, "")
	s.Spec = corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: target}
	return s
}

func slice(name, service string, endpoints ...discoveryv1.Endpoint) *discoveryv1.EndpointSlice {
	return &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: service}},
		Ports:      []discoveryv1.EndpointPort{{Name: new("http"), Port: new(int32(8080))}}, Endpoints: endpoints,
	}
}

func at(address string) discoveryv1.Endpoint {
	return discoveryv1.Endpoint{Addresses: []string{address}}
}

// upstream serves example.com by UDP on the loopback.
func upstream(t *testing.T) netip.AddrPort {
	socket, err := net.ListenPacket("udp4", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	server := &dns.Server{PacketConn: socket, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
		if query.Question[0].Name == "example.com." {
			reply.Rcode, reply.Answer = dns.RcodeSuccess, []dns.RR{addressRecord("example.com.", netip.MustParseAddr("192.0.2.1"))}
		}
		_ = w.WriteMsg(reply)
	})}
	go func() { _ = server.ActivateAndServe() }()
	return socket.LocalAddr().(*net.UDPAddr).AddrPort()
}

// A recorder keeps a reply as a client would read it.
type recorder struct {
	dns.ResponseWriter
	local net.Addr
	reply dns.Msg
	size  int
}

func (r *recorder) LocalAddr() net.Addr { return r.local }

func (r *recorder) WriteMsg(reply *dns.Msg) error {
	packed, err := reply.Pack()
	if r.size = len(packed); err != nil {
		return err
	}
	return r.reply.Unpack(packed)
}

func ask(h dns.Handler, name string, kind uint16) *dns.Msg {
	w := &recorder{local: &net.UDPAddr{}}
	h.ServeDNS(w, new(dns.Msg).SetQuestion(name, kind))
	return &w.reply
}

// summary gives the code, and the data of the answers and additional records.
func summary(reply *dns.Msg) string {
	var data []string
	for _, record := range slices.Concat(reply.Answer, reply.Extra) {
		data = append(data, strings.TrimSuffix(strings.TrimPrefix(record.String(), record.Header().String()), ".svc."+origin))
	}
	slices.Sort(data)
	return strings.Join(append([]string{dns.RcodeToString[reply.Rcode]}, data...), ", ")
}

func start(t *testing.T, client *fake.Clientset) dns.Handler {
	// Nothing listens at the first.
	h, err := New(t.Context(), client, self(), []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:0"), upstream(t)}, slog.New(slog.DiscardHandler))
	must(t, err)
	return h
}

func TestSpecification(t *testing.T) {
	first, unready := at("10.42.1.5"), at("10.42.1.7")
	first.Hostname, unready.Conditions.Ready = new("db-0"), new(false)
	h := start(t, fake.NewSimpleClientset(
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}},
		service("web", "10.43.0.7"), slice("web-a", "web", at("10.42.1.9")), service("six", "fd00::7"),
		service("db", "None"), slice("db-a", "db", first, unready), slice("db-b", "db", first, at("10.42.2.6")),
		service("down", "None"), slice("down-a", "down", unready),
		alias("out", "example.com"), alias("in", "web.shop.svc.cluster.local."), alias("broken", "nowhere.test"), alias("loop", "loop.shop.svc.cluster.local"),
	))
	for question, want := range map[string]string{
		"A web.shop.svc":                   "NOERROR, 10.43.0.7",
		"A WEB.Shop.svc":                   "NOERROR, 10.43.0.7",
		"AAAA web.shop.svc":                "NOERROR",
		"AAAA six.shop.svc":                "NOERROR, fd00::7",
		"SRV _http._tcp.web.shop.svc":      "NOERROR, 0 100 80 web.shop, 10.43.0.7",
		"SRV _http._udp.web.shop.svc":      "NXDOMAIN",
		"A _tcp.web.shop.svc":              "NOERROR",
		"A 10-42-1-9.web.shop.svc":         "NOERROR, 10.42.1.9",
		"A db.shop.svc":                    "NOERROR, 10.42.1.5, 10.42.2.6",
		"A db-0.db.shop.svc":               "NOERROR, 10.42.1.5",
		"A db-1.db.shop.svc":               "NXDOMAIN",
		"SRV _http._tcp.db.shop.svc":       "NOERROR, 0 100 8080 10-42-2-6.db.shop, 0 100 8080 db-0.db.shop, 10.42.1.5, 10.42.2.6",
		"SRV db.shop.svc":                  "NOERROR, 0 100 8080 10-42-2-6.db.shop, 0 100 8080 db-0.db.shop, 10.42.1.5, 10.42.2.6",
		"A down.shop.svc":                  "NXDOMAIN",
		"A out.shop.svc":                   "NOERROR, 192.0.2.1, example.com.",
		"CNAME out.shop.svc":               "NOERROR, example.com.",
		"A in.shop.svc":                    "NOERROR, 10.43.0.7, web.shop",
		"A broken.shop.svc":                "NXDOMAIN, nowhere.test.",
		"A loop.shop.svc":                  "SERVFAIL" + strings.Repeat(", loop.shop", maxAliases+1),
		"A 10-42-1-5.shop.pod":             "NOERROR, 10.42.1.5",
		"A 10-42-1-5.other.pod":            "NXDOMAIN",
		"A 10-42-1-256.shop.pod":           "NXDOMAIN",
		"A x.10-42-1-5.shop.pod":           "NXDOMAIN",
		"A shop.svc":                       "NOERROR",
		"A other.svc":                      "NXDOMAIN",
		"A svc":                            "NOERROR",
		"A example.com":                    "NXDOMAIN",
		"A example.com.shop.svc":           "NXDOMAIN",
		"TXT dns-version":                  `NOERROR, "1.1.0"`,
		"NS cluster.local.":                "NOERROR, ns.dns.cluster.local.",
		"A ns.dns":                         "NOERROR, 169.254.20.10",
		"AXFR cluster.local.":              "REFUSED",
		"PTR 7.0.43.10.in-addr.arpa.":      "NOERROR, web.shop",
		"PTR 5.1.42.10.in-addr.arpa.":      "NOERROR, db-0.db.shop",
		"PTR 7.1.42.10.in-addr.arpa.":      "NXDOMAIN",
		"A 7.0.43.10.in-addr.arpa.":        "NOERROR",
		"A example.com.":                   "NOERROR, 192.0.2.1",
		"A web.shop.svc.notcluster.local.": "NXDOMAIN",
	} {
		kind, name, _ := strings.Cut(question, " ")
		relative := !dns.IsFqdn(name)
		if relative {
			name += "." + origin
		}
		reply := ask(h, name, dns.StringToType[kind])
		if got := summary(reply); got != want || !reply.RecursionAvailable {
			t.Errorf("%s gives %q, want %q", question, got, want)
		} else if len(reply.Answer) > 0 && reply.Answer[0].Header().Name != name {
			t.Errorf("%s is answered for %s", question, reply.Answer[0].Header().Name)
		} else if relative && len(reply.Answer) == 0 && (len(reply.Ns) != 1 || !reply.Authoritative) {
			t.Errorf("%s is denied without the zone's SOA", question)
		}
	}
}

func TestTruncation(t *testing.T) {
	const count = 200
	crowd := slice("many-a", "many")
	for i := range count {
		crowd.Endpoints = append(crowd.Endpoints, at(fmt.Sprint("10.42.1.", i)))
	}
	h := start(t, fake.NewSimpleClientset(service("many", "None"), crowd))
	query := new(dns.Msg).SetQuestion("many.shop.svc."+origin, dns.TypeA)
	for limit, query := range map[int]*dns.Msg{dns.MinMsgSize: query, maxUDP: query.Copy().SetEdns0(4096, false)} {
		w := &recorder{local: &net.UDPAddr{}}
		if h.ServeDNS(w, query); !w.reply.Truncated || w.size > limit || w.size < limit-50 {
			t.Errorf("with room for %d bytes the reply has %d, truncated %t", limit, w.size, w.reply.Truncated)
		}
	}
	w := &recorder{local: &net.TCPAddr{}}
	if h.ServeDNS(w, query); w.reply.Truncated || len(w.reply.Answer) != count {
		t.Errorf("by TCP there are %d answers", len(w.reply.Answer))
	}
}

func TestOddQueries(t *testing.T) {
	h := start(t, fake.NewSimpleClientset())
	for want, change := range map[int]func(*dns.Msg){
		dns.RcodeFormatError:    func(m *dns.Msg) { m.Question = nil },
		dns.RcodeNotImplemented: func(m *dns.Msg) { m.Opcode = dns.OpcodeNotify },
		dns.RcodeRefused:        func(m *dns.Msg) { m.Question[0].Qclass = dns.ClassCHAOS },
		dns.RcodeBadVers:        func(m *dns.Msg) { m.SetEdns0(512, false).IsEdns0().SetVersion(1) },
	} {
		query, w := new(dns.Msg).SetQuestion(origin, dns.TypeSOA), &recorder{local: &net.UDPAddr{}}
		change(query)
		if h.ServeDNS(w, query); w.reply.Rcode != want {
			t.Errorf("the code is %d, want %d", w.reply.Rcode, want)
		}
	}
}

func TestFollowsChanges(t *testing.T) {
	client := fake.NewSimpleClientset()
	h := start(t, client)
	_, err := client.CoreV1().Services("shop").Create(t.Context(), service("web", "10.43.0.7"), metav1.CreateOptions{})
	must(t, err)
	for deadline := time.Now().Add(time.Minute); len(ask(h, "web.shop.svc."+origin, dns.TypeA).Answer) == 0; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("a new Service gets no name")
		}
	}
}

func TestNeverAnswersBeforeItKnowsTheCluster(t *testing.T) {
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	client := fake.NewSimpleClientset()
	client.PrependReactor("list", "endpointslices", func(k8stesting.Action) (bool, runtime.Object, error) {
		giveUp()
		return true, nil, context.Canceled
	})
	if _, err := New(ctx, client, self(), nil, slog.New(slog.DiscardHandler)); err == nil || !strings.Contains(err.Error(), "from the apiserver") {
		t.Errorf("without EndpointSlices, got %v", err)
	}
}

func TestHostsNameServers(t *testing.T) {
	f := newForwarder(self(), nil, slog.New(slog.DiscardHandler))
	f.resolvConf = filepath.Join(t.TempDir(), "resolv.conf")
	if reply := f.ask("udp", new(dns.Msg).SetQuestion("example.com.", dns.TypeA)); reply.Rcode != dns.RcodeServerFailure {
		t.Errorf("with no name server the reply is %v", reply)
	}
	must(t, os.WriteFile(f.resolvConf, []byte("nameserver 169.254.20.10\nnameserver junk\nnameserver 192.0.2.53\nnameserver fd00::53\n"), 0o600))
	if got, err := f.servers(); fmt.Sprint(got) != "[192.0.2.53:53 [fd00::53]:53]" {
		t.Errorf("the servers are %v: %v", got, err)
	}
}
