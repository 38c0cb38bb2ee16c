package link

import (
	"context"

	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/p2p/transport/quicreuse"
	"github.com/quic-go/quic-go"
	"go.uber.org/fx"
)

// newQUICSockets has libp2p run QUIC on the sockets of listenUDP. It takes the place of libp2p's own constructor, and so it
// must also count each handshake against the limits, and close the sockets with the host.
func newQUICSockets(reset quic.StatelessResetKey, token quic.TokenGeneratorKey, limits network.ResourceManager, host fx.Lifecycle) (*quicreuse.ConnManager, error) {
	count := func(ctx context.Context, client *quic.ClientInfo) (context.Context, error) {
		from, _ := quicreuse.ToQuicMultiaddr(client.RemoteAddr, quic.Version1) // it fails only for an address that is not UDP
		scope, err := limits.OpenConnection(network.DirInbound, false, from)
		if err != nil {
			return ctx, err
		}
		context.AfterFunc(ctx, scope.Done)
		return network.WithConnManagementScope(ctx, scope), nil
	}
	sockets, err := quicreuse.NewConnManager(reset, token,
		quicreuse.OverrideListenUDP(listenUDP), quicreuse.ConnContext(count), quicreuse.VerifySourceAddress(limits.VerifySourceAddress))
	if err == nil {
		host.Append(fx.StopHook(sockets.Close))
	}
	return sockets, err
}
