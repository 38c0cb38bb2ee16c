package ingress

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/duplex"
)

const (
	// carryService is where a peer has its domain carried. It gets a line with a leaseAnswer, and then the stream is a
	// link.Bundle. Each strand is a line with a client's address and port, and then that client's connection.
	carryService = "carry"
	// maxCarried is how many connections a dispatcher carries for one peer.
	maxCarried = 2048
	// reviewInterval is how soon a change of the dispatcher's configuration ends what it no longer allows.
	reviewInterval = time.Second
	stallTimeout   = 2 * time.Minute
)

// carry passes the connections for a peer's name, and for every name below it, down a stream for as long as that is open.
func (d *Dispatcher) carry(ctx context.Context, conn *link.Conn, public Public) error {
	peer := conn.Peer()
	ctx, end := context.WithCancel(ctx)
	defer end()
	// No app has the empty name.
	release, err := d.take(peer, "", end)
	if err != nil {
		return err
	}
	defer release()
	var bundle *link.Bundle
	ready := make(chan struct{})
	site := &Site{below: true, limit: NewLimit(maxCarried), take: func(client net.Conn) {
		defer client.Close()
		<-ready
		passDown(ctx, client, bundle)
	}}
	if err := d.Fronts.hold(public, labelOf(peer)+".", site); err != nil {
		return err
	}
	defer site.Close()
	_ = json.NewEncoder(conn).Encode(leaseAnswer{Origin: site.Origin}) // a stream that is broken ends the bundle
	bundle = link.OpenBundle(conn)
	defer bundle.Close()
	close(ready)
	for review := time.Tick(reviewInterval); d.Serves(peer) && d.Public() == public; {
		select {
		case <-review:
		case <-bundle.Done():
			return nil
		case <-ctx.Done():
			return nil
		}
	}
	return nil
}

// passDown returns when the peer has no more to say, so a client that never closes its side keeps no place.
func passDown(ctx context.Context, client net.Conn, bundle *link.Bundle) {
	ctx, cancel := context.WithTimeout(ctx, helloTimeout)
	defer cancel()
	strand, err := bundle.Open(ctx)
	if err != nil {
		return
	}
	defer func() { _ = strand.Reset() }()
	_, _ = fmt.Fprintln(strand, client.RemoteAddr()) // the copy fails too
	duplex.Relay(strand, visitor{client, strand}, visitor{client, strand})
}

// A visitor is a client whose connection goes down a strand.
type visitor struct {
	client net.Conn
	strand link.Strand
}

// Read resets the strand if the connection breaks, so that the peer does not take that for an orderly end.
func (v visitor) Read(p []byte) (int, error) {
	n, err := v.client.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		_ = v.strand.Reset()
	}
	return n, err
}

// Write gives up on a client that takes nothing for stallTimeout.
func (v visitor) Write(p []byte) (int, error) {
	_ = v.client.SetWriteDeadline(time.Now().Add(stallTimeout)) // the write fails too
	return v.client.Write(p)
}
