// Package streamtest serves the two kinds of JSON stream, as their makers describe them. Neither server's code can be had as a module.
package streamtest

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gorilla/websocket"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/internal/sleep"
)

// The paths of the market's own relay and of Jetstream v2.
const (
	Relay     = "/xrpc/com.atproto.sync.subscribeRepos"
	Jetstream = "/xrpc/network.bsky.jetstream.subscribeEvents"
)

type object = map[string]any

// RelayFrame returns the frame of the market's own relay for a new record. It has no value.
func RelayFrame(seq int64, record atproto.Record) []byte {
	op := object{"action": "create", "path": record.URI.Collection() + "/" + record.URI.Key(), "cid": object{"$link": record.CID}, "prev": nil}
	return encode(object{
		"$type": "com.atproto.sync.subscribeRepos#commit", "seq": seq, "repo": record.URI.Repo(), "rev": "3k7v2abc23456", "time": atproto.Now(),
		"ops": []object{op}, "blocks": object{}, "since": nil, "tooBig": false,
	})
}

// JetstreamFrame returns Jetstream's frame for a new record.
func JetstreamFrame(seq int64, record atproto.Record) []byte {
	return encode(object{"$type": "message", "payload": object{
		"$type": "network.bsky.jetstream.subscribeEvents#commit", "seq": seq, "did": record.URI.Repo(), "time": atproto.Now(), "rev": "3k7v2abc23456",
		"operation": "create", "collection": record.URI.Collection(), "rkey": record.URI.Key(), "cid": record.CID, "record": record.Value,
	}})
}

func encode(frame object) []byte {
	text, _ := json.Marshal(frame) // a record's value came from JSON or CBOR
	return text
}

// Server serves both streams of the records that it is given, which it numbers from 1.
type Server struct {
	// Origin is its http origin.
	Origin string

	mu      sync.Mutex
	entries []entry
	// expired counts the entries that it no longer replays.
	expired int64
	queries []url.Values
	// open has a way to end each connection.
	open map[*websocket.Conn]context.CancelFunc
}

// An entry is a record, or a frame that is sent as it is.
type entry struct {
	record atproto.Record
	raw    []byte
}

// Start serves until the test ends.
func Start(t testing.TB) *Server {
	s := &Server{open: map[*websocket.Conn]context.CancelFunc{}}
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	t.Cleanup(s.HangUp)
	s.Origin = server.URL
	return s
}

// URL returns the address of Relay or Jetstream.
func (s *Server) URL(path string) string { return "ws" + strings.TrimPrefix(s.Origin, "http") + path }

func (s *Server) locked(work func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	work()
}

// Add publishes a record.
func (s *Server) Add(record atproto.Record) {
	s.locked(func() { s.entries = append(s.entries, entry{record: record}) })
}

// AddRaw publishes a text frame.
func (s *Server) AddRaw(frame []byte) {
	s.locked(func() { s.entries = append(s.entries, entry{raw: frame}) })
}

// Expire forgets what was published so far.
func (s *Server) Expire() { s.locked(func() { s.expired = int64(len(s.entries)) }) }

// HangUp ends the connections.
func (s *Server) HangUp() {
	s.locked(func() {
		for _, end := range s.open {
			end()
		}
	})
}

// Queries returns the query of each request so far.
func (s *Server) Queries() (queries []url.Values) {
	s.locked(func() { queries = slices.Clone(s.queries) })
	return queries
}

// Open counts the connections.
func (s *Server) Open() (count int) {
	s.locked(func() { count = len(s.open) })
	return count
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var expired, head int64
	s.locked(func() { s.queries, expired, head = append(s.queries, r.URL.Query()), s.expired, int64(len(s.entries)) })
	cursor, _ := strconv.ParseInt(r.FormValue("cursor"), 10, 64) // without one, the relay replays all that it has
	first, wanted, frame := cursor+1, r.URL.Query()["wantedCollections"], RelayFrame
	if r.URL.Path == Jetstream {
		// Its cursor is inclusive, and a large one is a time.
		first, wanted, frame = min(cursor, head+1), r.URL.Query()["collections"], JetstreamFrame
		if cursor >= 1e15 {
			first = 1
		} else if cursor <= expired {
			http.Error(w, `{"error": "CursorTooOld"}`, http.StatusBadRequest)
			return
		}
	}
	conn, err := (&websocket.Upgrader{Subprotocols: []string{"xrpc.v1.json"}}).Upgrade(w, r, nil)
	if err != nil {
		return
	}
	defer conn.Close()
	if first > head+1 {
		_ = conn.WriteJSON(object{"error": "FutureCursor", "message": "there is no such event yet"})
		return
	} else if r.URL.Path == Relay {
		_ = conn.WriteJSON(object{"$type": "com.atproto.sync.subscribeRepos#info", "name": "Filter", "wantedCollections": wanted})
	}
	s.send(conn, max(first, expired+1), wanted, frame)
}

func (s *Server) send(conn *websocket.Conn, seq int64, wanted []string, frame func(int64, atproto.Record) []byte) {
	ctx, end := context.WithCancel(context.Background())
	defer end()
	s.locked(func() { s.open[conn] = end })
	defer s.locked(func() { delete(s.open, conn) })
	go func() {
		_, _, _ = conn.ReadMessage() // this answers pings until the client hangs up
		end()
	}()
	for sleep.For(ctx, time.Millisecond) {
		var fresh []entry
		s.locked(func() { fresh = s.entries[seq-1:] })
		for _, e := range fresh {
			if slices.Contains(wanted, e.record.URI.Collection()) {
				e.raw = frame(seq, e.record)
			}
			if seq++; e.raw != nil && conn.WriteMessage(websocket.TextMessage, e.raw) != nil {
				return
			}
		}
	}
}
