package link

import (
	"net"
	"net/netip"

	"github.com/libp2p/go-libp2p/core/control"
	"github.com/libp2p/go-libp2p/core/crypto"
	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/multiformats/go-multiaddr"
	manet "github.com/multiformats/go-multiaddr/net"
)

// id returns libp2p's name for the key. Any 32 bytes make one.
func (k Key) id() peer.ID {
	public, _ := crypto.UnmarshalEd25519PublicKey(k[:])
	id, _ := peer.IDFromPublicKey(public)
	return id
}

// keyOfID returns false for a peer whose key is not ed25519.
func keyOfID(id peer.ID) (Key, bool) {
	public, err := id.ExtractPublicKey()
	if err != nil || public.Type() != crypto.Ed25519 {
		return Key{}, false
	}
	raw, err := public.Raw()
	return Key(raw), err == nil
}

func tcpAddr(at netip.AddrPort) multiaddr.Multiaddr {
	addr, _ := manet.FromNetAddr(net.TCPAddrFromAddrPort(at)) // it fails only for an invalid address
	return addr
}

func quicAddr(at netip.AddrPort) multiaddr.Multiaddr {
	addr, _ := manet.FromNetAddr(net.UDPAddrFromAddrPort(at))
	return addr.Encapsulate(multiaddr.StringCast("/quic-v1"))
}

// addrPort returns the IP address and port that addr starts with.
func addrPort(addr multiaddr.Multiaddr) (netip.AddrPort, bool) {
	if len(addr) < 2 || addr[0].Code() != multiaddr.P_IP4 && addr[0].Code() != multiaddr.P_IP6 {
		return netip.AddrPort{}, false
	}
	at, err := netip.ParseAddrPort(net.JoinHostPort(addr[0].Value(), addr[1].Value()))
	return at, err == nil
}

// translated reports whether a gateway may turn addr into any IPv4 address, by NAT64 or 6to4. libp2p calls those public.
func translated(addr netip.Addr) bool {
	return netip.MustParsePrefix("64:ff9b::/32").Contains(addr) || netip.MustParsePrefix("2002::/16").Contains(addr)
}

func relayed(addr multiaddr.Multiaddr) bool {
	_, err := addr.ValueForProtocol(multiaddr.P_CIRCUIT)
	return err == nil
}

// A gate holds the node's rule for addresses against all dials, since a peer can name further addresses once connected.
type gate struct{ node *Node }

func (g gate) InterceptAddrDial(_ peer.ID, addr multiaddr.Multiaddr) bool {
	at, ok := addrPort(addr)
	// The dial to a circuit's relay comes through here by itself.
	return relayed(addr) || ok && g.node.mayDial(at)
}

func (gate) InterceptSecured(_ network.Direction, id peer.ID, _ network.ConnMultiaddrs) bool {
	_, ok := keyOfID(id)
	return ok
}

func (gate) InterceptPeerDial(peer.ID) bool                                  { return true }
func (gate) InterceptAccept(network.ConnMultiaddrs) bool                     { return true }
func (gate) InterceptUpgraded(network.Conn) (bool, control.DisconnectReason) { return true, 0 }
