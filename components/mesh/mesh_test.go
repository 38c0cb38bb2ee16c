//go:build linux

package mesh

import (
	"context"
	"crypto/ed25519"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/components/link"
)

func onEachPath(t *testing.T, test func(*testing.T, path, link.Options)) {
	t.Parallel()
	for _, w := range ways() {
		t.Run(w.name, func(t *testing.T) {
			t.Parallel()
			test(t, w.path, w.links(t, w.path))
		})
	}
}

func TestCarriesPackets(t *testing.T) {
	onEachPath(t, func(t *testing.T, want path, links link.Options) {
		a, b := newNode(t, 1, openLink(t, links), brisk()), newNode(t, 2, openLink(t, links), brisk())
		introduce(t, a, b)
		if got := a.view(t, b.Peer).Path; got != pathIdle {
			t.Errorf("before its first use the path is %s", got)
		}
		const size = 10 << 20
		client, server := connect(t, a.host, b.host)
		transfer(t, client, server, size)
		if got := b.view(t, a.Peer); got.Path != want || got.ReceivedBytes < size/2 || got.ReceivedBytes/got.ReceivedPackets <= MTU {
			t.Errorf("want the path %s and packets larger than the MTU, got %+v", want, got)
		}
		transfer(t, server, client, size)

		sink := b.listenUDP(t)
		_, err := a.listenUDP(t).WriteTo(make([]byte, 5000), &net.UDPAddr{IP: b.address.AsSlice(), Port: sink.LocalAddr().(*net.UDPAddr).Port})
		must(t, err)
		if n, err := sink.Read(make([]byte, 6000)); n != 5000 {
			t.Errorf("%d bytes of a fragmented datagram arrived: %v", n, err)
		}
		if drops := b.status(t).Drops; drops["malformed"]+drops["kernel"] > 0 {
			t.Errorf("the kernel's own packets were dropped: %v", drops)
		}
		if line := `berth_mesh_peer_path{path="` + string(want) + `",peer="node-2"} 1`; !strings.Contains(a.get("/metrics").Body.String(), line) {
			t.Errorf("the metrics lack %s:\n%s", line, a.get("/metrics").Body)
		}
	})
}

// A lateLink gets a direct connection when told to, as by a hole punched late.
type lateLink struct {
	link.Link
	direct  link.Link
	punched atomic.Bool
}

func (l *lateLink) Dial(ctx context.Context, ticket link.Ticket, service string) (*link.Conn, error) {
	if l.punched.Load() {
		return l.direct.Dial(ctx, link.Ticket{Peer: ticket.Peer}, service)
	}
	return l.Link.Dial(ctx, ticket, service)
}

func TestMovesToADirectConnection(t *testing.T) {
	t.Parallel()
	hidden, open := by(t, pathRelayed), by(t, pathDirect)
	b := newNode(t, 2, openLink(t, link.Options{Relay: hidden.Relay, Listen: open.Listen}), brisk())
	_, key, _ := ed25519.GenerateKey(nil)
	hidden.Key, open.Key = key, key
	late := &lateLink{Link: openLink(t, hidden), direct: openLink(t, open)}
	a := newNode(t, 1, late, brisk())
	introduce(t, a, b)
	client, server := connect(t, a.host, b.host)
	if got := a.view(t, b.Peer).Path; got != pathRelayed {
		t.Fatalf("the path starts as %s", got)
	}
	late.punched.Store(true)
	await(t, "the path is direct", func() bool {
		transfer(t, client, server, 64<<10)
		return a.view(t, b.Peer).Path == pathDirect
	})
	transfer(t, client, server, 1<<20)
}

// stall takes the mesh's streams, greets each, and then neither reads nor writes.
func stall(t *testing.T, l link.Link) net.Listener {
	listener, err := l.Listen(service)
	must(t, err)
	go func() {
		for stream, err := listener.Accept(); err == nil; stream, err = listener.Accept() {
			_, _ = stream.Write([]byte{0})
		}
	}()
	return listener
}

func TestStalledPeerHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	links := by(t, pathDirect)
	a, b, stalled := newNode(t, 1, openLink(t, links), brisk()), newNode(t, 2, openLink(t, links), brisk()), openLink(t, links)
	stall(t, stalled)
	introduce(t, a, b)
	must(t, a.mesh.SetPeers([]Peer{b.Peer, numbered(3, stalled)}))
	send := a.datagrams(t, netip.MustParseAddr("10.42.3.1"))
	await(t, "the queue overflows", func() bool {
		send(400, 1000)
		return a.status(t).Drops["queue_full"] > 0
	})
	client, server := connect(t, a.host, b.host)
	transfer(t, client, server, 1<<20)
}

func TestSilentPeerIsGivenUpAndFoundAgain(t *testing.T) {
	onEachPath(t, func(t *testing.T, _ path, links link.Options) {
		pace, silent := brisk(), openLink(t, links)
		pace.silence, pace.firstPause = 500*time.Millisecond, patience
		a, listener := newNode(t, 1, openLink(t, links), pace), stall(t, silent)
		must(t, a.mesh.SetPeers([]Peer{numbered(2, silent)}))
		a.datagrams(t, netip.MustParseAddr("10.42.2.1"))(1, 1)
		await(t, "the silence is reported", func() bool { return strings.Contains(a.view(t, numbered(2, silent)).LastError, "no answer") })

		// The peer's own stream cuts the pause short.
		must(t, listener.Close())
		b := newNode(t, 2, silent, brisk())
		introduce(t, a, b)
		client, server := connect(t, b.host, a.host)
		transfer(t, server, client, 1)
	})
}

func TestIdleStreamIsClosed(t *testing.T) {
	t.Parallel()
	links, pace := by(t, pathDirect), brisk()
	pace.idle = 50 * time.Millisecond
	a, b := newNode(t, 1, openLink(t, links), pace), newNode(t, 2, openLink(t, links), pace)
	introduce(t, a, b)
	client, server := connect(t, a.host, b.host)
	await(t, "the stream is closed", func() bool { return a.view(t, b.Peer).Path == pathIdle })
	if got := a.view(t, b.Peer).LastError; got != "" {
		t.Errorf("idleness is reported as %q", got)
	}
	transfer(t, client, server, 1)
}

func TestOnlyPeersAreHeard(t *testing.T) {
	t.Parallel()
	links := by(t, pathDirect)
	a, b := newNode(t, 1, openLink(t, links), brisk()), newNode(t, 2, openLink(t, links), brisk())
	must(t, a.mesh.SetPeers([]Peer{b.Peer}))
	send := a.datagrams(t, b.address)
	send(1, 1)
	await(t, "the stranger is refused", func() bool { return strings.Contains(a.view(t, b.Peer).LastError, "may not know this node") })
	if b.status(t).Drops["stranger"] == 0 {
		t.Error("the stranger was not counted")
	}

	moved := a.Peer
	moved.Range = netip.MustParsePrefix("10.42.9.0/24")
	for what, peers := range map[string][]Peer{"gone": nil, "changed": {moved}} {
		introduce(t, a, b)
		await(t, "the peer is heard", func() bool { send(1, 1); return b.view(t, a.Peer).ReceivedPackets > 0 })
		introduce(t, a, b)
		if b.view(t, a.Peer).ReceivedPackets == 0 {
			t.Error("a peer that stayed the same was started anew")
		}
		await(t, "the error is forgotten", func() bool { return a.view(t, b.Peer).LastError == "" })
		before := a.mesh.drops[dropUnreachable].Load()
		stream, err := a.mesh.options.Link.Dial(t.Context(), b.Ticket, service)
		must(t, err)
		must(t, stream.SetReadDeadline(time.Now().Add(patience)))
		_, err = stream.Read(make([]byte, 1))
		must(t, err)
		must(t, b.mesh.SetPeers(peers))
		if _, err := io.Copy(io.Discard, stream); err == nil || !strings.Contains(err.Error(), "reset") {
			t.Errorf("the stream of a peer that is %s ends with %v", what, err)
		}
		if peers == nil {
			await(t, "its packets are dropped", func() bool { send(1, 1); return a.mesh.drops[dropUnreachable].Load() > before })
		}
	}
}

