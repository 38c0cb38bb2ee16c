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

// visitors is the way from the web to one node's pods. It is one bundle, so that no visitor can hold up the node's own
// streams. It is opened at the first visit, and ends with the link.
type visitors struct {
	mu     sync.Mutex
	bundle *link.Bundle
}

// Visit connects to a pod of a cluster. Its address is only ever passed down the link of that cluster's node, and never dialled from here.
func (h *Hub) Visit(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error) {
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
	return visit{strand}, nil
}

func (h *Hub) bundle(ctx context.Context, to route) (*link.Bundle, error) {
	v := to.visitors
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.bundle != nil {
		select {
		case <-v.bundle.Done():
		default:
			return v.bundle, nil
		}
	}
	conn, err := h.dial(ctx, to.Member, wire.VisitorService)
	if err != nil {
		return nil, err
	}
	v.bundle = link.OpenBundle(conn)
	return v.bundle, nil
}

// A visit that is closed also ends what the pod is still sending.
type visit struct{ link.Strand }

func (v visit) Close() error { return v.Reset() }
