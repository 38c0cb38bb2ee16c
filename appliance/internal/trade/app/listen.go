//go:build linux

package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/stream"
)

const (
	cursorPrefix = "cursor/"
	// saveEvery is how often a cursor is stored. The first is stored sooner, since without any a restart would skip what it missed.
	saveEvery = 5 * time.Second
)

// NewStreams returns a hub for the records that bidders and requesters hear.
func NewStreams() *stream.Hub {
	return stream.NewHub(market.RFPNSID, market.BidNSID, market.AcceptNSID, market.ReceiptNSID, market.EventNSID)
}

// CheckStreams returns why an app with a spec could not hear its peers.
func CheckStreams(spec api.MarketAppSpec) error {
	for _, address := range spec.Network.Streams {
		if err := api.CheckStream(address); err != nil {
			return fmt.Errorf("the stream %.200q: %w", address, err)
		}
	}
	if spec.Comms == api.CommsFirehose && len(spec.Network.FollowedStreams()) == 0 {
		return errors.New("comms is Firehose and there is nothing to follow: add a stream to streams. Bluesky's relay serves only for discovery")
	}
	return nil
}

// A Listener is what an app does with the records of its streams. A record is only a hint, and its Value may be nil.
type Listener struct {
	// Concerns picks the records that matter, without asking anyone.
	Concerns func(atproto.Record) bool
	// Hear gets those, several at a time. It is tried again while it fails for a passing cause.
	Hear func(context.Context, atproto.Record) error
	// Missed is called when records about open contracts may have been lost. It must not block.
	Missed func()
}

// Listen follows the streams from their stored cursors, and returns once each has been tried.
func (a *App) Listen(ctx context.Context, listener Listener) error {
	if !a.Follows() {
		return nil
	}
	cursors, err := Load[int64](ctx, a.Ledger, cursorPrefix)
	if err != nil {
		return err
	}
	access, records := a.Spec.Network, newInbox(a, listener)
	var first []context.Context
	for _, address := range slices.Compact(slices.Sorted(slices.Values(access.FollowedStreams()))) {
		source := stream.Source{URL: address, Route: fmt.Sprint(access.Hosts, access.CABundle), Implied: len(access.Streams) == 0}
		tried, try := context.WithCancel(ctx)
		first = append(first, tried)
		f := &follower{app: a, inbox: records, address: address, key: cursorKey(address), tried: try}
		a.Go(func(ctx context.Context) {
			// An object's relay may end in a slash, and earlier releases kept that in the key.
			subscription := a.Streams.Subscribe(source, a.Network, cmp.Or(cursors[f.key], cursors[f.key+"/"]))
			defer subscription.Close()
			f.run(ctx, subscription)
		})
	}
	for _, tried := range first {
		<-tried.Done()
	}
	return ctx.Err()
}

// cursorKey is a relay's origin for its firehose, so that a cursor stays valid when the relay is named as a stream.
func cursorKey(address string) string {
	if server, ok := strings.CutSuffix(address, api.FirehosePath); ok {
		return "http" + strings.TrimPrefix(server, "ws")
	}
	return address
}

// StreamErrors has the URL of each stream that the app follows, with why it cannot be read, or nil.
func (a *App) StreamErrors() map[string]error {
	if !a.Follows() {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	streams := map[string]error{}
	for _, address := range a.Spec.Network.FollowedStreams() {
		if streams[address] = nil; a.problems[address] != "" {
			streams[address] = errors.New(a.problems[address])
		}
	}
	return streams
}

// Deaf reports whether the app relies on its streams alone, and none of them can be read.
func (a *App) Deaf() bool {
	return !a.Calls() && !slices.Contains(slices.Collect(maps.Values(a.StreamErrors())), nil)
}

// A follower passes one stream's records to an app's inbox, and stores how far they are handled.
type follower struct {
	app          *App
	inbox        *inbox
	address, key string
	tried        context.CancelFunc

	mu sync.Mutex
	// pending has the event's number for each record that is being handled.
	pending []int64
}

func (f *follower) run(ctx context.Context, subscription *stream.Subscription) {
	var saved int64
	pause := saveEvery / 100
	save := time.NewTimer(pause)
	defer save.Stop()
	for {
		if tried, err := subscription.State(); tried {
			f.app.Report(f.address, err)
			f.tried()
		}
		cursor := f.pass(subscription.Take())
		select {
		case <-ctx.Done():
			return
		case <-subscription.Changed:
		case <-save.C:
			if cursor = f.handled(cursor); cursor != saved && f.save(ctx, cursor) {
				saved = cursor
			}
			pause = min(2*pause, saveEvery)
			save.Reset(pause)
		}
	}
}

func (f *follower) pass(batch stream.Batch) (cursor int64) {
	if batch.Gap {
		f.inbox.Missed()
	}
	for _, event := range batch.Events {
		for _, record := range event.Records {
			f.inbox.offer(record, event.Time, func() (done func()) { return f.begin(event.Seq) })
		}
	}
	return batch.Cursor
}

func (f *follower) begin(seq int64) (done func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pending = append(f.pending, seq)
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		at := slices.Index(f.pending, seq)
		f.pending = slices.Delete(f.pending, at, at+1)
	}
}

// handled returns the cursor before which nothing is pending.
func (f *follower) handled(passed int64) int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.pending) > 0 {
		return min(passed, slices.Min(f.pending)-1)
	}
	return passed
}

func (f *follower) save(ctx context.Context, cursor int64) bool {
	err := f.app.Ledger.Write(ctx, map[string]any{cursorPrefix + f.key: cursor})
	if err != nil && ctx.Err() == nil {
		f.app.Log.Warn("cannot store a stream's cursor", "stream", f.address, "err", err)
	}
	return err == nil
}
