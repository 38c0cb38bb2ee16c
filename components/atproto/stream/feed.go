package stream

import (
	"context"
	"sort"
	"sync"
	"time"
)

const (
	// history is how long events stay in memory. It is the time for which a request is open to bids.
	history = 10 * time.Minute
	// maxKept bounds the frames that the events in memory came in.
	maxKept = 8 << 20
)

// A feed is the state of one stream that its reader and its subscribers share.
type feed struct {
	source  Source
	now     func() time.Time
	began   time.Time
	stop    context.CancelFunc
	running sync.WaitGroup

	mu          sync.Mutex
	subscribers map[*Subscription]bool
	// events are all those with records after floor and up to head, the last number that was read. Zero is a number that is not known.
	events      []kept
	size        int
	floor, head int64
	// restarts counts the times that earlier numbers lost their meaning, and gaps those that events were skipped.
	restarts, gaps int
	// hangUp ends the present connection.
	hangUp context.CancelFunc
	tried  bool
	err    error
}

type kept struct {
	Event
	size int
	at   time.Time
}

func newFeed(source Source, cursor int64, now func() time.Time) *feed {
	return &feed{source: source, now: now, began: now(), subscribers: map[*Subscription]bool{}, floor: cursor, head: cursor, hangUp: func() {}}
}

func (f *feed) add(s *Subscription) {
	f.mu.Lock()
	defer f.mu.Unlock()
	// Going back delays the other subscribers, so it is done only while the memory is shorter than the history.
	if s.cursor > 0 && (f.floor == 0 || s.cursor < f.floor) && f.now().Sub(f.began) < history {
		f.hangUp()
		f.events, f.size, f.floor, f.head = nil, 0, s.cursor, s.cursor
	}
	f.subscribers[s], s.restart, s.gaps = true, f.restarts, f.gaps
	// A cursor ahead of the stream may be from before the server began to count anew, and would then hide every event.
	if s.cursor == 0 || s.cursor > f.head {
		s.cursor, s.gaps = 0, -1
	}
}

func (f *feed) remove(s *Subscription) (last bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.subscribers, s)
	return len(f.subscribers) == 0
}

func (f *feed) take(s *Subscription) (batch Batch) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if s.restart != f.restarts {
		s.cursor = 0
	}
	batch.Gap = s.gaps != f.gaps || s.cursor > 0 && s.cursor < f.floor
	for _, event := range f.events[sort.Search(len(f.events), func(i int) bool { return f.events[i].Seq > s.cursor }):] {
		batch.Events = append(batch.Events, event.Event)
	}
	s.cursor, s.restart, s.gaps = max(s.cursor, f.head), f.restarts, f.gaps
	batch.Cursor = s.cursor
	return batch
}

// notify needs mu.
func (f *feed) notify() {
	for s := range f.subscribers {
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}

func (f *feed) state() (tried bool, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.tried, f.err
}

// report notes why the stream cannot be read or, with nil, that it can.
func (f *feed) report(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err == nil && f.err == nil && f.tried {
		return
	}
	if f.tried, f.err = true, nil; err != nil {
		f.err = unreadable(f.source, err)
	}
	f.notify()
}

// begin returns the context of a new connection, and its cursor. The methods that take that context do nothing once it has ended,
// since the feed may have gone back meanwhile.
func (f *feed) begin(ctx context.Context) (_ context.Context, hangUp context.CancelFunc, cursor int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	ctx, f.hangUp = context.WithCancel(ctx)
	return ctx, f.hangUp, f.head
}

// skip notes that the server has left events out. With restart, its numbers have also lost their meaning.
func (f *feed) skip(connection context.Context, restart bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if connection.Err() != nil {
		return
	}
	if f.gaps++; restart {
		f.events, f.size, f.floor, f.head = nil, 0, 0, 0
		f.restarts++
	}
	f.notify()
}

// append reports whether an event is new. Jetstream sends the one at the cursor again.
func (f *feed) append(connection context.Context, event Event, size int) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if connection.Err() != nil || event.Seq <= f.head {
		return false
	}
	if f.head == 0 {
		f.floor = event.Seq - 1
	}
	if f.head = event.Seq; len(event.Records) == 0 {
		return true
	}
	now := f.now()
	f.events, f.size = append(f.events, kept{event, size, now}), f.size+size
	old := 0
	for ; f.size > maxKept || now.Sub(f.events[old].at) > history; old++ {
		f.floor, f.size = f.events[old].Seq, f.size-f.events[old].size
	}
	clear(f.events[:old])
	f.events = f.events[old:]
	f.notify()
	return true
}
