//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
)

const (
	discoveryTTL = 20 * time.Second
	// maxCandidates bounds the trusted accounts that are looked at for one RFP, and also those that only a relay lists.
	maxCandidates = 256
	maxRelays     = 8
)

// A search collects the accounts that may be bidders. It can be read while it runs, so a source that is away delays no other.
type search struct {
	mu        sync.Mutex
	found     []string
	trusted   map[string]bool
	strangers int
	failures  error
	endedAt   time.Time
	// changed is closed and replaced at each change.
	changed chan struct{}
}

func (s *search) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	close(s.changed)
	s.changed = make(chan struct{})
}

// add takes what one source has said.
func (s *search) add(dids []string, trusted bool, err error) {
	dids = slices.DeleteFunc(slices.Clone(dids), func(did string) bool { return api.CheckDID(did) != nil })
	s.update(func() {
		s.failures = errors.Join(s.failures, err)
		for _, did := range dids {
			known := slices.Contains(s.found, did)
			switch {
			case trusted && len(s.trusted) < maxCandidates:
				s.trusted[did] = true
			case !trusted && !known && s.strangers < maxCandidates:
				s.strangers++
			default:
				continue
			}
			if !known {
				s.found = append(s.found, did)
			}
		}
	})
}

// after yields the named accounts, and then each other one as it is found, until the search or ctx ends.
func (s *search) after(ctx context.Context, named []string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for _, did := range named {
			if !yield(did) {
				return
			}
		}
		for seen := 0; ; {
			s.mu.Lock()
			found, ended, changed := s.found, !s.endedAt.IsZero(), s.changed
			s.mu.Unlock()
			for ; seen < len(found); seen++ {
				if !slices.Contains(named, found[seen]) && !yield(found[seen]) {
					return
				}
			}
			if ended {
				return
			}
			select {
			case <-changed:
			case <-ctx.Done():
				return
			}
		}
	}
}

// trusts reports whether an account was found through a vouch or an operator, and not through a relay alone.
func (s *search) trusts(did string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.trusted[did]
}

// err returns the failures of the sources so far.
func (s *search) err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failures == nil {
		return nil
	}
	return fmt.Errorf("some bidders may not be found: %w", s.failures)
}

// current reports whether the search still runs, or has just ended well.
func (s *search) current() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.endedAt.IsZero() || len(s.found) > 0 && s.failures == nil && time.Since(s.endedAt) < discoveryTTL
}

// Rediscover makes the next request look for bidders anew, as after a new vouch.
func (r *Requester) Rediscover() {
	r.discovering.Lock()
	defer r.discovering.Unlock()
	r.search = nil
}

// discover returns the current search, or starts one.
func (r *Requester) discover() *search {
	r.discovering.Lock()
	defer r.discovering.Unlock()
	if r.search == nil || !r.search.current() {
		s := &search{trusted: map[string]bool{}, changed: make(chan struct{})}
		r.search = s
		r.Go(func(ctx context.Context) {
			r.askSources(ctx, s)
			r.Report("discovery", s.err())
			s.update(func() { s.endedAt = time.Now() })
		})
	}
	return r.search
}

// askSources goes through the vouches of this account and of its operators, the agents of all those, and the relays.
func (r *Requester) askSources(ctx context.Context, s *search) {
	line, err := trust.Line(ctx, r.Network, r.DID)
	s.add(nil, true, err)
	relays, operators := slices.Clone(r.Spec.Network.Relays), slices.Clone(line)
	for _, member := range line {
		vouched, err := trust.Vouched(ctx, r.Network, member)
		s.add(vouched, true, err)
		var listed struct{ Relays []string }
		if _, err := r.Read(ctx, atproto.NewURI(member, market.RelaysNSID, market.Self), &listed); !atproto.Settled(err) {
			s.add(nil, true, err)
		}
		relays, operators = append(relays, listed.Relays...), append(operators, vouched...)
	}
	var asking sync.WaitGroup
	defer asking.Wait()
	for _, operator := range distinct(operators, maxCandidates/4) {
		asking.Go(func() {
			// An account that someone vouched for may be gone, which is no fault of this requester's.
			agents, _ := trust.Agents(ctx, r.Network, operator)
			s.add(agents, true, nil)
		})
	}
	for _, relay := range distinct(relays, maxRelays) {
		asking.Go(func() {
			if dids, err := r.ReposWith(ctx, relay, market.OfferingNSID); !atproto.KeepsNoList(err) {
				s.add(dids, false, err)
			}
		})
	}
}

// distinct returns the first items of a list that differ, up to a limit.
func distinct(list []string, limit int) (kept []string) {
	for _, item := range list {
		if len(kept) < limit && !slices.Contains(kept, item) {
			kept = append(kept, item)
		}
	}
	return kept
}
