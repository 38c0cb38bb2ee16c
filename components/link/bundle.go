package link

import (
	"context"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/libp2p/go-yamux/v5"
)

const (
	// maxStrands is above what any opener allows itself, since a strand that has ended takes a moment to be forgotten.
	maxStrands = 4096
	// strandWindow is the most that is buffered for a strand which is not read.
	strandWindow = 1 << 20
	// A bundle that has been silent for bundlePing is asked for a sign of life, and ends without one after bundlePatience.
	bundlePing     = 10 * time.Second
	bundlePatience = 30 * time.Second
)

// Bundle carries many connections in one stream, for traffic whose amount and pace strangers decide. QUIC gives two nodes
// 256 streams and one window for all of them, so a few visitors who stop reading would otherwise stall the whole link.
//
// One end opens strands and the other accepts them. It is safe for concurrent use.
type Bundle struct {
	conn    *Conn
	session *yamux.Session
}

// Strand is one connection in a bundle. After Close the other end may wait to write for good, and Reset ends that too.
type Strand interface {
	net.Conn
	CloseWrite() error
	Reset() error
}

// OpenBundle makes a stream the end of a bundle that opens strands.
func OpenBundle(conn *Conn) *Bundle {
	session, _ := yamux.Client(conn, bundleConfig(0), nil) // only a bad configuration fails
	return &Bundle{conn, session}
}

// ServeBundle calls serve, each time in a new goroutine, with the strands that the stream's other end opens.
// It returns when the stream or ctx ends.
func ServeBundle(ctx context.Context, conn *Conn, serve func(Strand)) error {
	session, _ := yamux.Server(conn, bundleConfig(maxStrands), nil) // only a bad configuration fails
	b := &Bundle{conn, session}
	defer b.Close()
	defer context.AfterFunc(ctx, b.Close)()
	for {
		strand, err := session.AcceptStream()
		if err != nil {
			return fmt.Errorf("the connection to the peer was lost: %w", err)
		}
		go serve(strand)
	}
}

func bundleConfig(incoming uint32) *yamux.Config {
	config := yamux.DefaultConfig()
	config.MaxIncomingStreams, config.MaxStreamWindowSize, config.LogOutput = incoming, strandWindow, io.Discard
	config.KeepAliveInterval, config.ConnectionWriteTimeout = bundlePing, bundlePatience
	return config
}

// Open starts a strand. ctx bounds the opening only.
func (b *Bundle) Open(ctx context.Context) (Strand, error) {
	strand, err := b.session.OpenStream(ctx)
	if err != nil {
		return nil, fmt.Errorf("open a connection to %.8s: %w", b.conn.Peer(), err)
	}
	return strand, nil
}

// Done is closed when the bundle has ended.
func (b *Bundle) Done() <-chan struct{} { return b.session.CloseChan() }

// Close ends the stream and every strand.
func (b *Bundle) Close() { _, _ = b.conn.Reset(), b.session.Close() }
