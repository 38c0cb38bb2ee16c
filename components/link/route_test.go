package link

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/multiformats/go-multiaddr"
)

const (
	sinkService = "sink"
	// chunk is what a busy stream writes and reads at once.
	chunk = 256 << 10
)

// A route is one way from a node to its appliance.
type route struct {
	name    string
	addr    func(netip.AddrPort) multiaddr.Multiaddr
	relayed bool
}

func routes() []route {
	return []route{{"quic", quicAddr, false}, {"tcp", tcpAddr, false}, {"relayed-quic", quicAddr, true}, {"relayed-tcp", tcpAddr, true}}
}

// connect returns a node that listens nowhere, and an appliance that it reaches by the route.
func (r route) connect(t testing.TB) (node, appliance *Node) {
	t.Helper()
	listening := open(t, Options{Listen: loopback(), Serves: func(Key) bool { return true }})
	dial := func(from *Node) *Node {
		at := peer.AddrInfo{ID: listening.host.ID(), Addrs: []multiaddr.Multiaddr{r.addr(listening.options.Listen)}}
		if err := from.host.Connect(t.Context(), at); err != nil {
			t.Fatal(err)
		}
		return from
	}
	if node = dial(caller(t, listening)); !r.relayed {
		return node, listening
	}
	appliance = dial(open(t, Options{Relay: new(listening.Ticket().Peer), Sponsored: true}))
	appliance.ShowPass(listening.Pass(appliance.Ticket().Key, time.Now().Add(time.Hour)))
	reachable(t, appliance)
	return node, appliance
}

// streams returns a function that gives both ends of a new stream.
func streams(t testing.TB, from, to *Node) func() (near, far net.Conn) {
	listener, err := to.Listen(sinkService)
	if err != nil {
		t.Fatal(err)
	}
	return func() (near, far net.Conn) {
		near, err := from.Dial(t.Context(), to.Ticket(), sinkService)
		if err == nil {
			// The other end learns of a stream with its first byte.
			_, err = near.Write([]byte{0})
		}
		if err == nil {
			far, err = listener.Accept()
		}
		if err == nil {
			_, err = io.ReadFull(far, make([]byte, 1))
		}
		if err != nil {
			t.Fatal(err)
		}
		return near, far
	}
}

// flood writes until the stream ends, and says why it did.
func flood(to io.Writer) error {
	for data := make([]byte, chunk); ; {
		if _, err := to.Write(data); err != nil {
			return err
		}
	}
}
