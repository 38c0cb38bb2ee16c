//go:build linux

package repos

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"time"

	"github.com/bluesky-social/indigo/api/atproto"
	"github.com/bluesky-social/indigo/cmd/relay/stream"
	"github.com/gorilla/websocket"
	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/atproto/xrpc"
)

const (
	// retention is how far back a cursor can go. A bid can be accepted for a day.
	retention = 72 * time.Hour
	// sendTimeout is how long a subscriber may leave one event unread.
	sendTimeout  = 30 * time.Second
	pingInterval = 20 * time.Second
	eventsAtOnce = 32
)

// window returns the numbers of the oldest and the newest event, or zeros.
func (s *Store) window(ctx context.Context) (first, last int64, err error) {
	if err := s.db.QueryRow(ctx, `SELECT coalesce(min(seq), 0), coalesce(max(seq), 0) FROM events`).Scan(&first, &last); err != nil {
		return 0, 0, fmt.Errorf("read the firehose's position: %w", err)
	}
	return first, last, nil
}

func (s *Store) announce() {
	s.newsMu.Lock()
	defer s.newsMu.Unlock()
	close(s.news)
	s.news = make(chan struct{})
}

// nextNews returns a channel that the next write closes.
func (s *Store) nextNews() <-chan struct{} {
	s.newsMu.Lock()
	defer s.newsMu.Unlock()
	return s.news
}

// subscribe sends events until the subscriber leaves, or serving or the request ends. Each subscriber reads the table at its
// own pace, so a slow one holds up nobody.
func (s *Store) subscribe(serving context.Context, w http.ResponseWriter, r *http.Request, pds string) error {
	first, last, err := s.window(r.Context())
	if err != nil {
		return err
	}
	cursor, err := xrpc.Number(r, "cursor", last, 0, math.MaxInt64)
	if err != nil {
		return err
	}
	// The firehose is public, so a page of any origin may read it.
	conn, err := (&websocket.Upgrader{CheckOrigin: func(*http.Request) bool { return true }}).Upgrade(w, r, nil)
	if err != nil {
		return nil // Upgrade has answered
	}
	ctx, cancel := context.WithCancel(serving)
	defer cancel()
	defer context.AfterFunc(r.Context(), cancel)()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	conn.SetReadLimit(1 << 10)
	go func() {
		defer cancel()
		for {
			if _, _, err := conn.NextReader(); err != nil {
				return
			}
		}
	}()
	send := func(kind int, frame []byte) error {
		_ = conn.SetWriteDeadline(time.Now().Add(sendTimeout))
		return conn.WriteMessage(kind, frame)
	}
	tell := func(event stream.XRPCStreamEvent) {
		if event.Preserialize() == nil {
			_ = send(websocket.BinaryMessage, event.Preserialized)
		}
	}
	if cursor > last {
		tell(stream.XRPCStreamEvent{Error: &stream.ErrorFrame{Error: "FutureCursor", Message: fmt.Sprintf("the newest event is %d", last)}})
		return nil
	} else if cursor > 0 && cursor < first-1 {
		tell(stream.XRPCStreamEvent{RepoInfo: &atproto.SyncSubscribeRepos_Info{Name: "OutdatedCursor"}})
	}
	// Whatever ends the stream, the subscriber's remedy is to come back with its cursor.
	_ = s.follow(ctx, pds, cursor, send)
	return nil
}

func (s *Store) follow(ctx context.Context, pds string, cursor int64, send func(kind int, frame []byte) error) error {
	type event struct {
		Seq   int64
		Frame []byte
	}
	for ping := time.Tick(pingInterval); ; {
		news := s.nextNews()
		rows, _ := s.db.Query(ctx, `SELECT seq, frame FROM events WHERE seq > $1 AND $2 IN ('', pds) ORDER BY seq LIMIT $3`, cursor, pds, eventsAtOnce)
		events, err := pgx.CollectRows(rows, pgx.RowToStructByPos[event])
		if err != nil {
			return err
		}
		for _, e := range events {
			if err := send(websocket.BinaryMessage, e.Frame); err != nil {
				return err
			}
			cursor = e.Seq
		}
		if len(events) == eventsAtOnce {
			continue
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-news:
		case <-ping:
			if err := send(websocket.PingMessage, nil); err != nil {
				return err
			}
		}
	}
}
