package link

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/json"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

const patience = 2 * time.Minute

func loopback() netip.AddrPort { return netip.MustParseAddrPort("127.0.0.1:0") }

func open(t testing.TB, options Options) *Node {
	t.Helper()
	node, err := Open(options)
	// The kernel picks a TCP port whose UDP twin may be taken.
	for tries := 0; err != nil && tries < 10; tries++ {
		node, err = Open(options)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = node.Close() })
	return node
}

// caller returns a node that may dial one other's private address.
func caller(t testing.TB, of *Node) *Node {
	return open(t, Options{Private: func(addr netip.AddrPort) bool { return addr == of.options.Listen }})
}

func echo(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}()
	}
}

func serveEcho(t testing.TB, node *Node) {
	listener, err := node.Listen(SSHService)
	if err != nil {
		t.Fatal(err)
	}
	go echo(listener)
}

// exchange sends bytes through an echo, and ends its half of the stream first.
func exchange(t testing.TB, from *Node, to Ticket, size int) *Conn {
	t.Helper()
	conn, err := from.Dial(t.Context(), to, SSHService)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	sent := make([]byte, size)
	rand.Read(sent)
	go func() {
		_, _ = conn.Write(sent)
		_ = conn.CloseWrite()
	}()
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("%d of %d bytes came back: %v", len(got), size, err)
	}
	return conn
}

// await waits until a node's standing with its relay has a word in it.
func await(t *testing.T, node *Node, word string) {
	t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(10 * time.Millisecond) {
		err := node.RelayError()
		if err != nil && strings.Contains(err.Error(), word) {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("the node's relay says %v, want %q", err, word)
		}
	}
}

func reachable(t testing.TB, node *Node) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if err := node.Reachable(ctx); err != nil {
		t.Fatal(err)
	}
}

func TestDirect(t *testing.T) {
	t.Parallel()
	server := open(t, Options{Listen: loopback()})
	serveEcho(t, server)
	if conn := exchange(t, caller(t, server), server.Ticket(), 1<<20); conn.Relayed() || conn.Peer() != server.Ticket().Key {
		t.Errorf("the stream leads to %s, relayed %t", conn.Peer(), conn.Relayed())
	}
	if _, err := open(t, Options{}).Dial(t.Context(), server.Ticket(), SSHService); err == nil || !strings.Contains(err.Error(), "no address that is public") {
		t.Errorf("dialling a private address gives %v", err)
	}
	other := server.Ticket()
	other.Key = open(t, Options{}).Ticket().Key
	if _, err := caller(t, server).Dial(t.Context(), other, SSHService); err == nil {
		t.Error("a node answered for a key that it does not hold")
	}
	if _, err := Open(Options{Listen: server.options.Listen}); err == nil || !strings.Contains(err.Error(), "in use") {
		t.Errorf("a second node on the port gives %v", err)
	}
}

func TestRelayServesOnlyPeersThatItKnows(t *testing.T) {
	t.Parallel()
	var known atomic.Bool
	options := Options{Listen: loopback(), Serves: func(Key) bool { return known.Load() }}
	_, options.Key, _ = ed25519.GenerateKey(nil)
	relay := open(t, options)
	hidden := open(t, Options{Relay: new(relay.Ticket().Peer)})
	serveEcho(t, hidden)
	await(t, hidden, "add "+hidden.Ticket().Key.String()+" to links.peers")

	known.Store(true)
	reachable(t, hidden)
	// libp2p's own limit on a relayed connection is 128 KiB.
	if !exchange(t, caller(t, relay), hidden.Ticket(), 4<<20).Relayed() {
		t.Error("the stream does not go through the relay")
	}

	_ = relay.Close()
	await(t, hidden, "register with the relay")
	options.Listen = relay.options.Listen
	relay = open(t, options)
	reachable(t, hidden)
	exchange(t, caller(t, relay), hidden.Ticket(), 1)

	known.Store(false)
	if _, err := caller(t, relay).Dial(t.Context(), hidden.Ticket(), SSHService); err == nil {
		t.Error("a peer that was struck off is still reached")
	}
}

func TestGuest(t *testing.T) {
	t.Parallel()
	_, bidderKey, _ := ed25519.GenerateKey(nil)
	relay := open(t, Options{Listen: loopback(), Serves: func(key Key) bool { return key == keyOf(bidderKey) }})
	at := new(relay.Ticket().Peer)
	file, err := open(t, Options{Key: bidderKey, Relay: at}).Sponsor(time.Now().Add(time.Hour))
	if err != nil {
		t.Fatal(err)
	}
	sshd, err := net.Listen("tcp", loopback().String())
	if err != nil {
		t.Fatal(err)
	}
	defer sshd.Close()
	go echo(sshd)
	ctx, stop := context.WithTimeout(t.Context(), patience)
	defer stop()
	tickets, ended := make(chan Ticket, 1), make(chan error, 1)
	go func() {
		ended <- ServeGuest(ctx, file, sshd.Addr().String(), func(ticket Ticket) error { tickets <- ticket; return nil }, nil)
	}()
	select {
	case ticket := <-tickets:
		exchange(t, caller(t, relay), ticket, 1<<20)
	case err := <-ended:
		t.Fatal(err)
	}
	if stop(); <-ended != nil {
		t.Error("the guest did not stop cleanly")
	}

	var issued grant
	_ = json.Unmarshal(file, &issued)
	_, key, _ := ed25519.GenerateKey(nil)
	extended := signPass(bidderKey, keyOf(key), time.Now().Add(-time.Second))
	extended[len(Key{})+3]++
	for name, pass := range map[string][]byte{
		"another guest's": issued.Pass, "expired": signPass(bidderKey, keyOf(key), time.Now().Add(-time.Second)), "extended": extended,
		"a stranger's": signPass(key, keyOf(key), time.Now().Add(time.Hour)),
	} {
		t.Run(name, func(t *testing.T) {
			guest := open(t, Options{Key: key, Relay: at, Sponsored: true})
			guest.ShowPass(pass)
			await(t, guest, "refuses this guest's access token")
		})
	}
	for text, want := range map[string]string{"": "damaged", `{"version":1}`: "damaged", `{"version":2,"ticket":1}`: "format 2"} {
		if err := ServeGuest(t.Context(), []byte(text), "", nil, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the grant %q gives %v, want %q", text, err, want)
		}
	}
}
