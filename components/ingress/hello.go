package ingress

import (
	"bytes"
	"container/list"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// The limits on connections that have yet to say whom they want.
const (
	maxWaiting   = 1024
	maxHello     = 32 << 10
	helloTimeout = 10 * time.Second
)

// A lobby holds connections until their ClientHello has come. When it is full the oldest goes, so that silent
// connections keep out no client that speaks at once.
type lobby struct {
	mu      sync.Mutex
	waiting list.List
}

// greet returns a connection's server name, which may be empty, and the connection as if nothing had been read.
// Otherwise it has closed it.
func (l *lobby) greet(conn net.Conn) (name string, unread net.Conn, ok bool) {
	_ = conn.SetReadDeadline(time.Now().Add(helloTimeout))
	defer l.enter(conn)()
	name, ahead, err := peek(conn)
	if err != nil {
		_ = conn.Close()
		return "", nil, false
	}
	_ = conn.SetReadDeadline(time.Time{})
	return name, &rewound{Conn: conn, ahead: ahead}, true
}

func (l *lobby) enter(conn net.Conn) (leave func()) {
	var oldest net.Conn
	l.mu.Lock()
	if l.waiting.Len() >= maxWaiting {
		oldest = l.waiting.Remove(l.waiting.Front()).(net.Conn)
	}
	place := l.waiting.PushBack(conn)
	l.mu.Unlock()
	if oldest != nil {
		_ = oldest.Close()
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.waiting.Remove(place)
	}
}

func (l *lobby) clear() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for place := l.waiting.Front(); place != nil; place = place.Next() {
		_ = place.Value.(net.Conn).SetReadDeadline(time.Now())
	}
}

// peek lets crypto/tls read a ClientHello, and returns its server name with all that was read. It fails only if reading
// does: what is no ClientHello has no name.
func peek(conn net.Conn) (name string, ahead []byte, err error) {
	tape := &recorder{Conn: conn}
	_ = tls.Server(tape, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		name = hello.ServerName
		return nil, errors.ErrUnsupported // nothing more is wanted
	}}).Handshake()
	return name, tape.read.Bytes(), tape.err
}

// A recorder keeps what is read from a connection, and lets nothing be written to it.
type recorder struct {
	net.Conn
	read bytes.Buffer
	err  error
}

func (r *recorder) Read(p []byte) (n int, err error) {
	if room := maxHello - r.read.Len(); room > 0 {
		n, r.err = r.Conn.Read(p[:min(len(p), room)])
		r.read.Write(p[:n])
	} else {
		r.err = errors.New("the ClientHello is too long")
	}
	return n, r.err
}

func (r *recorder) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

// A rewound connection first gives again what was read ahead.
type rewound struct {
	net.Conn
	ahead []byte
}

func (r *rewound) Read(p []byte) (int, error) {
	if len(r.ahead) == 0 {
		r.ahead = nil
		return r.Conn.Read(p)
	}
	n := copy(p, r.ahead)
	r.ahead = r.ahead[n:]
	return n, nil
}
