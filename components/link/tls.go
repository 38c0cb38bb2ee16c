package link

import (
	"bufio"
	"context"
	"net"
	"sync"

	"github.com/libp2p/go-libp2p/core/crypto"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/protocol"
	"github.com/libp2p/go-libp2p/core/sec"
	"github.com/libp2p/go-libp2p/p2p/net/upgrader"
	libp2ptls "github.com/libp2p/go-libp2p/p2p/security/tls"
)

// readAhead lets one read take several records. Each connection has this buffer, and a frame's worth for writing.
const readAhead = 64 << 10

// batchedTLS is libp2p's TLS, for TCP and for relayed connections, with the same bytes on the wire in fewer writes.
// crypto/tls writes each record of 16 KiB by itself, which costs a system call, or through a relay a round of goroutines.
type batchedTLS struct{ sec.SecureTransport }

func newBatchedTLS(id protocol.ID, key crypto.PrivKey, muxers []upgrader.StreamMuxer) (*batchedTLS, error) {
	plain, err := libp2ptls.New(id, key, muxers)
	return &batchedTLS{plain}, err
}

func (t *batchedTLS) SecureInbound(ctx context.Context, conn net.Conn, id peer.ID) (sec.SecureConn, error) {
	return secure(ctx, conn, id, t.SecureTransport.SecureInbound)
}

func (t *batchedTLS) SecureOutbound(ctx context.Context, conn net.Conn, id peer.ID) (sec.SecureConn, error) {
	return secure(ctx, conn, id, t.SecureTransport.SecureOutbound)
}

func secure(ctx context.Context, conn net.Conn, id peer.ID, handshake func(context.Context, net.Conn, peer.ID) (sec.SecureConn, error)) (sec.SecureConn, error) {
	limitUnsent(conn)
	below := &recordConn{Conn: conn, in: bufio.NewReaderSize(conn, readAhead)}
	above, err := handshake(ctx, below, id)
	if err != nil {
		return nil, err
	}
	return &batchedConn{above, below}, nil
}

// A batchedConn sends the records of each write together.
type batchedConn struct {
	sec.SecureConn
	below *recordConn
}

func (c *batchedConn) Write(data []byte) (int, error) {
	c.below.hold()
	n, err := c.SecureConn.Write(data)
	if failed := c.below.release(); failed != nil {
		return 0, failed
	}
	return n, err
}

// A recordConn is the connection below TLS. Between hold and release it gathers what is written.
type recordConn struct {
	net.Conn
	in *bufio.Reader

	mu      sync.Mutex
	holding bool
	held    []byte
}

func (c *recordConn) Read(data []byte) (int, error) { return c.in.Read(data) }

func (c *recordConn) hold() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holding = true
}

func (c *recordConn) Write(record []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.holding {
		return c.Conn.Write(record)
	}
	c.held = append(c.held, record...)
	return len(record), nil
}

func (c *recordConn) release() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := c.Conn.Write(c.held)
	c.holding, c.held = false, c.held[:0]
	return err
}
