package volume

import (
	"errors"
	"net"
	"sync"
	"time"
)

const (
	// maxUnflushed is how much the client keeps for the server. Writers wait beyond it.
	maxUnflushed = 32 << 20
	// The client flushes by itself after flushAfter bytes or flushDelay, so that it can forget them.
	flushAfter = 4 << 20
	flushDelay = time.Second
	// minCost is what a small write or a discard counts as.
	minCost = 4 << 10
)

var errUnasked = errors.New("the appliance answered a request that was not made")

type request struct {
	Header
	// encoded has the header and a write's data.
	encoded []byte
	// into gets a read's data.
	into     []byte
	answered bool
}

func (r *request) cost() int {
	if r.Op == Write || r.Op == Discard {
		return max(len(r.encoded), minCost)
	}
	return 0
}

// A queue holds each request until the server has answered it, or for a write until a flush has covered it. A new connection
// gets them all again in order. So a server that lost its cache in a power cut cannot answer a flush without those writes.
type queue struct {
	mu sync.Mutex
	// progress is signalled by each answer, and work by each new request. Both are by a failure.
	progress, work sync.Cond
	// requests have consecutive IDs from first on. The present connection has been given those before sent.
	requests    []*request
	first, sent uint64
	// unflushed is the cost of the requests, and sinceFlush that of those after the last flush among them.
	unflushed, sinceFlush int
	// lastFlush is the newest flush, or nil.
	lastFlush *request
	size      int64
	// broken is true between the end of a connection and the next one. failure is permanent.
	broken  bool
	failure error
}

func newQueue(size int64) *queue {
	q := &queue{size: size}
	q.progress.L, q.work.L = &q.mu, &q.mu
	return q
}

// push needs the lock.
func (q *queue) push(h Header, data []byte) *request {
	h.ID = q.first + uint64(len(q.requests))
	r := &request{Header: h, encoded: append(h.Append(make([]byte, 0, HeaderSize+len(data))), data...)}
	q.requests = append(q.requests, r)
	if h.Op == Flush || h.Op == Detach {
		q.lastFlush, q.sinceFlush = r, 0
	}
	q.work.Signal()
	return r
}

// await needs the lock.
func (q *queue) await(r *request) error {
	for !r.answered && q.failure == nil {
		q.progress.Wait()
	}
	if r.answered {
		return nil
	}
	return q.failure
}

// change queues a write or a discard, and does not wait for the server unless the queue is full.
func (q *queue) change(h Header, data []byte) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.unflushed >= maxUnflushed && q.failure == nil {
		q.progress.Wait()
	}
	if err := errors.Join(q.failure, h.Check(q.size)); err != nil {
		return err
	}
	if q.sinceFlush == 0 {
		after := q.lastFlush
		time.AfterFunc(flushDelay, func() { q.flushUnlessFlushedSince(after) })
	}
	cost := q.push(h, data).cost()
	q.unflushed += cost
	if q.sinceFlush += cost; q.sinceFlush >= flushAfter {
		q.push(Header{Op: Flush}, nil)
	}
	return nil
}

func (q *queue) flushUnlessFlushedSince(last *request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.lastFlush == last && q.failure == nil {
		q.push(Header{Op: Flush}, nil)
	}
}

// flush waits until each change so far is on the server's disk. That takes no round trip if they are already.
func (q *queue) flush() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.sinceFlush > 0 && q.failure == nil {
		q.push(Header{Op: Flush}, nil)
	}
	if q.lastFlush == nil || q.failure != nil {
		return q.failure
	}
	return q.await(q.lastFlush)
}

// call queues a request, waits for its answer, and returns the volume's size.
func (q *queue) call(h Header, into []byte) (size int64, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := errors.Join(q.failure, h.Check(q.size)); err != nil {
		return 0, err
	}
	r := q.push(h, nil)
	r.into = into
	err = q.await(r)
	return q.size, err
}

// unsent waits for requests that the present connection has not had, and returns nil once that is broken.
func (q *queue) unsent() (batch net.Buffers) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.broken {
		for _, r := range q.requests[max(q.sent, q.first)-q.first:] {
			if !r.answered {
				batch = append(batch, r.encoded)
			}
		}
		if q.sent = q.first + uint64(len(q.requests)); batch != nil {
			return batch
		}
		q.work.Wait()
	}
	return nil
}

// answered returns the request that an answer is for.
func (q *queue) answered(answer Header) (*request, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if answer.ID < q.first || answer.ID >= q.sent {
		return nil, errUnasked
	}
	r := q.requests[answer.ID-q.first]
	if r.answered || r.Op != answer.Op || r.cost() > 0 || r.Length != answer.Length {
		return nil, errUnasked
	}
	return r, nil
}

// settle ends the wait for a request. A flush settles all before it but the reads, which have their own answers.
func (q *queue) settle(r *request, answer Header) {
	q.mu.Lock()
	defer q.mu.Unlock()
	r.answered = true
	if r.Op != Read {
		q.size = max(q.size, answer.Offset)
		for _, earlier := range q.requests[:r.ID-q.first] {
			if !earlier.answered && earlier.Op != Read {
				earlier.answered = true
				q.unflushed -= earlier.cost()
			}
		}
	}
	for len(q.requests) > 0 && q.requests[0].answered {
		q.requests[0], q.requests, q.first = nil, q.requests[1:], q.first+1
	}
	q.progress.Broadcast()
}

// setBroken notes the end of a connection, or the start of the next.
func (q *queue) setBroken(broken bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.broken, q.sent = broken, q.first
	q.work.Signal()
}

func (q *queue) fail(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.failure, q.requests = err, nil
	q.progress.Broadcast()
}

func (q *queue) state() (size int64, writes bool, failure error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.size, q.unflushed > 0, q.failure
}
