// Package link carries byte streams between nodes that know each other by ed25519 key, also through NAT.
//
// A node is dialled by its Ticket: directly if it can be, and otherwise through the relay that the ticket names, after
// which both ends try to punch a hole. Streams are encrypted from end to end. No other package
// knows that libp2p does the work. It builds everywhere.
package link

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/libp2p/go-libp2p"
	"github.com/libp2p/go-libp2p/core/crypto"
	"github.com/libp2p/go-libp2p/core/host"
	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/peerstore"
	"github.com/libp2p/go-libp2p/p2p/muxer/yamux"
	"github.com/libp2p/go-libp2p/p2p/net/swarm"
	libp2ptls "github.com/libp2p/go-libp2p/p2p/security/tls"
	quic "github.com/libp2p/go-libp2p/p2p/transport/quic"
	"github.com/libp2p/go-libp2p/p2p/transport/tcp"
	"github.com/multiformats/go-multiaddr"
	manet "github.com/multiformats/go-multiaddr/net"
)

// Link is what most users need of a Node.
type Link interface {
	// Ticket returns what others dial this node by.
	Ticket() Ticket
	// Listen accepts the streams that others open to a service.
	Listen(service string) (net.Listener, error)
	// Dial opens a stream to a service of the ticket's node.
	Dial(ctx context.Context, ticket Ticket, service string) (*Conn, error)
}

// Options describe a node. The zero value is a node with a new key that dials public addresses.
type Options struct {
	// Key is the node's identity. Nil makes a new one.
	Key ed25519.PrivateKey
	// Listen is where the node takes connections by TCP and QUIC. Without it, the node only dials and punches holes.
	Listen netip.AddrPort
	// Announce returns the addresses for the node's ticket. Nil means Listen's.
	Announce func() []netip.Addr
	// Relay is where the node keeps a place, so that it can be reached from behind NAT.
	Relay *Peer
	// Serves makes the node a relay for the peers that it approves, for their guests and for its own.
	Serves func(Key) bool
	// Private reports whether an address that is not public may be dialled. Those of Relay always may.
	Private func(netip.AddrPort) bool
	// Sponsored makes the node wait for ShowPass before it asks Relay for a place.
	Sponsored bool
	Log       *slog.Logger
}

// Node is one end of any number of links. It is safe for concurrent use.
type Node struct {
	options Options
	host    host.Host
	relay   *relay // nil unless the node serves as one
	puncher *puncher
	stop    context.CancelFunc
	closed  <-chan struct{}
	running sync.WaitGroup
	// pass is what a sponsored node shows its relay, and hasPass tells keepPlace that there is one.
	pass    atomic.Pointer[[]byte]
	hasPass func()
	// place is the outcome of the last request to the node's relay, and is nil before the first.
	place atomic.Pointer[error]
	// services has a key for each service that has a listener.
	services sync.Map
}

// Open starts a node. It does not wait for the relay; Reachable does.
func Open(options Options) (n *Node, err error) {
	if options.Key == nil {
		_, options.Key, _ = ed25519.GenerateKey(nil) // the default source never fails
	}
	options.Log = cmp.Or(options.Log, slog.New(slog.DiscardHandler))
	identity, err := crypto.UnmarshalEd25519PrivateKey(options.Key)
	if err != nil {
		return nil, fmt.Errorf("read the link's key: %w", err)
	}
	n = &Node{options: options}
	n.host, err = libp2p.New(
		libp2p.Identity(identity), libp2p.NoListenAddrs, libp2p.UserAgent("berth"), limits,
		// With port reuse, a second program could take the same port unnoticed.
		libp2p.Transport(tcp.NewTCPTransport, tcp.DisableReuseport(), tcp.WithDialerForAddr(tcpDialer)),
		libp2p.Transport(quic.NewTransport), libp2p.QUICReuse(newQUICSockets), libp2p.SwarmOpts(swarm.WithDialRanker(rankDials)),
		libp2p.Security(libp2ptls.ID, newBatchedTLS), libp2p.Muxer(yamux.ID, fairYamux{}), libp2p.ConnectionGater(gate{n}),
		libp2p.EnableRelay(), libp2p.DisableMetrics(), libp2p.Ping(false),
		// Failed dials to strangers must not switch a transport off for everyone.
		libp2p.UDPBlackHoleSuccessCounter(nil), libp2p.IPv6BlackHoleSuccessCounter(nil),
	)
	if err != nil {
		return nil, fmt.Errorf("start the link: %w", err)
	}
	if err = n.bind(); err == nil && options.Serves != nil {
		n.relay, err = serveRelay(n)
	}
	if err == nil {
		n.puncher, err = startPuncher(n.host)
	}
	if err != nil {
		return nil, errors.Join(err, n.host.Close())
	}
	ctx, stop := context.WithCancel(context.Background())
	n.stop, n.closed = stop, ctx.Done()
	waiting, hasPass := context.WithCancel(ctx)
	if n.hasPass = hasPass; !options.Sponsored {
		hasPass()
	}
	if options.Relay != nil {
		n.running.Go(func() {
			<-waiting.Done()
			n.keepPlace(ctx)
		})
	}
	return n, nil
}

