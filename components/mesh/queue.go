//go:build linux

package mesh

import (
	"sync"

	"github.com/berth/berth/internal/channel"
)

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
