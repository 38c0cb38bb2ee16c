// Package iroh reaches peers on n0's iroh network, and listens there. It does so through n0's program dumbpipe, as the
// market's other implementations do.
//
// Every dumbpipe runs confined, in a namespace that reaches only the public internet, because a ticket is a stranger's
// text and the peer behind it can name more addresses once it is connected.
package iroh

import (
	"bytes"
	"crypto/ed25519"
	"encoding/base32"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"net/url"
	"strings"
)

// Scheme is that of an origin which is reached by iroh. Its host is a ticket.
const Scheme = "iroh"

const (
	ticketPrefix = "endpoint"
	maxTicket    = 2048
)

// A ticket is in the postcard encoding, where these numbers tell the variants apart.
const (
	tagTicket = 0

	tagRelay = 0
	tagIP    = 1

	tagIPv4 = 0
	tagIPv6 = 1
)

func alphabet() *base32.Encoding {
	return base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)
}

// Key is an endpoint's ed25519 public key, which is its identity.
type Key [ed25519.PublicKeySize]byte

// Ticket is all that is needed to dial an endpoint. It holds no secret. With the key alone, dumbpipe asks n0's DNS for the rest.
type Ticket struct {
	Key Key
	// Relays are http or https URLs.
	Relays []string
	Addrs  []netip.AddrPort
}

// String returns the ticket as dumbpipe prints it. It starts with a letter, so no program takes it for a flag.
func (t Ticket) String() string {
	raw := binary.AppendUvarint(append([]byte{tagTicket}, t.Key[:]...), uint64(len(t.Relays)+len(t.Addrs)))
	for _, relay := range t.Relays {
		raw = append(binary.AppendUvarint(append(raw, tagRelay), uint64(len(relay))), relay...)
	}
	for _, addr := range t.Addrs {
		family := byte(tagIPv4)
		if addr.Addr().Is6() {
			family = tagIPv6
		}
		raw = binary.AppendUvarint(append(append(raw, tagIP, family), addr.Addr().AsSlice()...), uint64(addr.Port()))
	}
	return ticketPrefix + alphabet().EncodeToString(raw)
}

// Origin returns the ticket in the form that an HTTP client with a Transport takes.
func (t Ticket) Origin() string { return Scheme + "://" + t.String() }

// route says how the endpoint is dialled, for an error.
func (t Ticket) route() string {
	switch {
	case len(t.Relays) > 0:
		return fmt.Sprintf("through its relay %.200q", t.Relays[0])
	case len(t.Addrs) > 0:
		return fmt.Sprint("at ", t.Addrs[0])
	}
	return "by its key, since its ticket has no relay and no public address"
}

// ParseTicket reads a ticket in either case, or an origin. It leaves out addresses of kinds that it does not know.
func ParseTicket(text string) (Ticket, error) {
	if len(text) > maxTicket {
		return Ticket{}, fmt.Errorf("an iroh ticket has at most %d characters, not %d", maxTicket, len(text))
	}
	body, ok := strings.CutPrefix(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), Scheme+"://"), ticketPrefix)
	if !ok {
		return Ticket{}, fmt.Errorf("%.24q is not an iroh ticket, which starts with %q", text, ticketPrefix)
	}
	raw, err := alphabet().DecodeString(body)
	if err != nil {
		return Ticket{}, fmt.Errorf("the iroh ticket is damaged: %w", err)
	}
	var t Ticket
	if err := t.decode(bytes.NewBuffer(raw)); err != nil {
		return Ticket{}, fmt.Errorf("the iroh ticket is cut short or damaged: %w", err)
	}
	return t, nil
}

func (t *Ticket) decode(raw *bytes.Buffer) error {
	if tag, err := raw.ReadByte(); err != nil || tag != tagTicket {
		return errors.New("its format is not that of iroh 1")
	}
	if _, err := io.ReadFull(raw, t.Key[:]); err != nil {
		return err
	}
	count, err := binary.ReadUvarint(raw)
	for ; err == nil && count > 0; count-- {
		var tag byte
		switch tag, err = raw.ReadByte(); {
		case err != nil:
		case tag == tagRelay:
			err = t.decodeRelay(raw)
		case tag == tagIP:
			err = t.decodeAddr(raw)
		default:
			// Addresses are sorted by kind, so none that we know follows.
			return nil
		}
	}
	return err
}

func (t *Ticket) decodeRelay(raw *bytes.Buffer) error {
	size, err := binary.ReadUvarint(raw)
	if err != nil || size > uint64(raw.Len()) {
		return io.ErrUnexpectedEOF
	}
	relay := string(raw.Next(int(size)))
	if u, err := url.Parse(relay); err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "" {
		return fmt.Errorf("its relay %.80q is not an http or https URL", relay)
	}
	t.Relays = append(t.Relays, relay)
	return nil
}

func (t *Ticket) decodeAddr(raw *bytes.Buffer) error {
	family, err := raw.ReadByte()
	size := map[byte]int{tagIPv4: 4, tagIPv6: 16}[family]
	if err != nil || size == 0 || size > raw.Len() {
		return errors.New("an address is neither IPv4 nor IPv6")
	}
	address, _ := netip.AddrFromSlice(raw.Next(size))
	port, err := binary.ReadUvarint(raw)
	if err != nil || port > math.MaxUint16 {
		return errors.New("an address has no port")
	}
	t.Addrs = append(t.Addrs, netip.AddrPortFrom(address, uint16(port)))
	return nil
}
