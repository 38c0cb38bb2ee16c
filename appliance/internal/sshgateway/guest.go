//go:build linux

package sshgateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode"

	"golang.org/x/crypto/ssh"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/sleep"
)

// A teller shows a user the steps, each once.
type teller struct {
	to   io.Writer
	last string
	// raw is true for a terminal, which the client has stopped from adding carriage returns.
	raw bool
}

// say keeps text that a bidder may have written from moving the cursor.
func (t *teller) say(step string) {
	if step == t.last || step == "" {
		return
	}
	t.last = step
	line := strings.Join(strings.FieldsFunc(step, unicode.IsControl), " ")
	if t.raw {
		line += "\r"
	}
	fmt.Fprintln(t.to, "berth:", line)
}

const pollInterval = 500 * time.Millisecond

// reach returns the connection's guest. The first call finds or rents it.
func (c *connection) reach(ctx context.Context, w wish, steps *teller) (*ssh.Client, error) {
	c.reaching.Do(func() {
		c.contract, c.failed = c.order(ctx, w)
		if c.failed == nil {
			c.guest, c.failed = c.enter(ctx, c.contract.DeepCopy(), steps)
		}
		if c.failed == nil && w.keep {
			c.failed = c.rentals.keep(ctx, c.contract)
		}
		if ctx.Err() == nil {
			c.failed = c.explain(c.failed)
		}
		if c.guest != nil {
			context.AfterFunc(ctx, func() { _ = c.guest.Close() })
		}
		if c.failed != nil {
			return
		}
		if w.keep {
			steps.say(fmt.Sprintf("this VM is kept until %s: come back with LC_SESSION=%s",
				c.contract.Spec.ExpiresAt.UTC().Format("15:04 MST"), c.contract.Annotations[sessionNote]))
		}
		go guestssh.KeepAlive(c.guest, maxMisses)
	})
	return c.guest, c.failed
}

func (c *connection) order(ctx context.Context, w wish) (*api.ComputeContract, error) {
	via, spec := c.gateway(), c.spec.Load()
	if via == nil {
		return nil, errAway
	} else if err := w.check(); err != nil {
		return nil, err
	}
	given, err := via.Settings(ctx, c.did)
	if err != nil {
		return nil, err
	}
	o := order{wish: w, did: c.did, settings: given, size: spec.Size, barred: given.Blocked, maxAccounts: c.maxAccounts()}
	if spec.Suspend {
		o.barred = errors.New("the SSH gateway is suspended")
	} else if given.Nodes.Requester.Name == "" {
		o.barred = errors.New("the gateway has no account to rent with")
	}
	return c.rentals.take(ctx, o)
}

// enter waits until a VM is held, and logs in.
func (c *connection) enter(ctx context.Context, contract *api.ComputeContract, steps *teller) (*ssh.Client, error) {
	for began := time.Now(); contract.Status.Phase != api.ContractHeld; {
		// A contract's own limits begin with its request, which a requester that cannot start never makes.
		if ending(contract) || cmp.Or(contract.Status.Phase, api.ContractPending) == api.ContractPending && time.Since(began) > bidTimeout {
			return nil, xrpc.Forbidden("no VM was rented: %s", contract.Status.Message)
		}
		steps.say(contract.Status.Message)
		sleep.For(ctx, pollInterval)
		if err := errors.Join(ctx.Err(), c.Objects.Get(ctx, client.ObjectKeyFromObject(contract), contract)); err != nil {
			return nil, err
		}
	}
	key, err := c.Keys.SSHKey(ctx, contract)
	if err != nil {
		return nil, err
	}
	signer, err := ssh.ParsePrivateKey([]byte(key.Private))
	if err != nil {
		return nil, fmt.Errorf("read the VM's key: %w", err)
	}
	config := guestssh.Config("root", signer, contract.Status.Contract.HostKeys)
	// Its sshd, or its place at its relay, may be yet to come.
	for began := time.Now(); ; {
		guest, err := c.shakeHands(ctx, contract, config)
		switch {
		case err == nil:
			return guest, nil
		case errors.Is(err, guestssh.ErrHostKey):
			return nil, xrpc.Forbidden("%v", guestssh.ErrHostKey)
		case time.Since(began) > guestssh.StartTimeout:
			c.Log.Info("the SSH gateway cannot log in to a guest", "contract", contract.Name, "err", err)
			return nil, xrpc.Forbidden("the VM was rented, but does not answer: try again")
		case !sleep.For(ctx, pollInterval):
			return nil, ctx.Err()
		}
	}
}

func (c *connection) shakeHands(ctx context.Context, contract *api.ComputeContract, config *ssh.ClientConfig) (*ssh.Client, error) {
	stream, err := c.Dial(ctx, contract)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	return guestssh.Login(stream, config)
}