func TestPacketsAreChecked(t *testing.T) {
	t.Parallel()
	links := by(t, pathDirect)
	n, sender := newNode(t, 1, openLink(t, links), brisk()), openLink(t, links)
	must(t, n.mesh.SetPeers([]Peer{numbered(2, sender), numbered(3, openLink(t, links))}))
	sink := n.listenUDP(t)
	port := uint16(sink.LocalAddr().(*net.UDPAddr).Port)
	stream, err := sender.Dial(t.Context(), n.Ticket, service)
	must(t, err)
	var frames []byte
	for _, p := range []packet{
		datagram("10.42.3.5", "10.42.1.1", port), datagram("192.0.2.1", "10.42.1.1", port),
		datagram("10.42.2.5", "10.42.3.1", port), datagram("10.42.2.5", "10.43.0.1", port), datagram("10.42.2.5", "127.0.0.1", port),
		make(packet, offloadSize),
		datagram("10.42.2.7", "10.42.1.1", port),
	} {
		frames = appendFrame(frames, p)
	}
	_, err = stream.Write(frames)
	must(t, err)
	if _, from, err := sink.ReadFromUDPAddrPort(make([]byte, 1)); err != nil || from.Addr().String() != "10.42.2.7" {
		t.Errorf("the first datagram to arrive is from %s: %v", from, err)
	}
	if drops := n.status(t).Drops; drops["source"] != 2 || drops["destination"] != 3 || drops["malformed"] != 1 {
		t.Errorf("the drops are %v", drops)
	}
}

func TestBadPeersAreRefusedOneByOne(t *testing.T) {
	t.Parallel()
	n := newNode(t, 1, openLink(t, link.Options{}), brisk())
	peer := func(name string, key byte, prefix string) Peer {
		parsed, _ := netip.ParsePrefix(prefix)
		return Peer{Name: name, Ticket: link.Ticket{Peer: link.Peer{Key: link.Key{key}}}, Range: parsed}
	}
	bad := []Peer{
		peer("", 3, "10.42.3.0/24"), peer("keyless", 0, "10.42.3.0/24"), peer("rangeless", 3, ""), peer("outside", 3, "10.43.3.0/24"),
		peer("unmasked", 3, "10.42.3.1/24"), peer("wide", 3, "10.42.0.0/20"), peer("narrow", 3, "10.42.2.0/25"), peer("six", 3, "fd00::/24"),
		peer("first", 3, "10.42.3.0/24"), peer("same-key", 2, "10.42.3.0/24"), peer("same-range", 3, "10.42.2.0/24"), peer("our-range", 3, "10.42.1.0/24"),
		{Name: "our-key", Ticket: n.Ticket, Range: netip.MustParsePrefix("10.42.3.0/24")},
	}
	err := n.mesh.SetPeers(slices.Concat([]Peer{peer("first", 2, "10.42.2.0/24")}, bad, []Peer{peer("last", 3, "10.42.3.0/24")}))
	for _, p := range bad {
		if err == nil || !strings.Contains(err.Error(), `"`+p.Name+`"`) {
			t.Errorf("%q is not named in %v", p.Name, err)
		}
	}
	if peers := n.status(t).Peers; len(peers) != 2 || peers[0].Range.String() != "10.42.2.0/24" || peers[1].Name != "last" {
		t.Errorf("the peers are %+v", peers)
	}
}

func TestDevice(t *testing.T) {
	t.Parallel()
	n := newNode(t, 1, openLink(t, link.Options{}), brisk())
	options := n.mesh.options
	var toService []netlink.Route
	must(t, n.Do(func() (err error) { toService, err = netlink.RouteGet(net.IPv4(10, 43, 0, 1)); return err }))
	if toService[0].Src.String() != "10.42.1.1" {
		t.Errorf("Services are reached by %v", toService)
	}
	if err := n.Do(func() error { _, err := Open(options); return err }); err == nil || !strings.Contains(err.Error(), "exists already") {
		t.Errorf("a second mesh gives %v", err)
	}
	if _, err := Open(Options{Range: netip.MustParsePrefix("10.44.1.0/24"), Routes: routes()}); err == nil {
		t.Error("a range outside the cluster's is taken")
	}

	must(t, n.mesh.Close())
	if n.mesh.SetPeers(nil) == nil {
		t.Error("a closed mesh takes peers")
	}
	n.open(t, options)
	if code := n.get("/healthz").Code; code != http.StatusOK {
		t.Errorf("after a restart, health is %d", code)
	}
	must(t, n.Do(func() error { return netlink.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: Device}}) }))
	await(t, "the device is missed", func() bool { return n.get("/healthz").Code == http.StatusServiceUnavailable })
}
