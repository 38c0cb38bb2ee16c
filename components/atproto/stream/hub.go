// Package stream follows the AT Protocol's streams of new records: subscribeRepos in CBOR or in JSON, and Jetstream v2.
//
// A Hub keeps one connection to each stream, and the last minutes of its events in memory. Each subscriber reads those at its own
// pace, so the connection waits for none of them.
package stream

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/gorilla/websocket"
)

// A Source is a stream and the way to it. Subscribers share a connection if their sources are equal.
type Source struct {
	// URL is a ws or wss URL that ends in the stream's method.
	URL string
	// Route stands for whatever else decides which server answers, such as a table of hosts and its authorities.
	Route string
	// Implied is true if nobody has asked for this stream as such. It is then given up if it turns out to carry a whole network.
	Implied bool
}

// Dialer opens WebSockets. It is an *atproto.Network.
type Dialer interface {
	Socket(ctx context.Context, address string, subprotocols ...string) (*websocket.Conn, error)
}

// Hub shares streams. It is safe for concurrent use.
type Hub struct {
	collections []string
	now         func() time.Time

	mu    sync.Mutex
	feeds map[Source]*feed
}

// NewHub returns a hub for the records of some collections. It connects to a stream for as long as that has a subscriber.
func NewHub(collections ...string) *Hub {
	return &Hub{collections: collections, now: time.Now, feeds: map[Source]*feed{}}
}

// Alerts has a line for each stream that cannot be read.
func (h *Hub) Alerts() (alerts []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, f := range h.feeds {
		if _, err := f.state(); err != nil {
			alerts = append(alerts, err.Error())
		}
	}
	slices.Sort(alerts)
	return slices.Compact(alerts)
}

// A Subscription is one reader's place in a stream.
type Subscription struct {
	// Changed receives when there are new events, or the stream's state has changed.
	Changed <-chan struct{}

	hub  *Hub
	feed *feed
	wake chan struct{}
	// These need the feed's lock.
	cursor        int64
	restart, gaps int
}

// Subscribe reads a stream after a cursor. With zero it starts at the present, or at the events that the hub has in memory.
func (h *Hub) Subscribe(source Source, dialer Dialer, cursor int64) *Subscription {
	h.mu.Lock()
	defer h.mu.Unlock()
	f := h.feeds[source]
	if f == nil {
		f = newFeed(source, cursor, h.now)
		h.feeds[source] = f
		var ctx context.Context
		ctx, f.stop = context.WithCancel(context.Background())
		defer f.running.Go(func() { newReader(f, dialer, h.collections).run(ctx) })
	}
	wake := make(chan struct{}, 1)
	s := &Subscription{Changed: wake, hub: h, feed: f, wake: wake, cursor: cursor}
	f.add(s)
	return s
}

// A Batch is what a stream has brought since a subscriber last looked.
type Batch struct {
	// Events are shared with other subscribers, and must not be changed.
	Events []Event
	// Cursor is where to resume once these are handled.
	Cursor int64
	// Gap is true if events before these may have been missed.
	Gap bool
}

// Take returns the events that are new to the subscriber. It does not wait.
func (s *Subscription) Take() Batch { return s.feed.take(s) }

// State reports whether the stream has been tried yet, and why it cannot be read.
func (s *Subscription) State() (tried bool, err error) { return s.feed.state() }

// Close ends the subscription, and with the last one the connection.
func (s *Subscription) Close() {
	s.hub.mu.Lock()
	last := s.feed.remove(s)
	if last {
		delete(s.hub.feeds, s.feed.source)
	}
	s.hub.mu.Unlock()
	if last {
		s.feed.stop()
		s.feed.running.Wait()
	}
}

func unreadable(source Source, cause error) error {
	return fmt.Errorf("the stream %s cannot be read: %w", source.URL, cause)
}
