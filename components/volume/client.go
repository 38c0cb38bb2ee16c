package volume

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// helloTimeout allows for a link that has to be dialled first, and for the server's flush.
const helloTimeout = 30 * time.Second

var (
	// ErrRevoked is the error of all I/O once the appliance has ended a session.
	ErrRevoked  = errors.New("the appliance has taken the volume from this node")
	errDetached = errors.New("the volume is detached")
)

// Options say which volume to attach, and how to reach its server.
type Options struct {
	Volume, Session string
	Dial            func() (net.Conn, error)
	Log             *slog.Logger
}

// Client is one attachment of a volume. While the server is away its methods wait. It is safe for concurrent use.
type Client struct {
	// Block is true of a volume that has no file system of Berth's.
	Block bool

	options Options
	queue   *queue
}

type connection struct {
	net.Conn
	in *bufio.Reader
	Welcome
}

func reconnects() retry.Policy { return retry.Policy{First: 50 * time.Millisecond, Max: time.Second} }

// Attach tries until ctx ends, and then returns the last refusal.
func Attach(ctx context.Context, options Options) (*Client, error) {
	c := &Client{options: options}
	for delays := reconnects().Backoff(); ; {
		conn, err := c.connect(Hello{})
		if err == nil {
			c.Block, c.queue = conn.Block, newQueue(conn.Size)
			go c.run(conn)
			return c, nil
		}
		if !sleep.For(ctx, delays.NextBackOff()) {
			return nil, err
		}
	}
}

func (c *Client) connect(hello Hello) (*connection, error) {
	dialled, err := c.options.Dial()
	if err != nil {
		return nil, fmt.Errorf("reach the appliance: %w", err)
	}
	conn := &connection{Conn: dialled, in: bufio.NewReader(dialled)}
	hello.Volume, hello.Session = c.options.Volume, c.options.Session
	_ = conn.SetDeadline(time.Now().Add(helloTimeout)) // the exchange fails too
	if err = json.NewEncoder(conn).Encode(hello); err == nil {
		err = ReadLine(conn.in, &conn.Welcome)
	}
	switch {
	case err != nil:
		err = fmt.Errorf("the appliance does not answer: %w", err)
	case conn.Revoked:
		err = ErrRevoked
	case conn.Refusal != "":
		err = errors.New(conn.Refusal)
	default:
		return conn, conn.SetDeadline(time.Time{})
	}
	_ = conn.Close()
	return nil, err
}

// run keeps a connection until the session ends.
func (c *Client) run(conn *connection) {
	log := c.options.Log
	for {
		err := c.exchange(conn)
		var logged string
		for delays := reconnects().Backoff(); err != nil; {
			if errors.Is(err, ErrRevoked) || errors.Is(err, errDetached) {
				log.Info("the session has ended", "cause", err)
				c.queue.fail(err)
				return
			}
			if err.Error() != logged {
				log.Warn("I/O waits for the appliance", "err", err)
				logged = err.Error()
			}
			time.Sleep(delays.NextBackOff())
			_, writes, _ := c.queue.state()
			conn, err = c.connect(Hello{Resume: true, Writes: writes})
		}
		log.Info("I/O goes on")
	}
}

// exchange sends the queue and takes the answers, until the connection or the session ends.
func (c *Client) exchange(conn *connection) error {
	c.queue.setBroken(false)
	var sender sync.WaitGroup
	sender.Go(func() {
		for batch := c.queue.unsent(); batch != nil; batch = c.queue.unsent() {
			if _, err := batch.WriteTo(conn.Conn); err != nil {
				_ = conn.Close()
				return
			}
		}
	})
	err := c.receive(conn.in)
	c.queue.setBroken(true)
	_ = conn.Close()
	sender.Wait()
	return err
}

func (c *Client) receive(from io.Reader) error {
	for {
		answer, err := ReadHeader(from)
		if err != nil {
			return err
		}
		r, err := c.queue.answered(answer)
		if err != nil {
			return err
		}
		if _, err := io.ReadFull(from, r.into); err != nil {
			return err
		}
		if c.queue.settle(r, answer); r.Op == Detach {
			return errDetached
		}
	}
}

// Read fills data, which has at most MaxData bytes.
func (c *Client) Read(data []byte, offset int64) error {
	_, err := c.queue.call(Header{Op: Read, Offset: offset, Length: uint32(len(data))}, data)
	return err
}

// Write takes at most MaxData bytes. Like a disk with a cache, it promises nothing until Flush.
func (c *Client) Write(data []byte, offset int64) error {
	return c.queue.change(Header{Op: Write, Offset: offset, Length: uint32(len(data))}, data)
}

// Discard turns a range into zeros, and gives its room back.
func (c *Client) Discard(offset, length int64) (err error) {
	for end := offset + length; offset < end && err == nil; offset += MaxDiscard {
		err = c.queue.change(Header{Op: Discard, Offset: offset, Length: uint32(min(end-offset, MaxDiscard))}, nil)
	}
	return err
}

// Flush returns once each write and discard that has returned is on the appliance's disk.
func (c *Client) Flush() error { return c.queue.flush() }

// Size returns the volume's size as the server last gave it.
func (c *Client) Size() int64 {
	size, _, _ := c.queue.state()
	return size
}

// Refresh asks the server for the volume's size.
func (c *Client) Refresh() (size int64, err error) { return c.queue.call(Header{Op: Flush}, nil) }

// Err returns nil until the session has ended.
func (c *Client) Err() error {
	_, _, err := c.queue.state()
	return err
}

// Detach flushes, and frees the volume for another node.
func (c *Client) Detach() error {
	if err := c.Flush(); err != nil {
		return err
	}
	// If the answer is lost, the next connection finds that the session is over.
	if _, err := c.queue.call(Header{Op: Detach}, nil); !errors.Is(err, ErrRevoked) {
		return err
	}
	return nil
}
