package link

import (
	"crypto/ed25519"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"
	circuit "github.com/libp2p/go-libp2p/p2p/protocol/circuitv2/relay"
	"github.com/multiformats/go-multiaddr"
)

const (
	// maxPlaces is how many nodes a relay serves at once, and maxCircuits how many connections each of them takes.
	maxPlaces   = 1024
	maxCircuits = 64
	// placeLifetime is how long a place lasts unless it is renewed.
	placeLifetime = 10 * time.Minute
	// passService is where a guest shows its pass.
	passService = "pass"
	passSize    = len(Key{}) + 8 + ed25519.SignatureSize
)

// A sponsorship is a node's word that a guest is its own, until a time.
type sponsorship struct {
	sponsor Key
	until   time.Time
}

// passText is what a sponsor signs. terms are its key and the pass's end.
func passText(terms []byte, guest Key) []byte {
	return slices.Concat([]byte("berth link pass 1\x00"), terms, guest[:])
}

func signPass(sponsor ed25519.PrivateKey, guest Key, until time.Time) []byte {
	key := keyOf(sponsor)
	terms := binary.BigEndian.AppendUint64(key[:], uint64(until.Unix()))
	return append(terms, ed25519.Sign(sponsor, passText(terms, guest))...)
}

// Pass returns what another node shows to get a place at this node's relay, or at this node if it has none.
// It is good for that key alone, until a time.
func (n *Node) Pass(holder Key, until time.Time) []byte {
	return signPass(n.options.Key, holder, until)
}

func readPass(pass [passSize]byte, guest Key) (sponsorship, bool) {
	terms, signature := pass[:passSize-ed25519.SignatureSize], pass[passSize-ed25519.SignatureSize:]
	word := sponsorship{sponsor: Key(terms), until: time.Unix(int64(binary.BigEndian.Uint64(terms[len(Key{}):])), 0)}
	return word, ed25519.Verify(word.sponsor[:], passText(terms, guest), signature)
}

// A relay passes connections from anyone on to the nodes that it knows, without a limit on their time or bytes.
type relay struct {
	node    *Node
	service *circuit.Relay

	mu     sync.Mutex
	guests map[Key]sponsorship
}

func serveRelay(n *Node) (r *relay, err error) {
	r = &relay{node: n, guests: map[Key]sponsorship{}}
	// All guests of one bidder come from one address.
	r.service, err = circuit.New(n.host, circuit.WithACL(r), circuit.WithResources(circuit.Resources{
		ReservationTTL: placeLifetime, MaxCircuits: maxCircuits, BufferSize: 64 << 10,
		MaxReservations: maxPlaces, MaxReservationsPerIP: maxPlaces, MaxReservationsPerASN: maxPlaces,
	}))
	if err != nil {
		return nil, fmt.Errorf("start the link's relay: %w", err)
	}
	n.host.SetStreamHandler(protocolOf(passService), func(s stream) { r.admit(&Conn{s}) })
	return r, nil
}

// admit reads a guest's pass. The guest learns the verdict when it asks for a place.
func (r *relay) admit(conn *Conn) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(attemptTimeout))
	var pass [passSize]byte
	if _, err := io.ReadFull(conn, pass[:]); err != nil {
		return
	}
	word, signed := readPass(pass, conn.Peer())
	if !signed || !r.honours(word) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.guests, func(guest Key, _ sponsorship) bool { return !r.node.Connected(guest) })
	r.guests[conn.Peer()] = word
}

func (r *relay) honours(word sponsorship) bool {
	return time.Now().Before(word.until) && (word.sponsor == keyOf(r.node.options.Key) || r.node.options.Serves(word.sponsor))
}

// knows is asked for each new connection too, so that a peer which is struck off is not reached again.
func (r *relay) knows(id peer.ID) bool {
	key, _ := keyOfID(id)
	r.mu.Lock()
	word, isGuest := r.guests[key]
	r.mu.Unlock()
	return isGuest && r.honours(word) || r.node.options.Serves(key)
}

func (r *relay) AllowReserve(id peer.ID, _ multiaddr.Multiaddr) bool { return r.knows(id) }

func (r *relay) AllowConnect(_ peer.ID, _ multiaddr.Multiaddr, to peer.ID) bool { return r.knows(to) }
