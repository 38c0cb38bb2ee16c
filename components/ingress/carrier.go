package ingress

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/sleep"
)

const askTimeout = 15 * time.Second

// A carrier keeps a dispatcher passing a domain's connections to this machine.
type carrier struct {
	node       link.Link
	dispatcher link.Peer
	origin     string
	take       func(net.Conn)

	// failure is nil before the first answer, after which tried is closed.
	failure atomic.Pointer[error]
	tried   chan struct{}
	stop    func()
}

func startCarrier(node link.Link, dispatcher link.Peer, origin string, take func(net.Conn), log *slog.Logger) *carrier {
	c := &carrier{node: node, dispatcher: dispatcher, origin: origin, take: take, tried: make(chan struct{})}
	ctx, cancel := context.WithCancel(context.Background())
	note := func(err error) {
		last := c.failure.Swap(&err)
		if last == nil {
			close(c.tried)
		}
		if err != nil && ctx.Err() == nil && (last == nil || *last == nil) {
			log.Warn("the dispatcher is not forwarding connections to the shared port; retrying", "err", err)
		}
	}
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			conn, err := c.ask(ctx)
			if note(err); err == nil {
				note(link.ServeBundle(ctx, conn, c.receive))
			}
			sleep.For(ctx, time.Second/2+rand.N(time.Second))
		}
	})
	c.stop = func() {
		cancel()
		running.Wait()
	}
	return c
}

func (c *carrier) problem() error {
	if failure := c.failure.Load(); failure != nil {
		return *failure
	}
	return errors.New("the dispatcher has not answered yet")
}

func (c *carrier) ask(ctx context.Context) (*link.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	conn, err := c.node.Dial(ctx, link.Ticket{Peer: c.dispatcher}, carryService)
	if err != nil {
		return nil, fmt.Errorf("reach the dispatcher: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Reset() })()
	var answer leaseAnswer
	line, err := link.ReadLine(conn)
	if err == nil {
		err = json.Unmarshal([]byte(line), &answer)
	}
	switch {
	case err != nil:
		err = fmt.Errorf("ask the dispatcher: %w", err)
	case answer.Error != "":
		err = fmt.Errorf("the dispatcher refuses: %s", answer.Error)
	case answer.Origin != c.origin:
		err = fmt.Errorf("the dispatcher gives this machine another name: set sharedPort.url to %s", answer.Origin)
	default:
		return conn, nil
	}
	_ = conn.Reset()
	return nil, err
}

func (c *carrier) receive(strand link.Strand) {
	_ = strand.SetReadDeadline(time.Now().Add(helloTimeout))
	line, err := link.ReadLine(strand)
	client, errAddress := netip.ParseAddrPort(line)
	if err != nil || errAddress != nil {
		_ = strand.Reset()
		return
	}
	c.take(carried{strand, net.TCPAddrFromAddrPort(client)})
}

// A carried connection has the address of the client, and not the dispatcher's.
type carried struct {
	net.Conn
	client net.Addr
}

func (c carried) RemoteAddr() net.Addr { return c.client }