// bind listens by TCP and then by QUIC on the same port. A node that only dials needs a UDP port to punch holes from.
func (n *Node) bind() error {
	at := &n.options.Listen
	if !at.IsValid() {
		return n.host.Network().Listen(quicAddr(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)))
	}
	if err := n.host.Network().Listen(tcpAddr(*at)); err != nil {
		return fmt.Errorf("open the link's TCP port %s: %w", at, err)
	}
	for _, addr := range n.host.Network().ListenAddresses() {
		if bound, ok := addrPort(addr); ok {
			*at = bound
		}
	}
	if err := n.host.Network().Listen(quicAddr(*at)); err != nil {
		return fmt.Errorf("open the link's UDP port %s: %w", at, err)
	}
	return nil
}

// Close ends the node's connections and listeners.
func (n *Node) Close() error {
	n.stop()
	n.running.Wait()
	n.puncher.close()
	var err error
	if n.relay != nil {
		err = n.relay.service.Close()
	}
	return errors.Join(err, n.host.Close())
}

// Port returns the port that the node listens on, or 0.
func (n *Node) Port() uint16 { return n.options.Listen.Port() }

// Ticket returns what others dial this node by.
func (n *Node) Ticket() Ticket {
	ticket := Ticket{Peer: Peer{Key: keyOf(n.options.Key)}, Relay: n.options.Relay}
	if at := n.options.Listen; at.IsValid() && n.options.Announce != nil {
		for _, addr := range n.options.Announce() {
			ticket.Addrs = append(ticket.Addrs, netip.AddrPortFrom(addr, at.Port()))
		}
	} else if at.IsValid() {
		ticket.Addrs = []netip.AddrPort{at}
	}
	return ticket
}

func keyOf(private ed25519.PrivateKey) Key { return Key(private.Public().(ed25519.PublicKey)) }

// Dial opens a stream to a service of the ticket's node. ctx bounds the dialling only.
func (n *Node) Dial(ctx context.Context, ticket Ticket, service string) (*Conn, error) {
	addrs := n.learn(ticket.Peer)
	if ticket.Relay != nil && (n.learn(*ticket.Relay) > 0 || n.Connected(ticket.Relay.Key)) {
		circuit := multiaddr.StringCast("/p2p/" + ticket.Relay.Key.id().String() + "/p2p-circuit")
		n.host.Peerstore().AddAddr(ticket.Key.id(), circuit, peerstore.TempAddrTTL)
		addrs++
	}
	if !n.Connected(ticket.Key) {
		if addrs == 0 {
			return nil, fmt.Errorf("dial %.8s: its ticket has no address that is public or belongs to a configured local market", ticket.Key)
		}
		if err := n.host.Connect(ctx, peer.AddrInfo{ID: ticket.Key.id()}); err != nil {
			return nil, fmt.Errorf("dial %.8s: %w", ticket.Key, err)
		}
		n.puncher.await(ctx, ticket.Key.id())
	}
	stream, err := n.host.NewStream(ctx, ticket.Key.id(), protocolOf(service))
	if err != nil {
		return nil, fmt.Errorf("dial %s of %.8s: %w", service, ticket.Key, err)
	}
	return &Conn{stream}, nil
}

// Connected reports whether there is a connection with a node. A Dial to it then needs no address.
func (n *Node) Connected(key Key) bool {
	return n.host.Network().Connectedness(key.id()) == network.Connected
}

// Keep spares the connections with a node when strangers crowd this one, until Hangup.
func (n *Node) Keep(key Key) { n.host.ConnManager().Protect(key.id(), "kept") }

// Hangup ends every connection with a node, and so all its streams.
func (n *Node) Hangup(key Key) {
	n.host.ConnManager().Unprotect(key.id(), "kept")
	_ = n.host.Network().ClosePeer(key.id()) // they are gone either way
}

// learn notes the addresses of a peer that may be dialled, and counts them.
func (n *Node) learn(p Peer) (count int) {
	// Callers pace their own retries, and libp2p's pause after a failure would only fail them again.
	n.host.Network().(*swarm.Swarm).Backoff().Clear(p.Key.id())
	for _, addr := range p.Addrs {
		if n.mayDial(addr) {
			n.host.Peerstore().AddAddrs(p.Key.id(), []multiaddr.Multiaddr{quicAddr(addr), tcpAddr(addr)}, peerstore.TempAddrTTL)
			count++
		}
	}
	return count
}

func (n *Node) mayDial(addr netip.AddrPort) bool {
	return manet.IsPublicAddr(tcpAddr(addr)) && !translated(addr.Addr()) ||
		n.options.Relay != nil && slices.Contains(n.options.Relay.Addrs, addr) ||
		n.options.Private != nil && n.options.Private(addr)
}
