//go:build linux

package apiproxy

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
)

// A fixture is a proxy before a server that stalls, streams and upgrades on demand, as no apiserver will.
type fixture struct {
	*Proxy
	t       *testing.T
	url     string
	backend Backend
	valid   []string
	woken   chan struct{}
	release chan struct{}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, woken: make(chan struct{}, 2*maxQueued), release: make(chan struct{})}
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Upgrade") != "":
			conn, stream, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", r.Header.Get("Upgrade"))
			_, _ = io.Copy(conn, stream)
		case r.URL.Path == "/slow":
			select {
			case <-f.release:
			case <-r.Context().Done():
			}
		case r.URL.Path == "/stuck":
			<-r.Context().Done()
		}
		fmt.Fprint(w, r.Header.Get(kube.UserHeader))
	}))
	t.Cleanup(server.Close)
	f.backend = Backend{Address: server.Listener.Addr().String(), Trusted: server.Client().Transport, Plain: server.Client().Transport}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	f.url = "https://" + listener.Addr().String()
	endpoints := &Endpoints{
		Config: config.Default, Names: func() []string { return []string{"127.0.0.1"} }, PeerNames: func() []string { return nil },
		Listen: func(string) (net.Listener, error) { return listener, nil }, Count: func(Outcome) {},
	}
	endpoint := endpoints.New(Options{Wake: func() { f.woken <- struct{}{} }, Log: slog.New(slog.DiscardHandler)})
	if err := endpoint.Serve(0, must(kube.ParseIdentity(must(kube.MintIdentity("id")), "id"))); err != nil {
		t.Fatal(err)
	}
	f.Proxy = endpoint.Proxy
	t.Cleanup(endpoint.Close)
	return f
}

func (f *fixture) client(pair *pki.Pair) *http.Client {
	return &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: f.identity.ServerCA.Pool(), Certificates: []tls.Certificate{*pair.TLS()}}}}
}

func (f *fixture) owner() (client *http.Client, serial string) {
	pair := must(f.identity.UserCA.Issue(pki.Leaf{Name: "owner", NotAfter: pki.Forever()}))
	f.valid = append(f.valid, pki.Serial(pair.Cert))
	_ = f.Reload(func() ([]string, error) { return f.valid, nil })
	return f.client(pair), pki.Serial(pair.Cert)
}

// get returns a channel with the answer's code and body.
func (f *fixture) get(client *http.Client, path string) <-chan string {
	answer := make(chan string, 1)
	go func() {
		response, err := client.Get(f.url + path)
		if err != nil {
			answer <- err.Error()
			return
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		answer <- fmt.Sprint(response.StatusCode, " ", string(body))
	}()
	return answer
}

func (f *fixture) expect(answer <-chan string, code, word string) {
	f.t.Helper()
	if got := <-answer; !strings.HasPrefix(got, code) || !strings.Contains(got, word) {
		f.t.Errorf("got %q, want %s with %q", got, code, word)
	}
}

func (f *fixture) awaitInFlight(count int) {
	for f.Traffic().InFlight != count {
		time.Sleep(time.Millisecond)
	}
}

func TestCertificates(t *testing.T) {
	f := newFixture(t)
	f.Open(f.backend)
	id, later := f.identity, time.Now().Add(time.Hour)
	for _, row := range []struct {
		ca         *pki.Pair
		leaf       pki.Leaf
		code, word string
	}{
		{id.ClientCA, pki.Leaf{Name: "signed-by-csr", NotAfter: later}, "200", "signed-by-csr"},
		{id.ClientCA, pki.Leaf{Name: "late", NotAfter: time.Now().Add(-time.Minute)}, "401", "expired"},
		{id.ClientCA, pki.Leaf{Name: "system:node:x", NotAfter: later}, "401", "no node"},
		{id.ClientCA, pki.Leaf{Name: "server", Hosts: []string{"x"}, NotAfter: later}, "401", "not one of"},
		{id.UserCA, pki.Leaf{Name: "no-record", NotAfter: later}, "401", "revoked"},
		{id.FrontProxyCA, pki.Leaf{Name: "proxy", NotAfter: later}, "401", "not one of"},
		{must(pki.NewCA("stranger")), pki.Leaf{Name: "owner", NotAfter: later}, "401", "not one of"},
	} {
		f.expect(f.get(f.client(must(row.ca.Issue(row.leaf))), "/"), row.code, row.word)
	}
}

func TestHoldsUpToItsLimit(t *testing.T) {
	f := newFixture(t)
	client, _ := f.owner()
	var held []<-chan string
	for range maxQueued {
		held = append(held, f.get(client, "/"))
		<-f.woken
	}
	f.expect(f.get(client, "/"), "429", "too many")
	f.Open(f.backend)
	for _, answer := range held {
		f.expect(answer, "200", "owner")
	}

	f.awaitInFlight(0)
	if f.PauseIfIdle(time.Now().Add(-time.Hour), "asleep") || !f.PauseIfIdle(time.Now(), "asleep") {
		t.Error("HoldIfIdle does not go by the last request")
	}
	waiting := f.get(client, "/")
	<-f.woken
	f.Refuse("it is stopped")
	f.expect(waiting, "503", "it is stopped")
}

func TestDrainLetsRequestsFinish(t *testing.T) {
	f := newFixture(t)
	f.Open(f.backend)
	client, _ := f.owner()
	write, watch := f.get(client, "/slow"), f.get(client, "/stuck?watch=1")
	f.awaitInFlight(2)
	f.Drain(time.Hour)
	f.expect(watch, "503", "going down")
	f.release <- struct{}{}
	f.expect(write, "200", "owner")

	f.awaitInFlight(0)
	stuck := f.get(client, "/stuck")
	f.awaitInFlight(1)
	f.Drain(time.Millisecond)
	f.expect(stuck, "503", "going down")
}

func TestUpgradesAreCarriedUntilRevoked(t *testing.T) {
	f := newFixture(t)
	f.Open(f.backend)
	for _, protocol := range []string{"SPDY/3.1", "websocket"} {
		client, serial := f.owner()
		request := must(http.NewRequestWithContext(t.Context(), http.MethodGet, f.url, nil))
		request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {protocol}}
		stream := must(client.Do(request)).Body.(io.ReadWriteCloser) //nolint:bodyclose // it is the stream
		defer stream.Close()
		fmt.Fprintln(stream, "echo")
		lines := bufio.NewScanner(stream)
		if lines.Scan(); lines.Text() != "echo" {
			t.Errorf("%s carries %q", protocol, lines.Text())
		}
		if f.Revoke(serial); lines.Scan() {
			t.Errorf("%s outlasts the revocation", protocol)
		}
	}
}
