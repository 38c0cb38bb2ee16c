package link

import (
	"crypto/ed25519"
	"encoding/base32"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/mr-tron/base58"
)

const (
	ticketPrefix  = "berth"
	ticketVersion = 1
	// maxAddrs is how many addresses a ticket holds for one peer.
	maxAddrs  = 8
	maxTicket = 1024
)

func alphabet() *base32.Encoding {
	return base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)
}

// Key is a node's ed25519 public key, which is its identity.
type Key [ed25519.PublicKeySize]byte

// String returns 52 lowercase letters and digits.
func (k Key) String() string { return alphabet().EncodeToString(k[:]) }

// DID returns the key as a did:key.
func (k Key) DID() string { return "did:key:z" + base58.Encode(append([]byte{0xed, 0x01}, k[:]...)) }

// ParseKey reads what String wrote, in either case.
func ParseKey(text string) (Key, error) {
	raw, err := alphabet().DecodeString(strings.ToLower(strings.TrimSpace(text)))
	if err != nil || len(raw) != len(Key{}) {
		return Key{}, fmt.Errorf("%.60q is not a link key: copy the 52 letters and digits that `berth link show` prints", text)
	}
	return Key(raw), nil
}

// Peer is a node with the addresses that it listens on, each by both TCP and QUIC.
type Peer struct {
	Key   Key
	Addrs []netip.AddrPort
}

// Ticket is all that is needed to dial a node. It holds no secret.
type Ticket struct {
	Peer
	// Relay, if not nil, passes connections on to the node.
	Relay *Peer
}

// String returns the ticket in lowercase letters and digits. It keeps the first eight addresses of a peer.
func (t Ticket) String() string {
	raw := appendPeer([]byte{ticketVersion}, t.Peer)
	if t.Relay != nil {
		raw = appendPeer(raw, *t.Relay)
	}
	return ticketPrefix + alphabet().EncodeToString(raw)
}

func appendPeer(raw []byte, peer Peer) []byte {
	addrs := peer.Addrs[:min(len(peer.Addrs), maxAddrs)]
	raw = append(append(raw, peer.Key[:]...), byte(len(addrs)))
	for _, addr := range addrs {
		packed, _ := netip.AddrPortFrom(addr.Addr().WithZone(""), addr.Port()).MarshalBinary() // it never fails
		raw = append(append(raw, byte(len(packed))), packed...)
	}
	return raw
}

var errDamaged = errors.New("the link ticket is cut short or damaged: copy all of it")

// ParseTicket reads what String wrote, in either case.
func ParseTicket(text string) (Ticket, error) {
	if len(text) > maxTicket {
		return Ticket{}, fmt.Errorf("a link ticket has at most %d characters, not %d", maxTicket, len(text))
	}
	body, ok := strings.CutPrefix(strings.ToLower(strings.TrimSpace(text)), ticketPrefix)
	if !ok {
		return Ticket{}, fmt.Errorf("%.24q is not a link ticket, which starts with %q", text, ticketPrefix)
	}
	raw, err := alphabet().DecodeString(body)
	if err != nil || len(raw) == 0 {
		return Ticket{}, errDamaged
	}
	if raw[0] != ticketVersion {
		return Ticket{}, fmt.Errorf("the link ticket has format %d and this Berth knows format %d: use the Berth that wrote it", raw[0], ticketVersion)
	}
	var ticket Ticket
	if ticket.Peer, raw, ok = cutPeer(raw[1:]); ok && len(raw) > 0 {
		ticket.Relay = new(Peer)
		*ticket.Relay, raw, ok = cutPeer(raw)
	}
	if !ok || len(raw) > 0 {
		return Ticket{}, errDamaged
	}
	return ticket, nil
}

func cutPeer(raw []byte) (peer Peer, rest []byte, ok bool) {
	const size = len(Key{})
	if len(raw) <= size || raw[size] > maxAddrs {
		return Peer{}, nil, false
	}
	peer.Key, rest = Key(raw), raw[size+1:]
	for range raw[size] {
		if len(rest) == 0 || len(rest) <= int(rest[0]) {
			return Peer{}, nil, false
		}
		var addr netip.AddrPort
		end := 1 + int(rest[0])
		if addr.UnmarshalBinary(rest[1:end]) != nil || !addr.IsValid() || addr.Addr().Zone() != "" {
			return Peer{}, nil, false
		}
		peer.Addrs, rest = append(peer.Addrs, addr), rest[end:]
	}
	return peer, rest, true
}

// MarshalText implements encoding.TextMarshaler.
func (t Ticket) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (t *Ticket) UnmarshalText(text []byte) (err error) {
	*t, err = ParseTicket(string(text))
	return err
}
