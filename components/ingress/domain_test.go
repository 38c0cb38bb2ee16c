package ingress_test

import (
	"bufio"
	"crypto/ed25519"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/pki"
)

func tenant(connections int) ingress.Tenant {
	return ingress.Tenant{Connections: ingress.NewLimit(connections), Orders: new(ingress.Budget), Certificates: "tenant/certificates", Failed: func() {}}
}

func carriedURL(node *link.Node) string {
	return fmt.Sprintf("https://%.16s.apps.example.org", node.Ticket().Key)
}

// A cluster ends TLS itself, under an authority of its own. It says the client's address, and then talks without end if asked to.
type cluster struct {
	ca     *pki.Pair
	host   string
	served atomic.Int32
}

func pass(domain *ingress.Domain, label string, connections int) *cluster {
	c := &cluster{ca: must(pki.NewCA(label)), host: domain.Host(label)}
	leaf := must(c.ca.Issue(pki.Leaf{Hosts: []string{c.host}, NotAfter: pki.Forever()}))
	must(domain.Pass(label, ingress.NewLimit(connections), func(raw net.Conn) {
		c.served.Add(1)
		defer c.served.Add(-1)
		conn := tls.Server(raw, &tls.Config{Certificates: []tls.Certificate{*leaf.TLS()}})
		defer conn.Close()
		_, _ = fmt.Fprintln(conn, conn.RemoteAddr())
		for _, err := conn.Read(make([]byte, 1)); err == nil; {
			_, err = conn.Write(make([]byte, 16<<10))
		}
	}))
	return c
}

func (c *cluster) dial(address string) (net.Conn, error) {
	conn, err := tls.DialWithDialer(&net.Dialer{Timeout: time.Minute}, "tcp", address, &tls.Config{ServerName: c.host, RootCAs: c.ca.Pool()})
	if err != nil {
		return nil, err
	}
	if heard, err := link.ReadLine(conn); heard != conn.LocalAddr().String() {
		_ = conn.Close()
		return nil, fmt.Errorf("the cluster hears %q (%w), want %s", heard, err, conn.LocalAddr())
	}
	return conn, nil
}

func (c *cluster) answers(address string) bool {
	conn, err := c.dial(address)
	return err == nil && conn.Close() == nil
}

// statuses asks for each host in turn, on one connection.
func statuses(address string, config *tls.Config, hosts ...string) string {
	conn, err := tls.Dial("tcp", address, config)
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	var codes []int
	answers := bufio.NewReader(conn)
	for _, host := range hosts {
		_, _ = fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\n\r\n", host)
		answer := must(http.ReadResponse(answers, nil)) //nolint:bodyclose // it is, below
		_, _ = io.Copy(io.Discard, answer.Body)
		_, codes = answer.Body.Close(), append(codes, answer.StatusCode)
	}
	return fmt.Sprint(codes)
}

