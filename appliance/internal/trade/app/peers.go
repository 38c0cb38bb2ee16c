//go:build linux

package app

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
	"k8s.io/utils/lru"

	"github.com/berth/berth/components/atproto"
)

const (
	// A stranger who was refused is looked up again so many times, and then once in each interval.
	screenings, screenEvery = 5, 15 * time.Second
	// A party may send so many records that come to nothing, and then one in each interval, before it loses the reserve.
	mistakes, mistakeEvery = 10, 30 * time.Second
)

// Peers decides how much of a PDS's limits the work for each peer may use. It grants no deal: the policy runs for each of those.
// It is safe for concurrent use.
type Peers struct {
	// Each kind has its own cache, so that strangers push out only each other.
	familiar, refused, mistaken *lru.Cache
	screening                   singleflight.Group
	// mu makes finding or adding a peer's entry in mistaken one step.
	mu sync.Mutex
}

type refused struct {
	cause error
	looks *rate.Limiter
}

func newPeers() *Peers {
	return &Peers{familiar: lru.New(16384), refused: lru.New(4096), mistaken: lru.New(4096)}
}

// Welcome notes a peer that is vouched for, or that the policy has allowed.
func (p *Peers) Welcome(peer string) {
	p.familiar.Add(peer, nil)
	p.refused.Remove(peer)
}

// Forget makes a peer a stranger again.
func (p *Peers) Forget(peer string) { p.familiar.Remove(peer) }

// Familiar reports whether a peer was welcomed.
func (p *Peers) Familiar(peer string) bool {
	_, ok := p.familiar.Get(peer)
	return ok
}

// Screen returns nil for a familiar peer, and otherwise what check says of it. A stranger who keeps asking gets its last refusal again.
func (p *Peers) Screen(ctx context.Context, peer string, check func(context.Context) error) error {
	if p.Familiar(peer) {
		return nil
	}
	_, err, _ := p.screening.Do(peer, func() (any, error) {
		last := refused{looks: rate.NewLimiter(rate.Every(screenEvery), screenings)}
		if found, ok := p.refused.Get(peer); ok {
			last = found.(refused)
		}
		if !last.looks.Allow() {
			return nil, last.cause
		}
		if last.cause = check(atproto.ForStranger(ctx)); last.cause == nil {
			p.Welcome(peer)
		} else {
			p.refused.Add(peer, last)
		}
		return nil, last.cause
	})
	return err
}

// Serve runs work on a record from the other party to a bid or a contract. That may use a PDS's reserve, unless too many
// of the party's records have come to nothing.
func (p *Peers) Serve(ctx context.Context, party string, work func(context.Context) (useful bool, err error)) error {
	p.mu.Lock()
	found, ok := p.mistaken.Get(party)
	if !ok {
		found = rate.NewLimiter(rate.Every(mistakeEvery), mistakes)
		p.mistaken.Add(party, found)
	}
	p.mu.Unlock()
	left, priority := found.(*rate.Limiter), atproto.Essential
	if left.Tokens() < 1 {
		priority = atproto.Optional
	}
	useful, err := work(priority(ctx))
	if (!useful || err != nil) && atproto.HeldBack(err) == nil {
		left.Allow()
	}
	return err
}
