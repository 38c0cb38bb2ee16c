//go:build linux

package sshgateway

import (
	"context"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/internal/duplex"
	"github.com/berth/berth/internal/refusal"
)

const (
	maxMisses   = 3
	maxChannels = 32
	// linger is how long a connection lasts after its last command, for a client that has another.
	linger = 10 * time.Second
	// failureCode is what ssh itself exits with when it cannot run a command.
	failureCode = 255
)

// A connection is one user's, to one VM.
type connection struct {
	*server
	user *ssh.ServerConn
	did  string
	// channels counts the open ones.
	channels atomic.Int32
	// idle hangs up after linger, unless a channel is open then.
	idle *time.Timer

	reaching sync.Once
	contract *api.ComputeContract
	guest    *ssh.Client
	failed   error
}

func (c *connection) serve(ctx context.Context, channels <-chan ssh.NewChannel) {
	ctx, cancel := context.WithCancel(ctx)
	var relays sync.WaitGroup
	c.idle = time.AfterFunc(maxLife, func() {
		if c.channels.Load() == 0 {
			_ = c.user.Close()
		}
	})
	defer c.idle.Stop()
	go guestssh.KeepAlive(c.user, maxMisses)
	relays.Go(func() { c.watchDeny(ctx) })
	for asked := range channels {
		switch kind := asked.ChannelType(); {
		case kind != "session" && kind != "direct-tcpip":
			_ = asked.Reject(ssh.UnknownChannelType, "only sessions and local forwards are relayed") // the user may have gone
		case c.channels.Load() >= maxChannels:
			_ = asked.Reject(ssh.ResourceShortage, fmt.Sprintf("a connection has at most %d channels", maxChannels))
		default:
			c.channels.Add(1)
			relays.Go(func() {
				defer c.channels.Add(-1)
				if kind == "session" {
					c.session(ctx, asked)
				} else {
					c.forward(ctx, asked)
				}
			})
		}
	}
	cancel()
	relays.Wait()
	if c.contract != nil {
		c.rentals.leave(c.contract)
	}
}

// watchDeny hangs up on an account that is revoked.
func (c *connection) watchDeny(ctx context.Context) {
	for tick := time.Tick(guestssh.KeepAliveInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		if via := c.gateway(); via != nil && refusal.As(via.CheckDeny(ctx, c.did)) != nil {
			_ = c.user.Close()
		}
	}
}

func (c *connection) session(ctx context.Context, asked ssh.NewChannel) {
	near, requests, err := asked.Accept()
	if err != nil {
		return
	}
	defer c.idle.Reset(linger)
	defer near.Close()
	begun, ok := awaitCommand(requests)
	if !ok {
		go ssh.DiscardRequests(requests)
		return
	}
	// While a VM is rented, requests that no one takes would stall the whole connection, and its keepalives with it.
	later := make(chan *ssh.Request, maxRequests)
	go queue(requests, later)
	steps := &teller{to: near.Stderr(), raw: begun.terminal}
	guest, err := c.reach(ctx, begun.wish, steps)
	if err == nil {
		err = begun.run(guest, near, later)
	}
	if err != nil {
		steps.say(err.Error())
		_, _ = near.SendRequest("exit-status", false, ssh.Marshal(struct{ Code uint32 }{failureCode}))
	}
}

// queue drops what does not fit, such as the changes of a window that is being dragged.
func queue(from <-chan *ssh.Request, to chan<- *ssh.Request) {
	defer close(to)
	for request := range from {
		select {
		case to <- request:
		default:
			_ = request.Reply(false, nil)
		}
	}
}

func (c *connection) forward(ctx context.Context, asked ssh.NewChannel) {
	guest, err := c.reach(ctx, wish{}, &teller{to: io.Discard})
	if err != nil {
		_ = asked.Reject(ssh.ConnectionFailed, err.Error())
		return
	}
	far, fromGuest, err := guest.OpenChannel(asked.ChannelType(), asked.ExtraData())
	if err != nil {
		_ = asked.Reject(ssh.ConnectionFailed, "nothing in the VM answers there")
		return
	}
	defer far.Close()
	if near, fromUser, err := asked.Accept(); err == nil {
		defer near.Close()
		go ssh.DiscardRequests(fromUser)
		go ssh.DiscardRequests(fromGuest)
		duplex.Join(near, far)
	}
}