func TestDomain(t *testing.T) {
	t.Parallel()
	ca, fronts, p := must(pki.NewCA("test")), ingress.NewFronts(nil, quiet()), withFiles(t, "https://berth.test")
	issue(ca, p, "berth.test", time.Hour)
	domain := must(fronts.OpenDomain(p))
	refused(t, domain.Err(), "not *.berth.test")
	issue(ca, p, "berth.test", time.Hour, "*.berth.test", "market.test")
	must(0, domain.Err())
	must(0, fronts.TryListen(p))
	refused(t, ingress.NewFronts(nil, quiet()).TryListen(p), "stop the program that has it")

	must(domain.Open(t.Context())).Close()
	own, app := must(domain.Open(t.Context())), must(domain.Add("an-app", tenant(8), http.HandlerFunc(greet)))
	own.Serve(http.HandlerFunc(greet))
	must(0, domain.Otherwise(func(label string) bool { return strings.Contains(label, "-") }, http.NotFoundHandler()))
	p.URL = "https://market.test"
	neighbour, c := must(fronts.Open(t.Context(), p)), pass(domain, "cluster", 1)
	_, err := domain.Add("an-app", tenant(1), nil)
	refused(t, err, "another app has the name")

	for _, row := range [][3]string{
		{"berth.test", "berth.test BERTH.test:443 an-app.berth.test", "[200 200 421]"},
		{"an-app.berth.test", "an-app.berth.test berth.test market.test cluster.berth.test no-app.berth.test", "[200 421 421 421 421]"},
		{"no-app.berth.test", "no-app.berth.test", "[404]"},
		{"no-app.berth.test", "an-app.berth.test", "[421]"},
		{"market.test", "market.test", "[503]"},
		{"gone.berth.test", "", "unrecognized name"},
		{"below.cluster.berth.test", "", "unrecognized name"},
	} {
		if got := statuses(p.Listen, &tls.Config{ServerName: row[0], RootCAs: ca.Pool()}, strings.Fields(row[1])...); !strings.Contains(got, row[2]) {
			t.Errorf("a connection for %s that asks for %s gets %s, want %s", row[0], row[1], got, row[2])
		}
	}

	silent, only := must(net.Dial("tcp", p.Listen)), must(c.dial(p.Listen))
	defer silent.Close()
	if answer, _ := visit(app.Origin, p.Listen, ca.Pool()); c.answers(p.Listen) || answer != greeting(app) {
		t.Errorf("a cluster's limit does not hold, or holds for an app, which answers %q", answer)
	}
	_ = only.Close()
	eventually(t, "the cluster's place is free again", func() bool { return c.answers(p.Listen) })
	domain.Close()
	neighbour.Close()
	_ = must(net.Listen("tcp", p.Listen)).Close()
}

func TestCarriedDomain(t *testing.T) {
	t.Parallel()
	// The dispatcher's certificate files do not exist: it needs none.
	outside, fronts := withFiles(t, "https://apps.example.org"), ingress.NewFronts(nil, quiet())
	var known atomic.Bool
	options := link.Options{
		Key: ed25519.NewKeyFromSeed(make([]byte, 32)), Listen: netip.MustParseAddrPort(freeAddress()), Serves: func(link.Key) bool { return known.Load() },
	}
	public, stop := dispatch(t, options, fronts, outside)
	home := behind(t, public, nil)
	ca, p := must(pki.NewCA("test")), withFiles(t, "https://wrong.apps.example.org")
	p.Listen = ""
	carry := func() *ingress.Domain { return must(ingress.NewFronts(nil, quiet()).CarryDomain(p, home, public)) }
	says := func(domain *ingress.Domain, words string) {
		t.Helper()
		eventually(t, "the domain says: "+words, func() bool { return strings.Contains(fmt.Sprint(domain.Err()), words) })
	}
	domain := carry()
	_, err := domain.Open(t.Context())
	refused(t, err, "add "+home.Ticket().Key.String()+" to links.peers")
	known.Store(true)
	says(domain, "set sharedPort.url to "+carriedURL(home))
	domain.Close()

	p.URL = carriedURL(home)
	domain = carry()
	defer domain.Close()
	issue(ca, p, domain.Name, time.Hour, domain.Host("*"))
	must(domain.Open(t.Context())).Serve(http.HandlerFunc(greet))
	if got := statuses(outside.Listen, &tls.Config{ServerName: domain.Name, RootCAs: ca.Pool()}, domain.Name, domain.Name); got != "[200 200]" {
		t.Errorf("the domain's own name gives %s", got)
	}

	t.Log("more connections than a link has streams, of which some stop reading, hold up no other")
	c := pass(domain, "far.below", 1024)
	var open []net.Conn
	for i := range 400 {
		if open = append(open, must(c.dial(outside.Listen))); i < 8 {
			must(open[i].Write([]byte{0}))
		}
	}
	must(io.CopyN(io.Discard, open[0], 32<<20))
	for _, conn := range open {
		_ = conn.Close()
	}
	eventually(t, "the connections have ended at the far end", func() bool { return c.served.Load() == 0 })

	stop()
	says(domain, "reach the dispatcher")
	dispatch(t, options, fronts, outside)
	eventually(t, "the cluster answers after the dispatcher's restart", func() bool { return c.answers(outside.Listen) })

	lasting := must(c.dial(outside.Listen))
	defer lasting.Close()
	known.Store(false)
	says(domain, "to links.peers")
	if _, err := lasting.Read(make([]byte, 1)); err == nil || c.answers(outside.Listen) {
		t.Error("a peer that was struck off is still reached")
	}
}
