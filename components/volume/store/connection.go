//go:build linux

package store

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/volume"
	"github.com/berth/berth/internal/channel"
)

const (
	// minCost is what a small request counts as against the rate.
	minCost = 4 << 10
	// roomInterval is how many bytes are written between two looks at the free space.
	roomInterval = 256 << 10
	// maxUnflushed keeps a node that never flushes from filling the host's page cache, which would delay everyone's fsync.
	maxUnflushed = 64 << 20
)

// A connection performs one node's requests on one volume, in order. Only flushes run beside the others.
type connection struct {
	server  *Server
	access  *Access
	conn    net.Conn
	disk    *os.File
	name    string
	node    string
	session string
	size    atomic.Int64

	ctx  context.Context
	stop context.CancelFunc
	done chan struct{}

	// writtenAt is in Unix nanoseconds. diskError is nil again once a flush has worked.
	writtenAt atomic.Int64
	diskError atomic.Pointer[error]

	// sending keeps answers whole. syncing guards syncError, which lasts, since Linux reports a failed write only once.
	sending, syncing sync.Mutex
	syncError        error
}

func newConnection(s *Server, conn net.Conn, disk *os.File, r record) *connection {
	c := &connection{server: s, access: s.access, conn: conn, disk: disk, name: r.Name, node: r.Node, session: r.Session, done: make(chan struct{})}
	c.size.Store(r.Size)
	c.ctx, c.stop = context.WithCancel(context.Background())
	return c
}

func (c *connection) state() (connected bool, writtenAt time.Time, stalled error) {
	if failure := c.diskError.Load(); failure != nil {
		stalled = *failure
	}
	return c.ctx.Err() == nil, time.Unix(0, c.writtenAt.Load()), stalled
}

// serve returns when the connection has ended. After any failure the node connects again, and sends all that is not flushed.
func (c *connection) serve(in *bufio.Reader, welcome volume.Welcome) {
	defer close(c.done)
	defer c.disk.Close()
	_ = c.conn.SetDeadline(time.Time{}) // the first read fails too
	context.AfterFunc(c.ctx, func() { _ = c.conn.SetDeadline(time.Now()) })
	flushes := &flusher{wake: make(chan struct{}, 1)}
	var flushing sync.WaitGroup
	flushing.Go(func() { c.answerFlushes(flushes) })
	defer flushing.Wait()
	defer c.stop()

	// The node takes whatever it reads as durable, so an earlier session's last writes must be.
	if c.charge(helloCost) != nil || c.sync() != nil || json.NewEncoder(c.conn).Encode(welcome) != nil {
		return
	}
	for w := (worker{connection: c, in: in, flushes: flushes, unchecked: roomInterval}); ; {
		h, err := volume.ReadHeader(in)
		if err != nil {
			return
		}
		if err := h.Check(c.size.Load()); err != nil {
			c.access.Log.Warn("ending a node's connection to a volume", "volume", c.name, "node", c.node, "err", err)
			return
		}
		if w.perform(h) != nil || h.Op == volume.Detach {
			return
		}
	}
}

// charge waits for the cluster's rate.
func (c *connection) charge(bytes uint32) error {
	return c.server.limiter.WaitN(c.ctx, max(int(bytes), minCost))
}

// checkHeld comes right before each use of the disk and each promise about it.
func (c *connection) checkHeld() error {
	if c.ctx.Err() != nil || !c.access.Held() {
		return errNotServing
	}
	return nil
}

// noteDisk passes on the result of an operation on the disk, and remembers a failure for the status.
func (c *connection) noteDisk(err error) error {
	if err == nil {
		return nil
	}
	if failed, ok := errors.AsType[*os.PathError](err); ok {
		err = failed.Err // a tenant sees the status, and has no use for the path
	}
	err = fmt.Errorf("the appliance's disk fails: %w", err)
	if c.diskError.Swap(&err) == nil {
		c.access.Log.Error("a volume's I/O waits", "volume", c.name, "err", err)
	}
	return err
}

