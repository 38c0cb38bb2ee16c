//go:build linux

package mesh

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/netnstest"
	"github.com/berth/berth/internal/nft"
	"github.com/berth/berth/netns"
)

const patience = time.Minute

// TestMain moves the tests into a network namespace with no way out. Links use its loopback, and each device has another.
func TestMain(m *testing.M) { netnstest.Main(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

func openLink(t testing.TB, options link.Options) *link.Node {
	t.Helper()
	node, err := link.Open(options)
	// The kernel picks a TCP port whose UDP twin may be taken.
	for tries := 0; err != nil && tries < 10; tries++ {
		node, err = link.Open(options)
	}
	must(t, err)
	t.Cleanup(func() { _ = node.Close() })
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	must(t, node.Reachable(ctx))
	return node
}

// by returns the options of links that reach each other by a path, with TCP.
func by(t testing.TB, p path) link.Options { return at(t, netip.MustParseAddr("127.0.0.1"), p) }

// byQUIC is by at an address that takes no TCP, like a hole in a NAT.
func byQUIC(t testing.TB, p path) link.Options {
	hole := netip.MustParsePrefix("127.0.0.2/32")
	must(t, nft.Replace(nft.Table{Name: "hole", Chains: []nft.Chain{{
		Name: "output", Hook: nftables.ChainHookOutput,
		Rules: []nft.Rule{nft.Drop(nft.Address(nft.Destination, hole), nft.Meta(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP))},
	}}}))
	return at(t, hole.Addr(), p)
}

// A way is a path with a transport.
type way struct {
	name  string
	path  path
	links func(testing.TB, path) link.Options
}

func ways() []way {
	return []way{{"direct", pathDirect, by}, {"relayed", pathRelayed, by}, {"direct-quic", pathDirect, byQUIC}, {"relayed-quic", pathRelayed, byQUIC}}
}

func at(t testing.TB, address netip.Addr, p path) link.Options {
	options := link.Options{Listen: netip.AddrPortFrom(address, 0), Private: func(netip.AddrPort) bool { return true }}
	if p == pathDirect {
		return options
	}
	options.Serves = func(link.Key) bool { return true }
	return link.Options{Relay: new(openLink(t, options).Ticket().Peer)}
}

func routes() []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16"), netip.MustParsePrefix("10.43.0.0/16")}
}

func numbered(number byte, l link.Link) Peer {
	return Peer{Name: fmt.Sprint("node-", number), Ticket: l.Ticket(), Range: netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 42, number, 0}), 24)}
}

func brisk() pace {
	return pace{
		beat: 20 * time.Millisecond, silence: patience, idle: patience, dial: patience,
		firstPause: 10 * time.Millisecond, longestPause: 50 * time.Millisecond,
	}
}

// A host is a namespace with an address.
type host struct {
	*netns.Namespace
	address netip.Addr
}

func newHost(t testing.TB, address netip.Addr) host {
	ns, err := netns.New()
	must(t, err)
	t.Cleanup(ns.Close)
	return host{ns, address}
}

type node struct {
	host
	Peer
	mesh *Mesh
}

func newNode(t testing.TB, number byte, l link.Link, pace pace) *node {
	t.Helper()
	n := &node{Peer: numbered(number, l)}
	n.host = newHost(t, n.Range.Addr().Next())
	n.open(t, Options{Link: l, Range: n.Range, Routes: routes(), pace: pace})
	return n
}

func (n *node) open(t testing.TB, options Options) {
	t.Helper()
	must(t, n.Do(func() (err error) { n.mesh, err = Open(options); return err }))
	t.Cleanup(func() { must(t, n.mesh.Close()) })
}

func introduce(t testing.TB, nodes ...*node) {
	t.Helper()
	var peers []Peer
	for _, n := range nodes {
		peers = append(peers, n.Peer)
	}
	for _, n := range nodes {
		must(t, n.mesh.SetPeers(peers))
	}
}

func (n *node) get(route string) *httptest.ResponseRecorder {
	answer := httptest.NewRecorder()
	n.mesh.Handler().ServeHTTP(answer, httptest.NewRequest(http.MethodGet, route, nil))
	return answer
}

func (n *node) status(t testing.TB) (s status) {
	must(t, json.Unmarshal(n.get("/status").Body.Bytes(), &s))
	return s
}

func (n *node) view(t testing.TB, of Peer) peerStatus {
	t.Helper()
	for _, p := range n.status(t).Peers {
		if p.Name == of.Name {
			return p
		}
	}
	t.Fatalf("%s does not know %s", n.Name, of.Name)
	return peerStatus{}
}

// connect returns both ends of a TCP connection.
func connect(t testing.TB, from, to host) (client, server net.Conn) {
	t.Helper()
	var listener net.Listener
	must(t, to.Do(func() (err error) { listener, err = net.Listen("tcp4", to.address.String()+":0"); return err }))
	defer listener.Close()
	must(t, from.Do(func() (err error) {
		client, err = net.DialTimeout("tcp4", listener.Addr().String(), patience)
		return err
	}))
	server, err := listener.Accept()
	must(t, err)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return client, server
}

func transfer(t testing.TB, from, to net.Conn, size int) {
	t.Helper()
	sent, got := make([]byte, size), make([]byte, size)
	rand.Read(sent)
	go func() { _, _ = from.Write(sent) }()
	must(t, to.SetReadDeadline(time.Now().Add(patience)))
	if n, err := io.ReadFull(to, got); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("%d of %d bytes arrived, or others than were sent: %v", n, size, err)
	}
}

// datagrams returns a function that sends some to an address.
func (h host) datagrams(t testing.TB, to netip.Addr) func(count, size int) {
	conn := h.listenUDP(t)
	return func(count, size int) {
		for range count {
			_, err := conn.WriteToUDPAddrPort(make([]byte, size), netip.AddrPortFrom(to, 9))
			must(t, err)
		}
	}
}

func (h host) listenUDP(t testing.TB) (conn *net.UDPConn) {
	must(t, h.Do(func() (err error) { conn, err = net.ListenUDP("udp4", nil); return err }))
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetReadDeadline(time.Now().Add(patience)))
	return conn
}
