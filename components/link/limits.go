package link

import (
	"time"

	"github.com/libp2p/go-libp2p"
	resources "github.com/libp2p/go-libp2p/p2p/host/resource-manager"
	"github.com/libp2p/go-libp2p/p2p/net/connmgr"
	"github.com/libp2p/go-libp2p/x/rate"
)

// libp2p's own limits allow one address 8 connections, but all guests of a bidder come from one.
const (
	maxConnections           = 2 * maxPlaces
	maxConnectionsPerAddress = 256
	// connectionRate is how many new connections one address gets in a second, once it has had its fill.
	connectionRate = 10
	maxMemory      = 1 << 30
	// A cluster's node has a stream for each connection between one of its pods and the apiserver.
	maxStreams        = 16384
	maxStreamsPerPeer = 512
)

// limits is the libp2p option that bounds what strangers can take from a node.
func limits(cfg *libp2p.Config) error {
	perAddress := rate.Limit{RPS: connectionRate, Burst: maxConnectionsPerAddress}
	total := resources.PartialLimitConfig{System: resources.ResourceLimits{
		Conns: 2 * maxConnections, ConnsInbound: maxConnections, ConnsOutbound: maxConnections, FD: 2 * maxConnections, Memory: maxMemory,
		Streams: 2 * maxStreams, StreamsInbound: maxStreams, StreamsOutbound: maxStreams,
	}}
	total.ProtocolDefault = resources.ResourceLimits{Streams: maxStreams, StreamsInbound: maxStreams / 2, StreamsOutbound: maxStreams / 2}
	total.ProtocolPeerDefault = resources.ResourceLimits{Streams: maxStreamsPerPeer, StreamsInbound: maxStreamsPerPeer * 3 / 4, StreamsOutbound: maxStreamsPerPeer * 3 / 4}
	total.PeerDefault = resources.ResourceLimits{StreamsInbound: maxStreamsPerPeer}
	manager, err := resources.NewResourceManager(resources.NewFixedLimiter(total.Build(resources.DefaultLimits.Scale(maxMemory, maxConnections))),
		resources.WithMetricsDisabled(),
		resources.WithLimitPerSubnet([]resources.ConnLimitPerSubnet{{PrefixLength: 32, ConnCount: maxConnectionsPerAddress}}, nil),
		resources.WithConnRateLimiters(&rate.Limiter{SubnetRateLimiter: rate.SubnetLimiter{
			IPv4SubnetLimits: []rate.SubnetLimit{{PrefixLength: 32, Limit: perAddress}}, GracePeriod: time.Minute,
		}}))
	if err != nil {
		return err
	}
	// Near the limit, connections that hold no place at the relay give way.
	trimmer, err := connmgr.NewConnManager(maxConnections*3/4, maxConnections*7/8)
	if err != nil {
		return err
	}
	return cfg.Apply(libp2p.ResourceManager(manager), libp2p.ConnectionManager(trimmer))
}
