//go:build linux

// Package peer runs Bluesky's own PDS and PLC directory on a test host, with the PDS's rate limits on.
// The script install beside it fetches them.
package peer

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/bluesky-social/indigo/atproto/atclient"

	"github.com/berth/berth/tests/internal/rig"
)

// The origins of the two servers, as DID documents name them.
const (
	PLC = "http://localhost:2582"
	PDS = "http://localhost:2583"
)

//go:embed peer.mjs
var launcher string

// Peer is a running PDS.
type Peer struct {
	host *rig.Host
	http *http.Client
	// admin is the password of the PDS's operator.
	admin string
}

// Start runs both servers until the test ends.
func Start(h *rig.Host) *Peer { return start(h, "localhost") }

// Node returns a command that runs a script among the peer's packages.
func Node(h *rig.Host, script string, args ...string) *exec.Cmd {
	h.T.Helper()
	dir := filepath.Join(cmp.Or(os.Getenv("BERTH_CACHE_DIR"), "/var/cache/berth"), "interop-peer")
	if _, err := os.Stat(filepath.Join(dir, "installed")); err != nil {
		h.T.Fatalf("%v: run tests/interop/peer/install", err)
	}
	node := h.Command(filepath.Join(dir, "node/bin/node"), append([]string{"--input-type=module", "--eval", script, "--"}, args...)...)
	node.Dir, node.Stderr = dir, os.Stderr
	return node
}

func start(h *rig.Host, hostname string) *Peer {
	h.T.Helper()
	node := Node(h, launcher, h.T.TempDir(), hostname)
	admin := rand.Text()
	node.Env = append(node.Env, "PDS_ADMIN_PASSWORD="+admin)
	h.Start(node)
	h.T.Cleanup(func() { _, _ = node.Process.Kill(), node.Wait() })
	p := &Peer{host: h, admin: admin, http: &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return h.Dial(ctx, network, "127.0.0.1:2583")
		},
	}}}
	rig.Eventually(h.T, func() error {
		return p.client("").Get(h.T.Context(), "com.atproto.server.describeServer", nil, nil)
	})
	return p
}

// Transport reaches the PDS from an address of its own or, for "", from the one that Berth has. The PDS counts requests by address.
func (p *Peer) Transport(address string) http.RoundTripper {
	return forwarded{p.http.Transport, address}
}

// forwarded names a client's address, as a proxy does. The PDS believes one on loopback.
type forwarded struct {
	http.RoundTripper
	address string
}

func (f forwarded) RoundTrip(r *http.Request) (*http.Response, error) {
	if r = r.Clone(r.Context()); f.address != "" {
		r.Header.Set("X-Forwarded-For", f.address)
	}
	return f.RoundTripper.RoundTrip(r)
}

// client makes a test's own calls, which do not count against Berth's address.
func (p *Peer) client(token string) *atclient.APIClient {
	client := atclient.NewAPIClient(PDS)
	if client.Client = (&http.Client{Transport: p.Transport("192.0.2.1")}); token != "" {
		client.Headers.Set("Authorization", "Bearer "+token)
	}
	return client
}

// Account is an ordinary account, with an app password.
type Account struct {
	Handle, DID, Password string
	// Secret is the account's own password, which its OAuth pages ask for.
	Secret string
	// API is its server, logged in as the account.
	API *atclient.APIClient
}

// Settings returns the account as the inside of a flow mapping under market.bidder or market.requester.
func (a Account) Settings() string {
	return fmt.Sprintf("handle: %s, password: %s, pds: %q", a.Handle, a.Password, PDS)
}

// Account makes the account name.test.
func (p *Peer) Account(name string) Account {
	t := p.host.T
	t.Helper()
	var made struct{ DID, AccessJwt string }
	var app struct{ Password string }
	request := map[string]string{"handle": name + ".test", "email": name + "@berth.test", "password": rand.Text()}
	rig.Check(t, p.client("").Post(t.Context(), "com.atproto.server.createAccount", request, &made))
	rig.Check(t, p.client(made.AccessJwt).Post(t.Context(), "com.atproto.server.createAppPassword", map[string]string{"name": "berth"}, &app))
	return Account{Handle: name + ".test", DID: made.DID, Password: app.Password, Secret: request["password"], API: p.client(made.AccessJwt)}
}

// EndGrants ends an account's OAuth sessions, by taking the account down for a moment.
func (p *Peer) EndGrants(account Account) {
	p.host.T.Helper()
	admin := p.client("")
	admin.Auth = &atclient.AdminAuth{Password: p.admin}
	for _, applied := range []bool{true, false} {
		status := map[string]any{"subject": map[string]string{"$type": "com.atproto.admin.defs#repoRef", "did": account.DID}, "takedown": map[string]bool{"applied": applied}}
		rig.Check(p.host.T, admin.Post(p.host.T.Context(), "com.atproto.admin.updateSubjectStatus", status, nil))
	}
}
