package link

import (
	"net"
	"time"

	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/p2p/net/swarm"
	"github.com/libp2p/go-libp2p/p2p/transport/tcp"
	"github.com/multiformats/go-multiaddr"
	manet "github.com/multiformats/go-multiaddr/net"

	"github.com/berth/berth/internal/tcpmss"
)

// headStart is how long a dial within a private network has to itself. If it fails sooner, the next one starts at once.
const headStart = 250 * time.Millisecond

// rankDials says when each of a peer's addresses is dialled. The first connection is kept.
//
// Within a private network, processors bound a link, and TCP needs under half of QUIC's time for a byte. Across the internet QUIC
// stays first: it shows a node the outside of its UDP port, which a hole is punched from, and a lost packet delays only one stream.
func rankDials(addrs []multiaddr.Multiaddr) (dials []network.AddrDelay) {
	var others []multiaddr.Multiaddr
	for _, addr := range addrs {
		switch at, _ := addrPort(addr); {
		case relayed(addr) || !at.IsValid() || manet.IsPublicAddr(addr):
			others = append(others, addr)
		case addr.Equal(tcpAddr(at)):
			dials = append(dials, network.AddrDelay{Addr: addr})
		default:
			dials = append(dials, network.AddrDelay{Addr: addr, Delay: headStart})
		}
	}
	private := len(dials) > 0
	for _, dial := range swarm.DefaultDialRanker(others) {
		// A relay that won the race would be kept, since no hole is punched to a private address.
		if private && relayed(dial.Addr) {
			dial.Delay = max(dial.Delay, 2*headStart)
		}
		dials = append(dials, dial)
	}
	return dials
}

// tcpDialer makes connections that get through any tunnel, also one that drops large packets and does not say so.
func tcpDialer(multiaddr.Multiaddr) (tcp.ContextDialer, error) {
	return &net.Dialer{Control: tcpmss.Control}, nil
}
