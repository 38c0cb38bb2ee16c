package ingress_test

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/pki"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func quiet() *slog.Logger { return slog.New(slog.DiscardHandler) }

func freeAddress() string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

// greet answers with the host that was asked for and the caller's address.
func greet(w http.ResponseWriter, r *http.Request) {
	caller, _, _ := net.SplitHostPort(r.RemoteAddr)
	_, _ = fmt.Fprintf(w, "%s for %s", r.Host, caller)
}

// visit asks for an origin at an address, on a new connection. It returns the answer and the certificate's serial.
func visit(origin, address string, roots *x509.CertPool) (answer, serial string) {
	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true,
		DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("tcp", address) },
	}}
	request := must(http.NewRequest(http.MethodGet, origin, nil))
	request.Header.Set("X-Forwarded-For", "192.0.2.1")
	response, err := client.Do(request)
	if err != nil {
		return err.Error(), ""
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return string(body), pki.Serial(response.TLS.PeerCertificates[0])
}

func greeting(site *ingress.Site) string {
	return strings.TrimPrefix(site.Origin, "https://") + " for 127.0.0.1"
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("still not so: " + what)
		}
	}
}

func refused(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

// issue writes a certificate as an editor on Windows saves it.
func issue(ca *pki.Pair, p ingress.Public, host string, lifetime time.Duration, more ...string) (serial string) {
	leaf := must(ca.Issue(pki.Leaf{Hosts: append(more, host), NotAfter: time.Now().Add(lifetime)}))
	for file, text := range map[string][]byte{p.CertFile: leaf.CertPEM(), p.KeyFile: pki.KeyPEM(leaf.Key)} {
		must(0, os.WriteFile(file, []byte("\uFEFF"+strings.ReplaceAll(string(text), "\n", "\r\n")), 0o600))
	}
	return pki.Serial(leaf.Cert)
}

func withFiles(t *testing.T, url string) ingress.Public {
	dir := t.TempDir()
	return ingress.Public{URL: url, Listen: freeAddress(), CertFile: filepath.Join(dir, "cert"), KeyFile: filepath.Join(dir, "key")}
}

func TestFiles(t *testing.T) {
	t.Parallel()
	ca, fronts, p := must(pki.NewCA("test")), ingress.NewFronts(nil, quiet()), withFiles(t, "HTTPS://One.example.org/")
	open := func() error {
		_, err := fronts.Open(t.Context(), p)
		return err
	}
	refused(t, open(), "no such file")
	issue(ca, p, "other.example.org", time.Hour)
	refused(t, open(), "not one.example.org")
	issue(ca, p, "*.example.org", -time.Minute)
	refused(t, open(), "expired")

	issue(ca, p, "*.example.org", time.Hour)
	one := must(fronts.Open(t.Context(), p))
	refused(t, open(), "another app has the name")
	p.URL = "https://two.example.org:8443"
	two := must(fronts.Open(t.Context(), p))
	if one.Origin != "https://one.example.org" || two.Origin != p.URL {
		t.Errorf("the origins are %s and %s", one.Origin, two.Origin)
	}
	one.Close()
	two.Serve(http.HandlerFunc(greet))
	renewed := issue(ca, p, "*.example.org", time.Hour)
	eventually(t, "the renewed certificate is served", func() bool {
		answer, serial := visit(two.Origin, p.Listen, ca.Pool())
		if answer != greeting(two) {
			t.Fatal(answer)
		}
		return serial == renewed
	})
	two.Close()
	_ = must(net.Listen("tcp", p.Listen)).Close()
}

func TestBadDescriptions(t *testing.T) {
	t.Parallel()
	for _, url := range []string{"", "a.example.org", "http://a.example.org", "https://a.example.org/x", "https://u@a.example.org", "https://192.0.2.1", "https://*.example.org", "https://a.example.org:65536"} {
		refused(t, ingress.Public{URL: url, ACMEDirectory: "https://ca.example.org"}.Check(), "not an https origin")
	}
	refused(t, ingress.Public{URL: "https://a.example.org"}.Check(), "give either")
	refused(t, ingress.Public{URL: "https://a.example.org", CertFile: "/a"}.Check(), "give both")
}

// dispatch starts a public machine's node and dispatcher.
func dispatch(t *testing.T, options link.Options, fronts *ingress.Fronts, p ingress.Public) (peer link.Peer, stop func()) {
	node := must(link.Open(options))
	end := must((&ingress.Dispatcher{Fronts: fronts, Link: node, Serves: options.Serves, Public: func() ingress.Public { return p }}).Start())
	stop = sync.OnceFunc(func() {
		end()
		_ = node.Close()
	})
	t.Cleanup(stop)
	return node.Ticket().Peer, stop
}

func behind(t *testing.T, relay link.Peer, key ed25519.PrivateKey) *link.Node {
	node := must(link.Open(link.Options{Relay: &relay, Key: key}))
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func TestDispatcher(t *testing.T) {
	t.Parallel()
	ca, fronts, p := must(pki.NewCA("test")), ingress.NewFronts(nil, quiet()), withFiles(t, "https://apps.example.org")
	issue(ca, p, "*.apps.example.org", time.Hour)
	var known atomic.Bool
	options := link.Options{
		Key: ed25519.NewKeyFromSeed(make([]byte, 32)), Listen: netip.MustParseAddrPort(freeAddress()), Serves: func(link.Key) bool { return known.Load() },
	}
	public, stop := dispatch(t, options, fronts, p)
	_, key, _ := ed25519.GenerateKey(nil)
	home := behind(t, public, key)
	lease := func(node *link.Node, app string) (*ingress.Site, error) {
		site, err := ingress.Dispatched(t.Context(), node, public, app, quiet())
		if err == nil {
			site.Serve(http.HandlerFunc(greet))
			t.Cleanup(site.Close)
		}
		return site, err
	}
	answers := func(site *ingress.Site) bool {
		answer, _ := visit(site.Origin, p.Listen, ca.Pool())
		return answer == greeting(site)
	}
	_, err := lease(home, "bidder")
	refused(t, err, "add "+home.Ticket().Key.String()+" to links.peers")
	known.Store(true)
	_, err = lease(home, "a.b")
	refused(t, err, "cannot be part of a host name")

	site, neighbour := must(lease(home, "bidder")), must(lease(behind(t, public, nil), "bidder"))
	if site.Origin == neighbour.Origin || !answers(site) || !answers(neighbour) {
		t.Fatalf("%s and %s do not both answer for themselves", site.Origin, neighbour.Origin)
	}
	_, err = lease(home, "bidder")
	refused(t, err, "another app of this machine")
	stop()
	dispatch(t, options, fronts, p)
	eventually(t, "the origin answers after the dispatcher's restart", func() bool { return answers(site) })

	site.Close()
	_ = home.Close()
	home = behind(t, public, key)
	if again := must(lease(home, "bidder")); again.Origin != site.Origin || !answers(again) {
		t.Errorf("after its own restart the app has %s, want %s", again.Origin, site.Origin)
	}
	for i := range 15 {
		must(lease(home, fmt.Sprint("app", i)))
	}
	_, err = lease(home, "last")
	refused(t, err, "at most 16")

	if known.Store(false); answers(site) {
		t.Error("a peer that was struck off still answers")
	}
}
