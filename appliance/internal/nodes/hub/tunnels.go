//go:build linux

package hub

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"
)

const (
	tunnelTimeout = 10 * time.Second
	// maxTunnels is how many connections one apiserver has into its nodes.
	maxTunnels = 1024
)

// Server is one inside the daemon, which an apiserver reaches at an address that is never routed.
type Server interface {
	Address() string
	// Take must close the connection.
	Take(net.Conn)
}

// ServeEgress answers an apiserver's CONNECT requests on a unix socket that only its user can open, until stop is called.
// A target is only ever passed down the link of one of that cluster's nodes, and never dialled from here.
func (h *Hub) ServeEgress(instance, socket string, user int, own Server) (stop func(), err error) {
	listener, err := accept.ListenUnix(socket, user)
	if err != nil {
		return nil, fmt.Errorf("open the apiserver's egress socket: %w", err)
	}
	places := make(chan struct{}, maxTunnels)
	go accept.Each(listener, func(near net.Conn) {
		select {
		case places <- struct{}{}:
			go func() {
				h.serveTunnel(instance, near, own)
				<-places
			}()
		default:
			_ = near.Close()
		}
	})
	return func() { _ = listener.Close() }, nil
}

// serveTunnel answers one CONNECT request, and carries the connection until the apiserver hangs up.
func (h *Hub) serveTunnel(instance string, near net.Conn, own Server) {
	defer near.Close()
	_ = near.SetReadDeadline(time.Now().Add(tunnelTimeout))
	// The apiserver sends nothing more until it has the answer.
	request, err := http.ReadRequest(bufio.NewReader(io.LimitReader(near, maxRequest)))
	if err != nil {
		return
	}
	_ = near.SetReadDeadline(time.Time{})
	if request.URL.Host == own.Address() {
		server, client := net.Pipe()
		own.Take(server)
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		duplex.Join(near, client)
		return
	}
	far, err := h.tunnel(instance, request.URL.Host)
	if err != nil {
		// The apiserver shows the user the status line, and not the body.
		_, _ = fmt.Fprintf(near, "HTTP/1.1 502 %s\r\nContent-Length: 0\r\n\r\n", strings.Trim(strconv.QuoteToASCII(err.Error()), `"`))
		return
	}
	_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
	// Hiding CloseWrite closes the tunnel when the apiserver hangs up, so that a node cannot keep it open. When the node
	// hangs up, the apiserver can still write: if a ping failed, it would drop what it has not yet passed on.
	duplex.Join(near, duplex.LetFinish(struct{ io.ReadWriteCloser }{far}))
}

// NodeAddress returns the address of the node of a cluster that has a name.
func (h *Hub) NodeAddress(instance, name string) (netip.Addr, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.clusters[instance][name]; s != nil {
		return s.Range.Addr().Next(), true
	}
	return netip.Addr{}, false
}

// A route is a node, and the address to ask it for.
type route struct {
	Node
	pods    *podStreams
	address netip.Addr
}

// choose returns the route to the node that a host names, or whose pod range holds it.
func (h *Hub) choose(instance, host string) (route, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	address, _ := netip.ParseAddr(host)
	for _, s := range h.clusters[instance] {
		switch {
		case s.Name != host && !s.Range.Contains(address):
		case !s.up:
			return route{}, linkDown(s.Name)
		case s.Name == host:
			return route{s.Node, &s.pods, s.Range.Addr().Next()}, nil
		default:
			return route{s.Node, &s.pods, address}, nil
		}
	}
	return route{}, fmt.Errorf("%.100s is neither a node of this cluster nor a pod on one", host)
}

func linkDown(node string) error { return fmt.Errorf("the link of node %s is down", node) }

func (h *Hub) tunnel(instance, target string) (*link.Conn, error) {
	host, port, err := net.SplitHostPort(target)
	if err != nil {
		return nil, err
	}
	to, err := h.choose(instance, host)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), tunnelTimeout)
	defer cancel()
	conn, err := h.dial(ctx, to.Node, wire.TunnelService)
	if err != nil {
		return nil, err
	}
	return conn, to.connect(conn, "", port)
}

// dial uses the connection that the node made, or none, since its ticket has no address.
func (h *Hub) dial(ctx context.Context, node Node, service string) (*link.Conn, error) {
	conn, err := h.node.Dial(ctx, link.Ticket{Peer: link.Peer{Key: node.Key}}, service)
	if err != nil {
		return nil, linkDown(node.Name)
	}
	return conn, nil
}

// connect has the node join a new tunnel to a port. It ends one that fails.
func (r route) connect(conn link.Strand, prefix, port string) error {
	_ = conn.SetDeadline(time.Now().Add(tunnelTimeout))
	_, _ = fmt.Fprintln(conn, prefix+net.JoinHostPort(r.address.String(), port)) // the read fails too
	answer, err := link.ReadLine(conn)
	switch _ = conn.SetDeadline(time.Time{}); {
	case err != nil:
		err = fmt.Errorf("node %s does not answer on its link", r.Name)
	case answer != "":
		err = fmt.Errorf("node %s: %s", r.Name, answer)
	default:
		return nil
	}
	return errors.Join(err, conn.Reset())
}

// podStreams carries Ingress traffic to one node's pods. It is multiplexed on one stream, so that it cannot hold up the
// node's own streams. It is opened at the first request, and ends with the link.
type podStreams struct {
	mu     sync.Mutex
	bundle *link.Bundle
}

// DialPod connects to a pod of a cluster. Its address is only ever passed down the link of that cluster's node, and never dialled from here.
func (h *Hub) DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error) {
	return h.dialPod(ctx, instance, "", pod)
}

// DialPodUDP is DialPod for a tunnel that carries datagrams.
func (h *Hub) DialPodUDP(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error) {
	return h.dialPod(ctx, instance, wire.UDPPrefix, pod)
}

func (h *Hub) dialPod(ctx context.Context, instance, prefix string, pod netip.AddrPort) (net.Conn, error) {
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
		err = to.connect(strand, prefix, strconv.Itoa(int(pod.Port())))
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
