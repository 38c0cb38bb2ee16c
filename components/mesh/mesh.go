//go:build linux

// Package mesh carries pods' IPv4 packets between the nodes of a cluster, over links.
//
// The kernel routes the cluster's ranges to a tun device. A packet goes to the peer whose range holds its destination, on
// a stream that is dialled at first use and carries packets one way. A peer is known by its link key and may send only
// from its own range into this node's.
package mesh

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/components/link"
)

const (
	// Device is the name of the tun device.
	Device = "berth-mesh"
	// MTU is the device's, and so the most that a pod's interface may have.
	MTU = 1160

	service = "mesh"
)

// Options describe this node's end of the mesh.
type Options struct {
	Link link.Link
	// Range holds this node's pods. Its first address after the network's own is the node's.
	Range netip.Prefix
	// Routes lead to the device, with the node's address as their source, so that the host's processes reach Services
	// on a machine with no default route. The first is the pod range of the whole cluster.
	Routes []netip.Prefix
	Log    *slog.Logger

	// pace is shorter in tests.
	pace pace
}

// Mesh is one node's end of the mesh. It is safe for concurrent use.
type Mesh struct {
	options  Options
	device   *os.File
	listener net.Listener
	running  sync.WaitGroup
	drops    [dropReasons]atomic.Uint64
	// failure is why the mesh no longer works, or nil.
	failure atomic.Pointer[error]

	// mu orders changes of peers with new streams. Packets are routed without it.
	mu     sync.Mutex
	closed bool
	peers  atomic.Pointer[peersByRange]
}

type peersByRange = map[netip.Prefix]*peer

// Open makes the device, in the network namespace of the calling thread, and listens for peers.
func Open(options Options) (*Mesh, error) {
	if len(options.Routes) == 0 || !isRangeIn(options.Range, options.Routes[0]) {
		return nil, fmt.Errorf("open the mesh: the node's range %s must be an IPv4 network within the first of the routes %v", options.Range, options.Routes)
	}
	options.Log = cmp.Or(options.Log, slog.New(slog.DiscardHandler))
	options.pace = cmp.Or(options.pace, usualPace())
	device, err := openDevice(options.Range.Addr().Next(), options.Routes)
	if err != nil {
		return nil, err
	}
	listener, err := options.Link.Listen(service)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("listen for the mesh's peers: %w", err), device.Close())
	}
	m := &Mesh{options: options, device: device, listener: listener}
	m.peers.Store(&peersByRange{})
	m.running.Go(m.route)
	m.running.Go(m.accept)
	return m, nil
}

func isRangeIn(inner, outer netip.Prefix) bool {
	return inner.IsValid() && inner.Addr().Is4() && inner == inner.Masked() && inner.Bits() <= 30 &&
		inner.Bits() >= outer.Bits() && outer.Contains(inner.Addr())
}

// SetPeers replaces the set of peers. When it returns, one that is gone or changed has no stream left.
// Peers that are malformed, or clash with this node or an earlier peer, are named in the error, and the rest still apply.
// This node itself may be in the list.
func (m *Mesh) SetPeers(peers []Peer) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return errors.New("set the mesh's peers: it is closed")
	}
	self := Peer{Name: "this node", Ticket: m.options.Link.Ticket(), Range: m.options.Range}
	admitted, refusals := []Peer{self}, []error(nil)
	for _, p := range peers {
		if p.Ticket.Key == self.Ticket.Key && p.Range == self.Range {
			continue
		}
		if err := p.check(admitted, m.options.Routes[0]); err != nil {
			refusals = append(refusals, fmt.Errorf("refuse the mesh's peer %q: %w", p.Name, err))
			continue
		}
		admitted = append(admitted, p)
	}
	m.replacePeers(admitted[1:])
	return errors.Join(refusals...)
}

func (m *Mesh) replacePeers(wanted []Peer) {
	before, after := *m.peers.Load(), peersByRange{}
	for _, p := range wanted {
		if known := before[p.Range]; known != nil && known.Name == p.Name && known.Ticket.String() == p.Ticket.String() {
			after[p.Range] = known
		} else {
			after[p.Range] = m.startPeer(p)
		}
	}
	m.peers.Store(&after)
	for prefix, p := range before {
		if after[prefix] != p {
			p.stop()
			defer p.running.Wait()
		}
	}
}

// route hands each packet that the kernel sends to its peer's queue, and so never waits for a peer.
func (m *Mesh) route() {
	// One byte more shows a packet that would not fit.
	buffer := make([]byte, offloadSize+maxPacket+1)
	for {
		n, err := m.device.Read(buffer)
		if err != nil {
			m.fail(fmt.Errorf("read from %s: %w", Device, err))
			return
		}
		p := packet(buffer[:n])
		if !p.isIPv4() {
			m.drops[dropNoPeer].Add(1)
			continue
		}
		prefix, _ := p.destination().Prefix(m.options.Range.Bits()) // Open checked the length
		if to := (*m.peers.Load())[prefix]; to == nil {
			m.drops[dropNoPeer].Add(1)
		} else if !to.queue.add(p) {
			to.drop(dropQueueFull, 1)
		}
	}
}

func (m *Mesh) accept() {
	for {
		conn, err := m.listener.Accept()
		if err != nil {
			m.fail(fmt.Errorf("accept the mesh's peers: %w", err))
			return
		}
		if stream := conn.(*link.Conn); !m.admit(stream) {
			m.drops[dropStranger].Add(1)
			_ = stream.Reset()
		}
	}
}

func (m *Mesh) admit(stream *link.Conn) bool {
	key := stream.Peer()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range *m.peers.Load() {
		if p.Ticket.Key == key {
			p.admit(stream)
			return true
		}
	}
	return false
}

// fail keeps the first reason why the mesh stopped.
func (m *Mesh) fail(err error) {
	if m.failure.CompareAndSwap(nil, &err) {
		m.options.Log.Error("the pod network between nodes has stopped; restart the node's agent", "err", err)
	}
}

// Close ends all streams and removes the device with its routes. It leaves the link open.
func (m *Mesh) Close() error {
	m.mu.Lock()
	again := m.closed
	m.closed = true
	m.replacePeers(nil)
	m.mu.Unlock()
	if again {
		return nil
	}
	m.failure.Store(new(errors.New("the mesh is closed")))
	defer m.running.Wait()
	return errors.Join(m.listener.Close(), m.device.Close())
}

// Peer is another node of the cluster.
type Peer struct {
	Name   string
	Ticket link.Ticket
	// Range holds its pods. All nodes' ranges are of one size.
	Range netip.Prefix
}

// check says why p cannot join others, of which the first is this node.
func (p Peer) check(others []Peer, pods netip.Prefix) error {
	switch size := others[0].Range.Bits(); {
	case p.Name == "":
		return fmt.Errorf("the one with range %s has no name", p.Range)
	case p.Ticket.Key == link.Key{}:
		return errors.New("its ticket has no key")
	case !isRangeIn(p.Range, pods) || p.Range.Bits() != size:
		return fmt.Errorf("its range %s is not a /%d within %s", p.Range, size, pods)
	}
	clashes := func(o Peer) bool { return o.Name == p.Name || o.Ticket.Key == p.Ticket.Key || o.Range == p.Range }
	if i := slices.IndexFunc(others, clashes); i >= 0 {
		return fmt.Errorf("it shares its name, its key or its range %s with %s", p.Range, others[i].Name)
	}
	return nil
}
