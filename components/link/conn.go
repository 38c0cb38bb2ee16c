package link

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/protocol"
)

const maxLine = 1024

func protocolOf(service string) protocol.ID { return protocol.ID("/berth/" + service + "/1") }

// stream is the part of libp2p's stream that a Conn passes on.
type stream = network.Stream

// Conn is one stream. It is a net.Conn that also has CloseWrite, and whose addresses are Keys.
type Conn struct{ stream }

// Peer returns the key that the other end has proved to hold.
func (c *Conn) Peer() Key {
	key, _ := keyOfID(c.Conn().RemotePeer()) // the gate lets no other kind in
	return key
}

// Relayed reports whether the stream goes through a relay.
func (c *Conn) Relayed() bool { return relayed(c.Conn().RemoteMultiaddr()) }

// RemoteAddr returns Peer.
func (c *Conn) RemoteAddr() net.Addr { return c.Peer() }

// LocalAddr returns this node's key.
func (c *Conn) LocalAddr() net.Addr {
	key, _ := keyOfID(c.Conn().LocalPeer())
	return key
}

// Network makes a key a net.Addr.
func (Key) Network() string { return "link" }

// Listen accepts the streams that any node opens to a service, as *Conn. It is for the caller to check Peer.
// A service has one listener at a time.
func (n *Node) Listen(service string) (net.Listener, error) {
	if _, taken := n.services.LoadOrStore(service, true); taken {
		return nil, fmt.Errorf("the link's service %s has a listener already", service)
	}
	l := &listener{key: keyOf(n.options.Key), streams: make(chan stream), closed: make(chan struct{}), nodeClosed: n.closed}
	l.close = sync.OnceFunc(func() {
		n.host.RemoveStreamHandler(protocolOf(service))
		close(l.closed)
		n.services.Delete(service)
	})
	n.host.SetStreamHandler(protocolOf(service), func(s stream) {
		select {
		case l.streams <- s:
		case <-l.closed:
			_ = s.Reset()
		case <-n.closed:
		}
	})
	return l, nil
}

type listener struct {
	key        Key
	streams    chan stream
	closed     chan struct{}
	nodeClosed <-chan struct{}
	close      func()
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case s := <-l.streams:
		return &Conn{s}, nil
	case <-l.closed:
	case <-l.nodeClosed:
	}
	return nil, net.ErrClosed
}

func (l *listener) Addr() net.Addr { return l.key }

func (l *listener) Close() error {
	l.close()
	return nil
}

// ReadLine reads one line of a stream's opening, and nothing beyond it.
func ReadLine(from io.Reader) (string, error) {
	var line []byte
	for next := make([]byte, 1); len(line) < maxLine; line = append(line, next[0]) {
		if _, err := io.ReadFull(from, next); err != nil || next[0] == '\n' {
			return string(line), err
		}
	}
	return "", errors.New("the line is too long")
}
