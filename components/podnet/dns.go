//go:build linux

package podnet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/components/podnet/internal/clusterdns"
)

const maxDNSConnections = 256

// DNSOptions describe a node's DNS server.
type DNSOptions struct {
	Client kubernetes.Interface
	// Upstreams are asked in turn for names outside the cluster. Empty means those in /etc/resolv.conf at the time.
	Upstreams []netip.AddrPort
	Log       *slog.Logger
}

// StartDNS returns once it knows the cluster's Services and answers on DNSAddress, and serves until ctx ends.
// Prepare must have been called.
func StartDNS(ctx context.Context, o DNSOptions) error {
	self := netip.AddrPortFrom(netip.MustParseAddr(DNSAddress), 53)
	udp, tcp, err := listenBoth(self)
	if err != nil {
		return fmt.Errorf("open the cluster's DNS port; a name server that listens on every address must leave this one out: %w", err)
	}
	closeBoth := func() error { return errors.Join(udp.Close(), tcp.Close()) }
	log := cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	handler, err := clusterdns.New(ctx, o.Client, self, o.Upstreams, log)
	if err != nil {
		return errors.Join(err, closeBoth())
	}
	context.AfterFunc(ctx, func() { _ = closeBoth() })
	for _, server := range []*dns.Server{
		{PacketConn: udp, Handler: handler, UDPSize: dns.DefaultMsgSize},
		{Listener: netutil.LimitListener(tcp, maxDNSConnections), Handler: handler},
	} {
		go func() {
			if err := server.ActivateAndServe(); ctx.Err() == nil {
				log.Error("the cluster's DNS has stopped; restart the node's agent", "err", err)
			}
		}()
	}
	return nil
}

func listenBoth(at netip.AddrPort) (net.PacketConn, net.Listener, error) {
	udp, err := net.ListenPacket("udp4", at.String())
	if err != nil {
		return nil, nil, err
	}
	tcp, err := net.Listen("tcp4", at.String())
	if err != nil {
		return nil, nil, errors.Join(err, udp.Close())
	}
	return udp, tcp, nil
}
