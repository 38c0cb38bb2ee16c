package link

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/p2p/muxer/yamux"
)

const (
	// A frame is a header and data of one stream. A full one fills four TLS records, and TLS adds recordsCost to those.
	frameHeader = 12
	fullFrame   = 64 << 10
	recordsCost = 4 * 22
	// maxBacklog is how much may wait for a connection before writers do: once in yamux, and once unsent in the kernel.
	maxBacklog = 128 << 10
	// maxWait ends a wait for the backlog, which knows nothing of the stream's deadline or its reset.
	maxWait = time.Second
)

// fairYamux puts streams on a TCP or relayed connection, and has busy ones take turns, as QUIC does.
// yamux alone queues 4 MiB in order of arrival, so on a slow uplink one busy stream would delay all others by seconds.
type fairYamux struct{}

func (fairYamux) NewConn(conn net.Conn, isServer bool, scope network.PeerScope) (network.MuxedConn, error) {
	config := *yamux.DefaultTransport
	config.MaxMessageSize = fullFrame
	if _, direct := conn.RemoteAddr().(*net.TCPAddr); !direct {
		// It then fits into one frame of the connection with the relay.
		config.MaxMessageSize -= recordsCost + frameHeader
	}
	// A silent connection ends after 30 seconds, as with QUIC.
	config.KeepAliveInterval, config.ConnectionWriteTimeout = 10*time.Second, 20*time.Second
	waiting := new(backlog)
	muxed, err := config.NewConn(frameConn{conn, waiting}, isServer, scope)
	if err != nil {
		return nil, err
	}
	return fairConn{muxed, waiting, int(config.MaxMessageSize) - frameHeader}, nil
}

// A backlog counts the data that yamux has taken from a connection's streams and not written yet.
type backlog struct {
	mu    sync.Mutex
	bytes int
	// shrunk is nil unless a writer waits for it to be closed.
	shrunk chan struct{}
}

func (b *backlog) add(bytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.bytes += bytes; b.bytes < maxBacklog && b.shrunk != nil {
		close(b.shrunk)
		b.shrunk = nil
	}
}

// full returns nil if there is room, and otherwise what to wait for. All who wait go on together, so each gets a frame in.
func (b *backlog) full() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.bytes >= maxBacklog && b.shrunk == nil {
		b.shrunk = make(chan struct{})
	}
	return b.shrunk
}

// A frameConn is the connection below yamux, which writes one frame at a time.
type frameConn struct {
	net.Conn
	backlog *backlog
}

func (c frameConn) Write(frame []byte) (int, error) {
	defer c.backlog.add(frameHeader - len(frame))
	return c.Conn.Write(frame)
}

type fairConn struct {
	network.MuxedConn
	backlog *backlog
	// frameData is the most that one frame carries.
	frameData int
}

func (c fairConn) OpenStream(ctx context.Context) (network.MuxedStream, error) {
	return c.wrap(c.MuxedConn.OpenStream(ctx))
}

func (c fairConn) AcceptStream() (network.MuxedStream, error) {
	return c.wrap(c.MuxedConn.AcceptStream())
}

func (c fairConn) wrap(s network.MuxedStream, err error) (network.MuxedStream, error) {
	if err != nil {
		return nil, err
	}
	return fairStream{s, c.backlog, c.frameData}, nil
}

type fairStream struct {
	network.MuxedStream
	backlog   *backlog
	frameData int
}

// Write counts a frame only once yamux has taken it, so a stream that is not read holds up no other.
func (s fairStream) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		if shrunk := s.backlog.full(); shrunk != nil {
			select {
			case <-shrunk:
			case <-time.After(maxWait):
			}
		}
		var n int
		n, err = s.MuxedStream.Write(data[written:min(written+s.frameData, len(data))])
		s.backlog.add(n)
		written += n
	}
	return written, err
}

// Close also makes the other end's writes fail, as QUIC does. With yamux alone they would wait for good.
// A reset that follows the end of the data leaves that data readable.
func (s fairStream) Close() error { return errors.Join(s.CloseWrite(), s.Reset()) }

// CloseWrite has nothing to report if the other end has closed already.
func (s fairStream) CloseWrite() error {
	err := s.MuxedStream.CloseWrite()
	if reset, ok := errors.AsType[*network.StreamError](err); ok && reset.Remote {
		return nil
	}
	return err
}
