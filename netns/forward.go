//go:build linux

package netns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/net/netutil"

	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"
)

// maxForwarded bounds one guest's connections to one opening on the host's loopback.
const maxForwarded = 64

// forward makes the gateway stand in for those openings that are on the host's loopback, and for no others.
func (g *Guest) forward(openings []netip.AddrPort) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for to, listener := range g.forwards {
		if !slices.Contains(openings, to) {
			listener.Close()
			delete(g.forwards, to)
		}
	}
	for _, to := range openings {
		if !to.Addr().IsLoopback() || g.forwards[to] != nil {
			continue
		}
		listener, err := g.Listen(to.Port())
		if err != nil {
			return fmt.Errorf("%w; a guest reaches all of the host's loopback addresses through one gateway address, so %s needs a port number that no other opening uses", err, to)
		}
		g.forwards[to] = listener
		go relay(netutil.LimitListener(listener, maxForwarded), to)
	}
	return nil
}

// relay joins each connection to a new one to the host, until the listener is closed. Then it ends them all.
func relay(listener net.Listener, to netip.AddrPort) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	accept.Each(listener, func(near net.Conn) {
		go func() {
			defer near.Close()
			far, err := new(net.Dialer).DialTCP(ctx, "tcp4", netip.AddrPort{}, to)
			if err != nil {
				return
			}
			defer far.Close()
			defer context.AfterFunc(ctx, func() { _ = errors.Join(near.Close(), far.Close()) })()
			duplex.Relay(far, near, near)
		}()
	})
}
