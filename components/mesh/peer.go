//go:build linux

package mesh

import (
	"bufio"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/channel"
)

// maxInbound is how many streams a peer may send on. It needs a second while it changes its path.
const maxInbound = 4

// pace holds the mesh's intervals.
type pace struct {
	// The receiver of a stream writes a byte back at once and after each beat. The sender gives up after silence.
	beat, silence time.Duration
	// A stream that has carried nothing for idle is closed.
	idle                     time.Duration
	dial                     time.Duration
	firstPause, longestPause time.Duration
}

func usualPace() pace {
	return pace{
		beat: 3 * time.Second, silence: 15 * time.Second, idle: 5 * time.Minute,
		dial: 30 * time.Second, firstPause: time.Second, longestPause: 30 * time.Second,
	}
}

// A peer is the traffic with one other node.
type peer struct {
	Peer
	mesh    *Mesh
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	queue   queue
	// heard has a token when the peer has opened a stream, which makes it worth dialling again.
	heard chan struct{}

	sent, received traffic
	dropped        atomic.Uint64

	mu        sync.Mutex
	outbound  *link.Conn
	inbound   []*link.Conn // oldest first
	lastError error
}

type traffic struct{ packets, bytes atomic.Uint64 }

func (t *traffic) add(packets, bytes uint64) {
	t.packets.Add(packets)
	t.bytes.Add(bytes)
}

func (m *Mesh) startPeer(described Peer) *peer {
	p := &peer{Peer: described, mesh: m, queue: queue{filled: make(chan struct{}, 1)}, heard: make(chan struct{}, 1)}
	p.ctx, p.stop = context.WithCancel(context.Background())
	p.running.Go(p.send)
	return p
}

func (p *peer) drop(reason dropReason, packets uint64) {
	p.dropped.Add(packets)
	p.mesh.drops[reason].Add(packets)
}

// admit takes packets from a stream that the peer opened.
func (p *peer) admit(stream *link.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.inbound) == maxInbound {
		_ = p.inbound[0].Reset()
		p.inbound = p.inbound[1:]
	}
	p.inbound = append(p.inbound, stream)
	channel.Notify(p.heard)
	ctx, end := context.WithCancel(p.ctx)
	context.AfterFunc(ctx, func() { _ = stream.Reset() })
	p.running.Go(func() { p.beat(ctx, stream) })
	p.running.Go(func() {
		defer end()
		p.receive(stream)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.inbound = slices.DeleteFunc(p.inbound, func(s *link.Conn) bool { return s == stream })
	})
}

func (p *peer) beat(ctx context.Context, stream *link.Conn) {
	for tick := time.Tick(p.mesh.options.pace.beat); ; {
		if _, err := stream.Write([]byte{0}); err != nil {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}

// receive returns when the stream ends. It is for the sender to report why, and to dial again.
func (p *peer) receive(stream *link.Conn) {
	frames := bufio.NewReaderSize(stream, 2*maxFrame)
	for {
		next, err := readFrame(frames)
		if err != nil {
			return
		}
		if reason, refused := next.refusal(p.Range, p.mesh.options.Range); refused {
			p.drop(reason, 1)
		} else if _, err := p.mesh.device.Write(next); err != nil {
			p.drop(dropKernel, 1)
		} else {
			p.received.add(1, uint64(len(next.ip())))
		}
	}
}
