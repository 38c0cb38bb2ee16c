//go:build linux

package front

import (
	"net"
	"sync"
)

// Adopt serves a connection that came over a node's link. Only on such a connection does that node's certificate count,
// so it is of no use to another node, nor once the link is cut.
func (f *Front) Adopt(conn net.Conn, node string) {
	select {
	case f.linked.conns <- &nodeConn{Conn: conn, node: node}:
	case <-f.linked.closed:
		_ = conn.Close()
	}
}

type nodeConn struct {
	net.Conn
	node string
}

// linkListener hands the server the connections of Adopt.
type linkListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
	addr   net.Addr
}

func (l *linkListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *linkListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *linkListener) Addr() net.Addr { return l.addr }
