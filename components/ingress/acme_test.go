//go:build linux

package ingress_test

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/letsencrypt/pebble/v2/ca"
	"github.com/letsencrypt/pebble/v2/db"
	"github.com/letsencrypt/pebble/v2/va"
	"github.com/letsencrypt/pebble/v2/wfe"
	"github.com/miekg/dns"

	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/vault"
)

// TestMain makes the system trust httptest's one certificate, which each pebble serves. The roots are read only once.
func TestMain(m *testing.M) {
	sample := httptest.NewTLSServer(nil)
	sample.Close()
	roots := must(os.CreateTemp("", "roots"))
	defer os.Remove(roots.Name())
	must(0, errors.Join(pem.Encode(roots, &pem.Block{Type: "CERTIFICATE", Bytes: sample.Certificate().Raw}), roots.Close()))
	must(0, errors.Join(os.Setenv("SSL_CERT_FILE", roots.Name()), os.Setenv("PEBBLE_VA_NOSLEEP", "1")))
	m.Run()
}

// pebble starts Let's Encrypt's test authority, for which every name is loopback and challenges go to one port.
func pebble(t *testing.T, port uint16, profile ca.Profile) (server *httptest.Server, roots *x509.CertPool) {
	resolver := &dns.Server{Listener: must(net.Listen("tcp", "127.0.0.1:0")), Handler: dns.HandlerFunc(func(w dns.ResponseWriter, question *dns.Msg) {
		answer := new(dns.Msg).SetReply(question)
		if q := question.Question[0]; q.Qtype == dns.TypeA {
			answer.Answer = []dns.RR{must(dns.NewRR(q.Name + " A 127.0.0.1"))}
		}
		_ = w.WriteMsg(answer)
	})}
	go func() { _ = resolver.ActivateAndServe() }()
	t.Cleanup(func() { _ = resolver.Shutdown() })

	logger, store := log.New(io.Discard, "", 0), db.NewMemoryStore()
	authority := ca.New(logger, store, "", "ecdsa", 0, 1, map[string]ca.Profile{"default": profile})
	validator := va.New(logger, int(port), int(port), false, resolver.Listener.Addr().String(), store)
	front := wfe.New(logger, store, validator, authority, []string{"pebble.example.org"}, false, false, 1, 1)
	server = httptest.NewTLSServer(front.Handler())
	t.Cleanup(server.Close)

	roots = x509.NewCertPool()
	roots.AddCert(authority.GetRootCert(0).Cert)
	return server, roots
}

// A memoryVault keeps secrets for one test.
type memoryVault struct{ secrets sync.Map }

func (v *memoryVault) Get(_ context.Context, path string) ([]byte, error) {
	if secret, found := v.secrets.Load(path); found {
		return secret.([]byte), nil
	}
	return nil, vault.ErrNotFound
}

func (v *memoryVault) Create(_ context.Context, path string, secret []byte) error {
	if _, exists := v.secrets.LoadOrStore(path, secret); exists {
		return vault.ErrExists
	}
	return nil
}

func (v *memoryVault) Put(_ context.Context, path string, secret []byte) error {
	v.secrets.Store(path, secret)
	return nil
}

func (v *memoryVault) Delete(_ context.Context, path string) error {
	v.secrets.Delete(path)
	return nil
}

func (*memoryVault) Check(context.Context) error { return nil }

func TestACME(t *testing.T) {
	t.Parallel()
	secrets := new(memoryVault)
	p := ingress.Public{URL: "https://bidder.example.org", Listen: freeAddress()}
	authority, roots := pebble(t, netip.MustParseAddrPort(p.Listen).Port(), ca.Profile{})
	p.ACMEDirectory = authority.URL + wfe.DirectoryPath
	fronts := ingress.NewFronts(secrets, quiet())
	check := func(site *ingress.Site) (serial string) {
		t.Helper()
		site.Serve(http.HandlerFunc(greet))
		answer, serial := visit(site.Origin, p.Listen, roots)
		if answer != greeting(site) {
			t.Errorf("%s answers %q", site.Origin, answer)
		}
		site.Close()
		return serial
	}
	first := check(must(fronts.Open(t.Context(), p)))

	public, stop := dispatch(t, link.Options{Listen: netip.MustParseAddrPort(freeAddress()), Serves: func(link.Key) bool { return true }}, fronts, p)
	check(must(ingress.Dispatched(t.Context(), behind(t, public, nil), public, "app", quiet())))
	stop()

	// The authority's challenges go to a port that this site is not on.
	unreachable := ingress.Public{URL: "https://unreachable.example.org", Listen: freeAddress(), ACMEDirectory: p.ACMEDirectory}
	// The first site's port is free again by now, so the kernel may have chosen it.
	for unreachable.Listen == p.Listen {
		unreachable.Listen = freeAddress()
	}
	_, err := fronts.Open(t.Context(), unreachable)
	refused(t, err, "must reach this machine")

	authority.Close()
	// An order would now fail in another way.
	_, afterRestart := ingress.NewFronts(secrets, quiet()).Open(t.Context(), unreachable)
	refused(t, afterRestart, err.Error())
	refused(t, afterRestart, "the next order waits until")
	if again := check(must(ingress.NewFronts(secrets, quiet()).Open(t.Context(), p))); again != first {
		t.Errorf("after a restart the certificate is %s, want %s from the vault", again, first)
	}
}

