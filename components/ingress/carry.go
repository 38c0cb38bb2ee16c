package ingress

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/berth/berth/components/link"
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
	go func() {
		_, _ = fmt.Fprintln(strand, client.RemoteAddr()) // the copy fails too
		if _, err := io.Copy(strand, client); err != nil || strand.CloseWrite() != nil {
			_ = strand.Reset()
		}
	}()
	_, _ = io.Copy(impatient{client}, strand)
}

// impatient gives up on a client that takes nothing for stallTimeout.
type impatient struct{ client net.Conn }

func (i impatient) Write(p []byte) (int, error) {
	_ = i.client.SetWriteDeadline(time.Now().Add(stallTimeout)) // the write fails too
	return i.client.Write(p)
}
