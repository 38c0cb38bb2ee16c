//go:build linux

package front

import "net"

// Adopt serves a connection that came over a node's link. Only on such a connection does that node's certificate count,
// so it is of no use to another node, nor once the link is cut.
func (f *Front) Adopt(conn net.Conn, node string) { f.handed.Put(&nodeConn{Conn: conn, node: node}) }

// Receive serves a connection from another port like one on the front's own. The caller limits their number.
func (f *Front) Receive(conn net.Conn) { f.handed.Put(conn) }

type nodeConn struct {
	net.Conn
	node string
}
