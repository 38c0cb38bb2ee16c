package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/p2p/protocol/circuitv2/client"
	pb "github.com/libp2p/go-libp2p/p2p/protocol/circuitv2/pb"

	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/retry"
)

const (
	attemptTimeout = 30 * time.Second
	// renewInterval is short because renewing is also what finds out that a relay has restarted unnoticed.
	renewInterval = 15 * time.Second
)

// RelayError returns why the node has no place at its relay now. It is nil if it has one, or has no relay.
func (n *Node) RelayError() error {
	if n.options.Relay == nil {
		return nil
	}
	if outcome := n.place.Load(); outcome != nil {
		return *outcome
	}
	return errors.New("the relay has not answered yet")
}

// Reachable waits until the node's ticket works. When ctx ends first, it returns RelayError.
func (n *Node) Reachable(ctx context.Context) error {
	for tick := time.Tick(20 * time.Millisecond); ; {
		if err := n.RelayError(); err == nil || ctx.Err() != nil {
			return err
		}
		<-tick
	}
}

func (n *Node) keepPlace(ctx context.Context) {
	relay, lost := n.options.Relay.Key, make(chan struct{}, 1)
	n.host.ConnManager().Protect(relay.id(), "relay")
	n.host.Network().Notify(&network.NotifyBundle{DisconnectedF: func(_ network.Network, conn network.Conn) {
		if conn.RemotePeer() == relay.id() {
			channel.Notify(lost)
		}
	}})
	// A delay is between 50 and 100 ms at first, and between 2.5 and 5 s at the most.
	delays := retry.Policy{First: 75 * time.Millisecond, Max: 3750 * time.Millisecond, Jitter: 1.0 / 3}.Backoff()
	for {
		err := n.reserve(ctx)
		if ctx.Err() != nil {
			return
		}
		if last := n.place.Swap(&err); err != nil && (last == nil || *last == nil) {
			n.options.Log.Warn("cannot register with the relay; retrying", "err", err)
		}
		wait, wake := renewInterval, lost
		if err == nil {
			delays.Reset()
		} else {
			wait, wake = delays.NextBackOff(), nil
		}
		select {
		case <-ctx.Done():
			return
		case <-wake:
		case <-time.After(wait):
		}
	}
}

func (n *Node) reserve(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	relay := *n.options.Relay
	n.learn(relay)
	if err := n.showPass(ctx); err != nil {
		return fmt.Errorf("send this guest's access token to the relay: %w", err)
	}
	_, err := client.Reserve(ctx, n.host, peer.AddrInfo{ID: relay.Key.id()})
	if refusal, ok := errors.AsType[client.ReservationError](err); ok && refusal.Status == pb.Status_PERMISSION_DENIED {
		if n.options.Sponsored {
			return fmt.Errorf("the relay %.8s refuses this guest's access token: it has expired, or the relay does not know the bidder", relay.Key)
		}
		return fmt.Errorf("the relay %.8s does not know this node: add %s to links.peers there", relay.Key, keyOf(n.options.Key))
	} else if err != nil {
		return fmt.Errorf("register with the relay at %v: %w", relay.Addrs, err)
	}
	return nil
}

// ShowPass gives a node its pass, or a newer one.
func (n *Node) ShowPass(pass []byte) {
	n.pass.Store(&pass)
	n.hasPass()
}

func (n *Node) showPass(ctx context.Context) error {
	pass := n.pass.Load()
	if pass == nil {
		return nil
	}
	conn, err := n.Dial(ctx, Ticket{Peer: *n.options.Relay}, passService)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Reset() })()
	if _, err := conn.Write(*pass); err != nil {
		return err
	}
	// The relay ends the stream when it has taken note.
	_, err = io.Copy(io.Discard, conn)
	return err
}
