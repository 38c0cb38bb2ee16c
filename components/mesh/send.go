//go:build linux

package mesh

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// send empties the peer's queue until the peer is stopped.
func (p *peer) send() {
	pace := p.mesh.options.pace
	for delays := (retry.Policy{First: pace.firstPause, Max: pace.longestPause}).Backoff(); ; {
		select {
		case <-p.ctx.Done():
			return
		case <-p.queue.filled:
			channel.Notify(p.queue.filled)
		}
		forget(p.heard)
		stream, err := p.dial(p.ctx, false)
		if err == nil {
			delays.Reset()
		}
		for stream != nil {
			p.setOutbound(stream, nil)
			stream, err = p.carry(stream)
		}
		if p.ctx.Err() != nil {
			return
		}
		if p.setOutbound(nil, err); err == nil {
			continue
		}
		_, stale := p.queue.take(nil)
		p.drop(dropUnreachable, stale)
		select {
		case <-p.ctx.Done():
		case <-p.heard:
		case <-time.After(delays.NextBackOff()):
		}
	}
}

func (p *peer) setOutbound(stream *link.Conn, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if log := p.mesh.options.Log; stream != nil {
		log.Info("the pod network is connected to another node", "peer", p.Name, "path", pathOf(stream))
	} else if err != nil && p.lastError == nil {
		log.Warn("the pod network cannot reach another node; retrying", "peer", p.Name, "err", err)
	}
	p.outbound, p.lastError = stream, err
}

// dial returns a stream that the peer has admitted.
func (p *peer) dial(ctx context.Context, onlyDirect bool) (*link.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, p.mesh.options.pace.dial)
	defer cancel()
	stream, err := p.mesh.options.Link.Dial(ctx, p.Ticket, service)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = stream.Reset() })()
	if onlyDirect && stream.Relayed() {
		err = errors.New("there is no direct connection")
	} else if err = p.awaitBeat(stream); err == nil {
		return stream, nil
	}
	_ = stream.Reset()
	return nil, fmt.Errorf("the other node did not accept the connection; it may not know this node yet: %w", err)
}

func (p *peer) awaitBeat(stream *link.Conn) error {
	silence := p.mesh.options.pace.silence
	_ = stream.SetReadDeadline(time.Now().Add(silence)) // the read tells if the stream is broken
	_, err := io.ReadFull(stream, make([]byte, 1))
	if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() {
		// Or the link would put the next stream on the same dead connection.
		_ = stream.Conn().Close()
		return fmt.Errorf("no answer for %s", silence)
	}
	return err
}

// carry writes to a stream and ends it when it fails, is idle, or can be replaced by the direct one that it returns.
func (p *peer) carry(stream *link.Conn) (direct *link.Conn, err error) {
	ctx, end := context.WithCancelCause(p.ctx)
	defer end(nil)
	// This also frees a write that is stuck.
	keep := context.AfterFunc(ctx, func() { _ = stream.Reset() })
	p.running.Go(func() {
		for ctx.Err() == nil {
			if err := p.awaitBeat(stream); err != nil {
				end(fmt.Errorf("lost the connection: %w", err))
			}
		}
	})
	better := make(chan *link.Conn)
	if stream.Relayed() {
		p.running.Go(func() { p.seekDirect(ctx, better) })
	}
	if direct = p.write(ctx, end, stream, better); direct == nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	// Unlike a reset, this lets what was written arrive.
	keep()
	_ = stream.Close()
	return direct, nil
}

func (p *peer) write(ctx context.Context, fail func(error), stream *link.Conn, better <-chan *link.Conn) (direct *link.Conn) {
	var frames []byte
	for tick, used := time.Tick(p.mesh.options.pace.idle), false; ; {
		select {
		case <-ctx.Done():
			return nil
		case direct = <-better:
			return direct
		case <-tick:
			if !used {
				return nil
			}
			used = false
		case <-p.queue.filled:
			var packets uint64
			frames, packets = p.queue.take(frames)
			if _, err := stream.Write(frames); err != nil {
				p.drop(dropUnreachable, packets)
				fail(fmt.Errorf("lost the connection: %w", err))
				return nil
			}
			p.sent.add(packets, uint64(len(frames))-packets*(lengthSize+offloadSize))
			used = true
		}
	}
}

// seekDirect asks the link for new streams, since one that is open never changes its path. That sends next to nothing.
func (p *peer) seekDirect(ctx context.Context, found chan<- *link.Conn) {
	for range sleep.Ticks(ctx, p.mesh.options.pace.beat) {
		if stream, err := p.dial(ctx, true); err == nil {
			select {
			case found <- stream:
			case <-ctx.Done():
				_ = stream.Reset()
			}
			return
		}
	}
}

// maxQueued is how many bytes may wait for one peer, beside those being written.
const maxQueued = 1 << 20

// A queue gathers frames while the last batch is written, so that a busy stream gets few and large writes.
type queue struct {
	// filled has a token whenever there are frames.
	filled chan struct{}

	mu      sync.Mutex
	frames  []byte
	packets uint64
}

// add returns false if there is no room.
func (q *queue) add(p packet) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.frames)+lengthSize+len(p) > maxQueued {
		return false
	}
	q.frames = appendFrame(q.frames, p)
	q.packets++
	channel.Notify(q.filled)
	return true
}

// take empties the queue, which goes on in the memory of spare.
func (q *queue) take(spare []byte) (frames []byte, packets uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	frames, packets = q.frames, q.packets
	q.frames, q.packets = spare[:0], 0
	forget(q.filled)
	return frames, packets
}

func forget(c <-chan struct{}) {
	select {
	case <-c:
	default:
	}
}
