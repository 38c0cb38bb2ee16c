//go:build linux

package network

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

func showLink(h *rig.Host) (shown api.Link) {
	h.T.Helper()
	rig.Check(h.T, json.Unmarshal([]byte(h.Berth("link", "show", "-o", "json")), &shown))
	return shown
}

func TestDispatcherServesABerthBehindNAT(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	public, home, visitor := net.Connect(rig.NewHost(t)), net.BehindNAT(), net.Connect(rig.NewHost(t))
	ca, err := pki.NewCA("test")
	rig.Check(t, err)
	leaf, err := ca.Issue(pki.Leaf{Hosts: []string{"*.apps.example.org"}, NotAfter: time.Now().Add(time.Hour)})
	rig.Check(t, err)
	d := public.Serve("")
	relay := showLink(public)

	home.Serve("links: {relay: " + relay.Ticket + "}")
	key := showLink(home).Key
	mustKubectl(home, "create", "-f", manifest(home, "local", `{apps: [{name: shop, kind: MarketRequester, endpoint: {dispatcher: true}}]}`))
	await(home, "local", api.NetworkPending, "add "+key+" to links.peers")
	public.Berth("config", "apply", public.File(fmt.Sprintf("links: {peers: [%s], dispatcher: {url: 'https://apps.example.org', certFile: %q, keyFile: %[2]q}}",
		strings.ToUpper(key), public.File(string(leaf.PEM())))))
	await(home, "local", api.NetworkReady, "")
	origin := mustKubectl(home, "get", "marketrequesters", "-A", "-o", "jsonpath={.items[0].status.endpoint}")

	// The app's own answer to a stranger shows that the request got through.
	reached := func() error {
		status, _, err := visitor.Get("11.0.1.2:443", string(ca.CertPEM()), origin+"/xrpc/com.publicdomainrelay.temp.compute.secrets.getSecrets/none")
		if status != http.StatusUnauthorized {
			return fmt.Errorf("%s answers %d, %v", origin, status, err) //nolint:errorlint // it may be nil
		}
		return nil
	}
	rig.Check(t, reached())
	d.Kill()
	public.Serve("")
	if again := showLink(public); again.Ticket != relay.Ticket {
		t.Errorf("after a restart the ticket is %s, want %s", again.Ticket, relay.Ticket)
	}
	rig.Eventually(t, reached)
}

func TestGuestIsReachedThroughTwoNATs(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	public, guest, user := net.Connect(rig.NewHost(t)), net.BehindNAT(), net.BehindNAT()
	bidderKey, private, _ := ed25519.GenerateKey(nil)
	public.Serve(fmt.Sprintf("links: {addresses: [11.0.1.2], peers: [%s]}", link.Key(bidderKey)))
	relay, err := link.ParseTicket(showLink(public).Ticket)
	rig.Check(t, err)
	bidder, err := link.Open(link.Options{Key: private, Relay: &relay.Peer})
	rig.Check(t, err)
	grant, err := bidder.Sponsor(time.Now().Add(time.Hour))
	rig.Check(t, err)
	rig.Check(t, bidder.Close())

	sshd := guest.Listen("127.0.0.1:22")
	go func() {
		for conn, err := sshd.Accept(); err == nil; conn, err = sshd.Accept() {
			_, _ = io.WriteString(conn, "hello")
			_ = conn.Close()
		}
	}()
	ticketFile := filepath.Join(t.TempDir(), "ticket")
	command := guest.Command(rig.Binary(), "link", "guest", "--grant", guest.File(string(grant)), "--ticket", ticketFile)
	guest.Start(command)
	defer func() { _, _ = command.Process.Kill(), command.Wait() }()
	var ticket []byte
	rig.Eventually(t, func() (err error) {
		ticket, err = os.ReadFile(ticketFile)
		return err
	})
	self, err := os.Executable()
	rig.Check(t, err)
	if got := user.Output(user.Command(self, dialRole, string(ticket))); got != "hello, relayed false" {
		t.Errorf("the last stream gave %q, want a direct one", got)
	}
}

const dialRole = "dial"

// playRole returns unless this process was started to dial a guest from a host of its own.
// Then it opens streams until one is direct, and prints what that gave.
func playRole() {
	if len(os.Args) != 3 || os.Args[1] != dialRole {
		return
	}
	check := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	ticket, err := link.ParseTicket(os.Args[2])
	check(err)
	// Many nodes behind one NAT, like the guests of one bidder, must all get through to the relay.
	var node *link.Node
	for range 24 {
		node, err = link.Open(link.Options{})
		check(err)
		_, err = node.Dial(context.Background(), link.Ticket{Peer: *ticket.Relay}, "pass")
		check(err)
	}
	// On a busy machine the first stream may not wait for the hole.
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		conn, err := node.Dial(context.Background(), ticket, link.SSHService)
		check(err)
		text, err := io.ReadAll(conn)
		check(err)
		if _ = conn.Close(); !conn.Relayed() || time.Now().After(deadline) {
			fmt.Printf("%s, relayed %t", text, conn.Relayed())
			break
		}
	}
	os.Exit(0)
}