func (c *connection) sync() error {
	c.syncing.Lock()
	defer c.syncing.Unlock()
	if c.syncError == nil {
		c.syncError = c.noteDisk(unix.Fdatasync(int(c.disk.Fd())))
	}
	return errors.Join(c.syncError, c.checkHeld())
}

func (c *connection) send(answer []byte) error {
	c.sending.Lock()
	defer c.sending.Unlock()
	_, err := c.conn.Write(answer)
	return err
}

// A flusher has the ID of the newest flush. Its answer covers those before it.
type flusher struct {
	newest atomic.Uint64
	wake   chan struct{}
}

func (c *connection) answerFlushes(f *flusher) {
	defer c.stop()
	for last := (volume.Header{}); ; {
		select {
		case <-c.ctx.Done():
			return
		case <-f.wake:
		}
		id := f.newest.Load()
		if last.Op != 0 && id == last.ID {
			continue
		}
		if c.sync() != nil {
			return
		}
		c.diskError.Store(nil)
		if last = (volume.Header{Op: volume.Flush, ID: id, Offset: c.size.Load()}); c.send(last.Append(nil)) != nil {
			return
		}
	}
}

// A worker is the part of a connection that reads requests.
type worker struct {
	*connection
	in      io.Reader
	flushes *flusher
	buffer  []byte
	// unchecked and unflushed count the bytes written since the last look at the free space, and since the last flush.
	unchecked, unflushed int
}

func (w *worker) perform(h volume.Header) error {
	switch h.Op {
	case volume.Read:
		return w.read(h)
	case volume.Write:
		return w.write(h)
	case volume.Discard:
		return w.modify(h, 0, func() error { return punchHole(w.disk, h.Offset, int64(h.Length)) })
	case volume.Flush:
		w.unflushed = 0
		w.flushes.newest.Store(h.ID)
		channel.Notify(w.flushes.wake)
		return w.charge(0)
	default:
		return w.detach(h)
	}
}

// space returns a buffer that is valid until the next request.
func (w *worker) space(length int) []byte {
	if len(w.buffer) < length {
		w.buffer = make([]byte, length)
	}
	return w.buffer[:length]
}

func (w *worker) read(h volume.Header) error {
	if err := errors.Join(w.charge(h.Length), w.checkHeld()); err != nil {
		return err
	}
	answer := w.space(volume.HeaderSize + int(h.Length))
	h.Append(answer[:0])
	if _, err := w.disk.ReadAt(answer[volume.HeaderSize:], h.Offset); err != nil {
		return w.noteDisk(err)
	}
	return w.send(answer)
}

func (w *worker) write(h volume.Header) error {
	data := w.space(int(h.Length))
	if _, err := io.ReadFull(w.in, data); err != nil {
		return err
	}
	// Waiting for room here would leave the stream unread, and in the end stall the node's whole link.
	cost := max(len(data), minCost)
	if w.unchecked += cost; w.unchecked >= roomInterval {
		if err := w.server.Store.CheckRoom(); err != nil {
			return err
		}
		w.unchecked = 0
	}
	err := w.modify(h, h.Length, func() error {
		_, err := w.disk.WriteAt(data, h.Offset)
		return err
	})
	if w.unflushed += cost; err == nil && w.unflushed >= maxUnflushed {
		w.unflushed, err = 0, w.sync()
	}
	return err
}

func (w *worker) modify(h volume.Header, cost uint32, change func() error) error {
	if err := w.charge(cost); err != nil || h.Length == 0 {
		return err
	}
	return w.server.Store.snapshots.modify(w.name, h.Offset, int64(h.Length), func() error {
		if err := w.checkHeld(); err != nil {
			return err
		}
		w.writtenAt.Store(time.Now().UnixNano())
		return w.noteDisk(change())
	})
}

func (w *worker) detach(h volume.Header) error {
	if err := w.sync(); err != nil {
		return err
	}
	_, err := w.server.Store.update(w.name, func(r *record) error {
		if r.Session == w.session {
			r.Node, r.Session = "", ""
		}
		return nil
	})
	if err != nil {
		return err
	}
	return w.send(h.Append(nil))
}