func TestACMEForAHostOutsideTheDomain(t *testing.T) {
	t.Parallel()
	p := ingress.Public{URL: "https://berth.example.org", Listen: freeAddress()}
	authority, roots := pebble(t, netip.MustParseAddrPort(p.Listen).Port(), ca.Profile{})
	p.ACMEDirectory = authority.URL + wfe.DirectoryPath
	domain := must(ingress.NewFronts(new(memoryVault), quiet()).OpenDomain(p))
	defer domain.Close()
	site := must(domain.AddHost("shop.example.com", tenant(8), nil, http.HandlerFunc(greet)))
	defer site.Close()
	if answer, _ := visit("https://shop.example.com", p.Listen, roots); answer != greeting(site) {
		t.Errorf("%s answers %q (%v)", site.Origin, answer, site.Err())
	}
}

// The authority calls at the dispatcher's port, and the machine behind it answers the challenges.
func TestACMEThroughTheDispatcher(t *testing.T) {
	t.Parallel()
	secrets, outside := new(memoryVault), withFiles(t, "https://apps.example.org")
	authority, roots := pebble(t, netip.MustParseAddrPort(outside.Listen).Port(), ca.Profile{})
	public, _ := dispatch(t, link.Options{Listen: netip.MustParseAddrPort(freeAddress()), Serves: func(link.Key) bool { return true }}, ingress.NewFronts(nil, quiet()), outside)
	home := behind(t, public, nil)
	p := ingress.Public{URL: carriedURL(home), ACMEDirectory: authority.URL + wfe.DirectoryPath}
	domain := must(ingress.NewFronts(secrets, quiet()).CarryDomain(p, home, public))
	defer domain.Close()
	must(domain.Open(t.Context())).Close()

	owner, label := tenant(8), strings.Repeat("a", 63)
	site := must(domain.Add(label, owner, http.HandlerFunc(greet)))
	answer, first := visit(site.Origin, outside.Listen, roots)
	if answer != greeting(site) {
		t.Fatalf("%s answers %q (%v)", site.Origin, answer, site.Err())
	}
	if answer, _ := visit(domain.Origin("stranger"), outside.Listen, roots); !strings.Contains(answer, "unrecognized name") {
		t.Errorf("a name that nobody has gives %q", answer)
	}
	site.Close()

	owner.Orders.SpendAll()
	site, extra := must(domain.Add(label, owner, http.HandlerFunc(greet))), must(domain.Add("extra", owner, http.HandlerFunc(greet)))
	defer site.Close()
	defer extra.Close()
	if _, again := visit(site.Origin, outside.Listen, roots); again != first {
		t.Errorf("a name that comes back has the certificate %q, want %s from the vault", again, first)
	}
	eventually(t, "the name beyond the budget is refused", func() bool { return extra.Err() != nil })
	refused(t, extra.Err(), "new names a week")
	if stored := must(secrets.Get(t.Context(), owner.Certificates)); strings.Count(string(stored), "BEGIN EC PRIVATE KEY") != 1 {
		t.Error("the tenant's secret does not have exactly its one key")
	}

	must(0, domain.Err())
	authority.Close()
	late := must(domain.Add("late", tenant(8), http.HandlerFunc(greet)))
	defer late.Close()
	eventually(t, "the order fails", func() bool { return late.Err() != nil })
	refused(t, late.Err(), "its operator can see the cause")
	refused(t, domain.Err(), authority.URL)
}

func TestRenewal(t *testing.T) {
	t.Parallel()
	p := ingress.Public{URL: "https://berth.example.org", Listen: freeAddress()}
	authority, roots := pebble(t, netip.MustParseAddrPort(p.Listen).Port(), ca.Profile{ValidityPeriod: 9})
	p.ACMEDirectory = authority.URL + wfe.DirectoryPath
	fronts := ingress.NewFronts(new(memoryVault), quiet())
	site := must(fronts.Open(t.Context(), p))
	defer site.Close()
	serials := map[string]bool{}
	eventually(t, "a second certificate is served", func() bool {
		if _, serial := visit(site.Origin, p.Listen, roots); serial != "" {
			serials[serial] = true
		}
		return len(serials) > 1
	})
	if alerts := fronts.Alerts(); len(alerts) > 0 {
		t.Errorf("a renewal that works gives %q", alerts)
	}
	authority.Close()
	eventually(t, "a failed renewal gives an alert", func() bool {
		alerts := strings.Join(fronts.Alerts(), "")
		return strings.Contains(alerts, "berth.example.org") && strings.Contains(alerts, authority.URL)
	})
	site.Close()
	if alerts := fronts.Alerts(); len(alerts) > 0 {
		t.Errorf("a closed site gives %q", alerts)
	}
}
