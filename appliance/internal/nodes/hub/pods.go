//go:build linux

package hub

import (
	"context"
	"net"
	"net/netip"
	"strconv"
	"sync"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
)

// podStreams carries Ingress traffic to one node's pods. It is multiplexed on one stream, so that it cannot hold up the
// node's own streams. It is opened at the first request, and ends with the link.
type podStreams struct {
	mu     sync.Mutex
	bundle *link.Bundle
}

// DialPod connects to a pod of a cluster. Its address is only ever passed down the link of that cluster's node, and never dialled from here.
func (h *Hub) DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error) {
	to, err := h.choose(instance, pod.Addr().String())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, tunnelTimeout)
	defer cancel()
	bundle, err := h.bundle(ctx, to)
	if err != nil {
		return nil, err
	}
	strand, err := bundle.Open(ctx)
	if err == nil {
		err = to.connect(strand, strconv.Itoa(int(pod.Port())))
	}
	if err != nil {
		return nil, err
	}
	return podConn{strand}, nil
}

func (h *Hub) bundle(ctx context.Context, to route) (*link.Bundle, error) {
	v := to.pods
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.bundle != nil {
		select {
		case <-v.bundle.Done():
		default:
			return v.bundle, nil
		}
	}
	conn, err := h.dial(ctx, to.Node, wire.VisitorService)
	if err != nil {
		return nil, err
	}
	v.bundle = link.OpenBundle(conn)
	return v.bundle, nil
}

// A podConn that is closed also ends what the pod is still sending.
type podConn struct{ link.Strand }

func (v podConn) Close() error { return v.Reset() }
