package link

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-libp2p/core/event"
	"github.com/libp2p/go-libp2p/core/host"
	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/p2p/protocol/holepunch"
	"github.com/libp2p/go-libp2p/p2p/protocol/identify"
	"github.com/multiformats/go-multiaddr"
	manet "github.com/multiformats/go-multiaddr/net"
)

// punchPatience is how long a new relayed connection is held back for a direct one. A stream never changes its path.
const punchPatience = time.Second

// A puncher makes direct connections out of relayed ones.
//
// libp2p's default starts only some time after it has learnt a public address, and tries each connection once.
// A node that is opened for one dial would always miss that try.
type puncher struct {
	host    host.Host
	service *holepunch.Service
	events  event.Subscription
	// outside is the node's UDP port as a peer last saw it from the internet.
	outside atomic.Pointer[multiaddr.Multiaddr]
}

func startPuncher(h host.Host) (p *puncher, err error) {
	p = &puncher{host: h}
	if p.events, err = h.EventBus().Subscribe(new(event.EvtPeerIdentificationCompleted)); err != nil {
		return nil, fmt.Errorf("watch the link's peers: %w", err)
	}
	if p.service, err = holepunch.NewService(h, h.(interface{ IDService() identify.IDService }).IDService(), p.addrs); err != nil {
		_ = p.events.Close()
		return nil, fmt.Errorf("start hole punching: %w", err)
	}
	go func() {
		for e := range p.events.Out() {
			seen := e.(event.EvtPeerIdentificationCompleted).ObservedAddr
			if at, ok := addrPort(seen); ok && seen.Equal(quicAddr(at)) && manet.IsPublicAddr(seen) {
				p.outside.Store(&seen)
			}
		}
	}()
	return p, nil
}

// addrs is never empty, so that the service starts at once. It drops circuit addresses before it uses any.
func (p *puncher) addrs() []multiaddr.Multiaddr {
	if outside := p.outside.Load(); outside != nil {
		return []multiaddr.Multiaddr{*outside}
	}
	return []multiaddr.Multiaddr{multiaddr.StringCast("/p2p-circuit")}
}

// await returns when there is a direct connection to a peer, or no hope of one soon.
func (p *puncher) await(ctx context.Context, id peer.ID) {
	ctx, cancel := context.WithTimeout(ctx, punchPatience)
	defer cancel()
	direct := func(conn network.Conn) bool { return !relayed(conn.RemoteMultiaddr()) }
	for p.outside.Load() != nil && ctx.Err() == nil && !slices.ContainsFunc(p.host.Network().ConnsToPeer(id), direct) {
		time.Sleep(punchPatience / 100)
	}
}

func (p *puncher) close() {
	_, _ = p.service.Close(), p.events.Close()
}
