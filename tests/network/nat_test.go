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
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// appProbe is a path where an app's own answer to a stranger, a 401, shows that the request got through.
const appProbe = "/xrpc/com.publicdomainrelay.temp.compute.secrets.getSecrets/none"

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

	reached := func() error {
		status, _, err := visitor.Get("11.0.1.2:443", string(ca.CertPEM()), origin+appProbe)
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

func TestSharedPortOnThisMachine(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	h, visitor := net.Connect(rig.NewHost(t)), net.Connect(rig.NewHost(t))
	ca, err := pki.NewCA("test")
	rig.Check(t, err)
	config := func(listen string, hosts ...string) string {
		leaf, err := ca.Issue(pki.Leaf{Hosts: hosts, NotAfter: time.Now().Add(time.Hour)})
		rig.Check(t, err)
		return fmt.Sprintf("sharedPort: {url: 'https://berth.example.org', listen: %q, certFile: %q, keyFile: %[2]q}", listen, h.File(string(leaf.PEM())))
	}
	// A router forwards port 443 to this one.
	const address = "11.0.1.2:8443"
	names := []string{"berth.example.org", "*.berth.example.org"}
	h.Serve(config(":8443", names...))
	h.Listen(":9443")
	for text, words := range map[string]string{
		config(":8443", names[0]): "not *.berth.example.org", config(":9443", names...): "stop the program that has it",
		strings.Replace(config(":8443", names...), ".org'", ".org/berth'", 1): "not an https origin",
	} {
		h.Fails(h.Command(rig.Binary(), "config", "apply", h.File(text)), "sharedPort", words)
	}

	mustKubectl(h, "create", "-f", manifest(h, "local", `{apps: [{name: shop, kind: MarketRequester, endpoint: {sharedPort: true}}]}`))
	c := h.Create("web")
	await(h, "local", api.NetworkReady, "")
	if status, _, err := visitor.Get(address, string(ca.CertPEM()), "https://berth.example.org"+appProbe); status != http.StatusUnauthorized {
		t.Errorf("the app on the port's own name answers %d, %v", status, err)
	}
	object := h.Object("web")
	name := object.Status.Instance + ".berth.example.org"
	if object.Status.URL != "https://"+name {
		t.Errorf("the cluster's URL is %s, want %s", object.Status.URL, name)
	}
	classes := func(server ...string) *exec.Cmd {
		return c.KubectlCommand(append([]string{"get", "ingressclass", "berth"}, server...)...)
	}
	shared := []string{"--server", "https://" + address, "--tls-server-name", name}
	visitor.Output(classes("--server", fmt.Sprint("https://11.0.1.2:", object.Status.Front.Port)))
	h.Berth("cluster", "sleep", "web")
	visitor.Output(classes(shared...))

	var issued api.CredentialList
	rig.Check(t, json.Unmarshal([]byte(h.Berth("cluster", "credentials", "web", "-o", "json")), &issued))
	h.Berth("cluster", "revoke", "web", issued.Items[0].Serial)
	visitor.Fails(classes(shared...), "was revoked")
	h.Berth("cluster", "delete", "web", "--wait")
	visitor.Fails(classes(shared...), "unrecognized name")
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
