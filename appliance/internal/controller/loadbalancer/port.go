//go:build linux

package loadbalancer

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync/atomic"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"
	"github.com/berth/berth/internal/tcpmss"
)

const (
	// maxFlows is how many connections and UDP clients one cluster's Services have together. Its Ingresses share a node's streams with them.
	maxFlows = 512
	// maxTries is how many pods are asked to take one.
	maxTries = 3
)

// pods reaches those of one cluster.
type pods struct {
	nodes    Nodes
	instance string
	visits   *registry.Visits
	places   chan struct{}
}

// enter gives a client a place until leave is called, or returns nil.
func (p *pods) enter() (leave func()) {
	select {
	case p.places <- struct{}{}:
		end := p.visits.Begin()
		return func() {
			end()
			<-p.places
		}
	default:
		return nil
	}
}

// A target is where a port leads, and for whom.
type target struct {
	pods    []netip.AddrPort
	sources []netip.Prefix
}

func (t *target) admits(client netip.Addr) bool {
	return t.sources == nil || slices.ContainsFunc(t.sources, func(p netip.Prefix) bool { return p.Contains(client.Unmap()) })
}

// A port is one of the host's that a Service has.
type port struct {
	*pods
	number int
	socket io.Closer
	// target is nil until the first call of lead. Until then, clients wait in the kernel.
	target atomic.Pointer[target]
	serve  func()
	// ctx ends its connections.
	ctx context.Context
	end context.CancelFunc
}

func newPort(to *pods) *port {
	p := &port{pods: to}
	p.ctx, p.end = context.WithCancel(context.Background())
	return p
}

func (p *port) listen(protocol, host string, number int) error {
	address := net.JoinHostPort(host, strconv.Itoa(number))
	if protocol == string(core.ProtocolUDP) {
		socket, err := listenUDP(address)
		if err == nil {
			p.number, p.socket, p.serve = number, socket, func() { p.serveUDP(socket) }
		}
		return err
	}
	listener, err := tcpmss.Listen(address)
	if err == nil {
		p.number, p.socket, p.serve = number, listener, func() { accept.Each(listener, func(conn net.Conn) { go p.serveTCP(conn) }) }
	}
	return err
}

func (p *port) lead(to *target) {
	if p.target.Swap(to) == nil {
		go p.serve()
	}
}

func (p *port) close() {
	if p.end(); p.socket != nil {
		_ = p.socket.Close()
	}
}

// dial connects to a random pod, or to the next if that takes no connection.
func (p *port) dial(dial func(context.Context, string, netip.AddrPort) (net.Conn, error)) (conn net.Conn, err error) {
	all, first := p.target.Load().pods, rand.Uint32()
	err = errors.New("the Service has no ready pod")
	for try := 0; err != nil && try < min(len(all), maxTries); try++ {
		conn, err = dial(p.ctx, p.instance, all[(int(first)+try)%len(all)])
	}
	return conn, err
}

func (p *port) serveTCP(near net.Conn) {
	defer near.Close()
	if !p.target.Load().admits(near.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()) {
		return
	}
	leave := p.enter()
	if leave == nil {
		return
	}
	defer leave()
	far, err := p.dial(p.nodes.DialPod)
	if err != nil {
		return
	}
	defer context.AfterFunc(p.ctx, func() { _, _ = near.Close(), far.Close() })()
	duplex.Join(near, far)
}
