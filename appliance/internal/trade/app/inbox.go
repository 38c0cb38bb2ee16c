//go:build linux

package app

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/utils/lru"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/retry"
)

const (
	// Each author has this rate in each collection, so that a burst of requests costs no event.
	recordsASecond, recordsAtOnce = 5, 100
	// staleAfter is when a request, a bid or an accept can no longer be acted on, with room for a wrong clock.
	staleAfter = 2 * market.RFPOpen
)

// A lane handles some records at a time, and lets more wait. Beyond that it drops them.
type lane struct {
	places, workers chan struct{}
	// patience is how long a record is tried again.
	patience time.Duration
}

func newLane(workers, waiting int, patience time.Duration) *lane {
	return &lane{places: make(chan struct{}, workers+waiting), workers: make(chan struct{}, workers), patience: patience}
}

// An inbox hands the records of all an app's streams to its Listener. It never makes a stream wait.
type inbox struct {
	Listener
	app     *App
	authors *xrpc.Limiter
	// Requests and bids have lanes apart from the contracts', and strangers' apart from those of familiar accounts.
	strangers, familiar, contracts *lane
	warning                        rate.Sometimes

	mu sync.Mutex
	// seen has the records that are being handled or have been, since each stream brings the same ones.
	seen *lru.Cache
}

func newInbox(a *App, listener Listener) *inbox {
	return &inbox{
		Listener: listener, app: a, authors: xrpc.NewLimiter(recordsASecond, recordsAtOnce), seen: lru.New(4096), warning: rate.Sometimes{Interval: time.Minute},
		strangers: newLane(16, 256, 2*time.Second), familiar: newLane(16, 256, 2*time.Second), contracts: newLane(32, 1024, market.ReceiptWithin),
	}
}

// offer handles a record aside, or drops it. begin is called if it is handled, and what that returns once it has been.
func (in *inbox) offer(record atproto.Record, written time.Time, begin func() (done func())) {
	stale := !written.IsZero() && time.Since(written) > staleAfter && record.URI.Collection() != market.EventNSID
	if stale || !in.Concerns(record) {
		return
	}
	l := in.laneOf(record)
	if !in.admit(record, l) {
		return
	}
	done := begin()
	in.app.Go(func(ctx context.Context) {
		defer func() { <-l.places }()
		// A record that was cut short stays pending, so that the next start hears it again.
		if in.handle(ctx, record, l); ctx.Err() == nil {
			done()
		}
	})
}

func (in *inbox) laneOf(record atproto.Record) *lane {
	switch collection := record.URI.Collection(); {
	case collection != market.RFPNSID && collection != market.BidNSID:
		return in.contracts
	case in.app.Peers.Familiar(record.URI.Repo()):
		return in.familiar
	}
	return in.strangers
}

// admit takes a place in a lane for a record that is new and within its author's rate.
func (in *inbox) admit(record atproto.Record, l *lane) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	if _, seen := in.seen.Get(record.Ref()); seen {
		return false
	}
	if in.authors.Admit(record.URI.Repo()+" "+record.URI.Collection()) == nil {
		select {
		case l.places <- struct{}{}:
			in.seen.Add(record.Ref(), nil)
			return true
		default:
		}
	}
	in.warning.Do(func() { in.app.Log.Warn("a stream brings records too fast, so some are dropped", "uri", record.URI) })
	if l == in.contracts {
		in.Missed()
	}
	return false
}

func (in *inbox) handle(ctx context.Context, record atproto.Record, l *lane) {
	// A worker is held for one try, so that a peer whose PDS is broken keeps nobody waiting through its pauses.
	try := func() error {
		select {
		case l.workers <- struct{}{}:
			defer func() { <-l.workers }()
			return in.Hear(ctx, record)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	err := retry.Policy{First: 500 * time.Millisecond, Max: 30 * time.Second, Jitter: 0.2}.Do(ctx, l.patience, atproto.Final, try)
	if err != nil {
		in.app.Log.Debug("dropped a record from a stream", "uri", record.URI, "err", err)
	}
	if !atproto.Final(err) {
		in.seen.Remove(record.Ref())
		if l == in.contracts {
			in.Missed()
		}
	}
}
