package stream

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/stream/streamtest"
)

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%s: not within a minute", what)
		}
	}
}

type fixture struct {
	*streamtest.Server
	t      *testing.T
	hub    *Hub
	source Source
	ahead  atomic.Int64
	added  int
}

func newFixture(t *testing.T, path string) *fixture {
	f := &fixture{Server: streamtest.Start(t), t: t, hub: NewHub(notes)}
	f.source.URL = f.URL(path)
	f.hub.now = func() time.Time { return time.Now().Add(time.Duration(f.ahead.Load())) }
	return f
}

func onBothStreams(t *testing.T, test func(*fixture)) {
	t.Parallel()
	for name, path := range map[string]string{"relay": streamtest.Relay, "Jetstream": streamtest.Jetstream} {
		t.Run(name, func(t *testing.T) { test(newFixture(t, path)) })
	}
}

// add publishes records whose keys count from 1.
func (f *fixture) add(count int) {
	for range count {
		f.added++
		f.Add(note(fmt.Sprint(f.added), ""))
	}
}

type listener struct {
	*Subscription
	t    *testing.T
	keys []string
	gap  bool
}

func (f *fixture) listen(cursor int64) *listener {
	network := must(atproto.NewNetwork(atproto.Access{Origins: []string{f.Origin}}))
	l := &listener{Subscription: f.hub.Subscribe(f.source, network, cursor), t: f.t}
	f.t.Cleanup(l.Close)
	return l
}

// hears waits for exactly these keys, and reports whether a gap came with them.
func (l *listener) hears(keys string) bool {
	l.t.Helper()
	want := strings.Fields(keys)
	l.keys, l.gap = nil, false
	eventually(l.t, "the records "+keys, func() bool {
		batch := l.Take()
		for _, event := range batch.Events {
			l.keys = append(l.keys, event.Records[0].URI.Key())
		}
		l.gap = l.gap || batch.Gap
		return len(l.keys) >= len(want)
	})
	if !slices.Equal(l.keys, want) {
		l.t.Errorf("heard %v, want %v", l.keys, want)
	}
	return l.gap
}

func TestSubscribersShareAConnectionAndKeepTheirPlaces(t *testing.T) {
	onBothStreams(t, func(f *fixture) {
		f.add(4)
		first := f.listen(3)
		gap := first.hears("4")
		idle, behind := f.listen(4), f.listen(1)
		gap = behind.hears("2 3 4") || gap
		f.add(1)
		gap = first.hears("5") || gap
		f.HangUp()
		f.add(1)
		gap = first.hears("6") || gap
		gap = f.listen(2).hears("3 4 5 6") || gap
		if gap = idle.hears("5 6") || gap; gap {
			f.t.Error("there was a gap")
		}
		eventually(f.t, "one connection", func() bool { return f.Open() == 1 })
		if queries := f.Queries(); len(queries) != 3 || len(f.hub.Alerts()) > 0 {
			f.t.Errorf("the requests were %v, and the alerts are %v", queries, f.hub.Alerts())
		}
	})
}

func TestALateSubscriberIsToldOfItsGapAndDelaysNobody(t *testing.T) {
	onBothStreams(t, func(f *fixture) {
		f.add(3)
		first := f.listen(1)
		first.hears("2 3")
		f.ahead.Store(int64(history + time.Second))
		f.add(1)
		first.hears("4")
		if !f.listen(1).hears("4") || !f.listen(99).hears("4") || len(f.Queries()) != 1 {
			f.t.Errorf("there was no gap, or the requests were %v", f.Queries())
		}
	})
}

func TestACursorThatTheServerDoesNotKnowIsDropped(t *testing.T) {
	onBothStreams(t, func(f *fixture) {
		l := f.listen(1000)
		eventually(f.t, "a connection", func() bool { return f.Open() == 1 })
		f.add(1)
		if !l.hears("1") || l.Take().Cursor != 1 {
			f.t.Errorf("there was no gap, or the cursor is %d", l.Take().Cursor)
		}
	})
}

func TestJetstreamGetsATimeForACursorThatIsTooOld(t *testing.T) {
	t.Parallel()
	f := newFixture(t, streamtest.Jetstream)
	f.add(2)
	f.Expire()
	f.add(1)
	gap := f.listen(1).hears("3")
	if query := f.Queries()[1]; !gap || len(query.Get("cursor")) != 16 || query.Get("kinds") != "commit" {
		t.Errorf("the gap is %t, and the second request had %v", gap, query)
	}
}

func (f *fixture) alerts(words string) {
	f.t.Helper()
	eventually(f.t, "an alert with "+words, func() bool { return strings.Contains(strings.Join(f.hub.Alerts(), "\n"), words) })
}

func TestFramesThatAreNotUnderstoodAreAnAlertUntilOneIs(t *testing.T) {
	onBothStreams(t, func(f *fixture) {
		f.AddRaw([]byte(`{"did": "did:web:a.example", "time_us": 1, "kind": "commit"}`))
		l := f.listen(0)
		f.alerts(f.source.URL + " cannot be read: it sends frames that Berth does not understand")
		f.AddRaw(bytes.Repeat([]byte(" "), 2*maxFrame))
		f.add(1)
		l.hears("1")
		eventually(f.t, "no alert", func() bool { return len(f.hub.Alerts()) == 0 })
		if len(f.Queries()) != 1 {
			f.t.Errorf("the requests were %v", f.Queries())
		}
	})
}

func TestAStreamThatFailsIsAnAlert(t *testing.T) {
	t.Parallel()
	f := newFixture(t, streamtest.Jetstream)
	f.AddRaw([]byte(`{"$type": "error", "error": "Closed"}`))
	f.listen(0)
	f.alerts(`ended it with "Closed"`)
	f.source.URL = "ws://127.0.0.1:1" + streamtest.Relay
	f.listen(0)
	f.alerts("127.0.0.1:1")
}

func TestARelayThatCarriesAWholeNetworkIsGivenUp(t *testing.T) {
	t.Parallel()
	f := newFixture(t, streamtest.Relay)
	f.source.Implied = true
	padding := bytes.Repeat([]byte("x"), 4<<20)
	for range unwantedBurst/len(padding) + 4 {
		f.AddRaw(padding)
	}
	f.listen(0)
	f.alerts("no longer followed")
	eventually(t, "no connection", func() bool { return f.Open() == 0 })
}
