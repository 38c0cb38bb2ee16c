package link

import (
	"context"
	"time"

	"github.com/libp2p/go-libp2p/core/network"
	"github.com/mr-tron/base58"
)

// Pass returns what another node shows to get a place at this node's relay, or at this node if it has none.
// It is good for that key alone, until a time.
func (n *Node) Pass(holder Key, until time.Time) []byte {
	return signPass(n.options.Key, holder, until)
}

// ShowPass gives a node its pass, or a newer one.
func (n *Node) ShowPass(pass []byte) {
	n.pass.Store(&pass)
	n.hasPass()
}

// Connected reports whether there is a connection with a node. A Dial to it then needs no address.
func (n *Node) Connected(key Key) bool {
	return n.host.Network().Connectedness(key.id()) == network.Connected
}

// Keep spares the connections with a node when strangers crowd this one, until Hangup.
func (n *Node) Keep(key Key) { n.host.ConnManager().Protect(key.id(), "kept") }

// Hangup ends every connection with a node, and so all its streams.
func (n *Node) Hangup(key Key) {
	n.host.ConnManager().Unprotect(key.id(), "kept")
	_ = n.host.Network().ClosePeer(key.id()) // they are gone either way
}

// DID returns the key as a did:key.
func (k Key) DID() string { return "did:key:z" + base58.Encode(append([]byte{0xed, 0x01}, k[:]...)) }

// FromGuest returns a ticket as a guest must dial it. If the guest's own bidder is the ticket's node or its relay,
// the fence leaves only one way there. file is the guest's GrantFile.
func FromGuest(ctx context.Context, file []byte, ticket Ticket) (Ticket, error) {
	g, err := readGrant(file)
	if err != nil {
		return ticket, err
	}
	relay, err := g.relay(ctx)
	switch {
	case err != nil || g.Port == 0:
	case relay.Key == ticket.Key:
		ticket.Peer = relay
	case ticket.Relay != nil && relay.Key == ticket.Relay.Key:
		ticket.Relay = &relay
	}
	return ticket, err
}
