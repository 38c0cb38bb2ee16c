package ingress

import (
	"net"
	"sync"
)

// Limit bounds the open connections of one or several names. A further one is closed at once.
type Limit struct{ places chan struct{} }

// NewLimit returns a limit of so many connections.
func NewLimit(connections int) *Limit { return &Limit{make(chan struct{}, connections)} }

// admit returns a connection that has a place until it is closed, or closes it.
func (l *Limit) admit(conn net.Conn) (net.Conn, bool) {
	select {
	case l.places <- struct{}{}:
		return &admitted{Conn: conn, leave: sync.OnceFunc(func() { <-l.places })}, true
	default:
		_ = conn.Close()
		return nil, false
	}
}

type admitted struct {
	net.Conn
	leave func()
}

func (a *admitted) Close() error {
	a.leave()
	return a.Conn.Close()
}

// Queue is a listener for connections that were accepted elsewhere.
type Queue struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

// NewQueue returns an open one.
func NewQueue() *Queue { return &Queue{conns: make(chan net.Conn), closed: make(chan struct{})} }

// Put waits until a connection is accepted. If the queue is closed, it closes the connection.
func (q *Queue) Put(conn net.Conn) {
	select {
	case q.conns <- conn:
	case <-q.closed:
		_ = conn.Close()
	}
}

// Accept returns the next connection that is put.
func (q *Queue) Accept() (net.Conn, error) {
	select {
	case conn := <-q.conns:
		return conn, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

// Close may be called again.
func (q *Queue) Close() error {
	q.once.Do(func() { close(q.closed) })
	return nil
}

// Addr returns an address that says nothing.
func (q *Queue) Addr() net.Addr { return new(net.TCPAddr) }
