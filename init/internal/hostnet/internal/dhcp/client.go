// Package dhcp gets a lease for one link and keeps it, by DHCPv4 or DHCPv6. It changes nothing on the machine.
package dhcp

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// ErrNoAnswer means that no server answered.
var ErrNoAnswer = errors.New("no DHCP server answered")

var errRefused = errors.New("the DHCP server refused the address")

// A Client speaks for one link.
type Client struct {
	Link     string
	MAC      net.HardwareAddr
	Hostname string
	IPv6     bool
}

// A protocol has the exchanges of one version.
type protocol interface {
	acquire(ctx context.Context, before *Lease) (*Lease, error)
	renew(ctx context.Context, lease *Lease) (*Lease, error)
}

// Run calls report after each exchange, with the lease that then holds, if any, and the exchange's error. It returns
// when ctx ends. A lease from before may be of another network, so it starts anew, and asks for that lease's address.
func (c Client) Run(ctx context.Context, lease *Lease, report func(*Lease, error)) {
	// A delay is between 1 and 2 s at first, and between 8 and 16 s at the most.
	speaks, policy := protocol(version4(c)), retry.Policy{First: 1500 * time.Millisecond, Max: 12 * time.Second, Jitter: 1.0 / 3}
	if c.IPv6 {
		// Most networks have no such server.
		speaks, policy.Max = version6(c), 2*time.Minute
	}
	for bound, delays := false, policy.Backoff(); ; {
		var next *Lease
		var err error
		if bound {
			next, err = speaks.renew(ctx, lease)
		} else {
			next, err = speaks.acquire(ctx, lease)
		}
		if ctx.Err() != nil {
			return
		}
		var wait time.Duration
		switch {
		case err == nil:
			delays.Reset()
			lease, bound, wait = next, true, time.Until(next.renew)
		case errors.Is(err, errRefused) || lease == nil || lease.Expired() || !bound:
			if lease != nil && (errors.Is(err, errRefused) || lease.Expired()) {
				lease = nil
			}
			bound, wait = false, delays.NextBackOff()
		default:
			wait = lease.retryAfter(time.Now())
		}
		report(lease, err)
		if !sleep.For(ctx, wait) {
			return
		}
	}
}
