package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gorilla/websocket"
	"golang.org/x/time/rate"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

const (
	maxFrame = 5 << 20
	// framesASecond bounds the time that one stream takes from the daemon.
	framesASecond = 5000
	// pingEvery is how often the server is pinged, and silence how long it may say nothing.
	pingEvery = 5 * time.Second
	silence   = time.Minute
	// maxGarbled is how many frames in a row may be unreadable in a stream that has been readable.
	maxGarbled = 3
	// An implied stream may send so many bytes about other things, at once and each second. Bluesky's whole network is many times that.
	unwantedBurst, unwantedASecond = 64 << 20, 128 << 10
)

var (
	errCursor       = errors.New("the server does not take the cursor")
	errWholeNetwork = errors.New("it sends more than 128 KiB a second that is not about the market, so it is no longer followed: " +
		"set streams, which leaves the relays to discovery")
)

// A reader keeps a feed connected. Only its own goroutine uses it.
type reader struct {
	feed        *feed
	dialer      Dialer
	collections []string

	frames, unwanted *rate.Limiter
	// garbled counts the unreadable frames since the last event. It starts one short of the limit, so that a first frame decides.
	garbled int
	// opened is true if the last connection was made, and worked if it then brought an event or lasted.
	opened, worked bool
}

func newReader(f *feed, dialer Dialer, collections []string) *reader {
	return &reader{
		feed: f, dialer: dialer, collections: collections, garbled: maxGarbled - 1,
		frames: rate.NewLimiter(framesASecond, framesASecond), unwanted: rate.NewLimiter(unwantedASecond, unwantedBurst),
	}
}

func (r *reader) run(ctx context.Context) {
	pause := retry.Policy{First: 250 * time.Millisecond, Max: 30 * time.Second, Jitter: 0.3}.Backoff()
	for ctx.Err() == nil {
		connection, hangUp, cursor := r.feed.begin(ctx)
		began := time.Now()
		err := r.connect(connection, cursor)
		switch {
		case connection.Err() != nil:
			r.opened = false
			continue
		case errors.Is(err, errWholeNetwork) && cursor == 0:
			hangUp()
			r.feed.report(err)
			return
		// A long backlog is no sign of a whole network, so such a stream gets another try from the present.
		case errors.Is(err, errWholeNetwork), errors.Is(err, errCursor) && cursor > 0:
			r.feed.skip(connection, true)
			r.opened, r.unwanted = false, rate.NewLimiter(unwantedASecond, unwantedBurst)
		// A connection that has worked may break at any time. That is a fault only if the next one fails too.
		case !r.worked && r.garbled < maxGarbled || !r.opened:
			r.feed.report(err)
		}
		hangUp()
		if time.Since(began) > pause.MaxInterval {
			pause.Reset()
		}
		sleep.For(ctx, pause.NextBackOff())
	}
}

// request returns the URL and the subprotocols of a connection. A server that cannot filter ignores the collections.
func (r *reader) request(cursor int64) (address string, subprotocols []string) {
	query := url.Values{"wantedCollections": r.collections}
	if strings.HasSuffix(r.feed.source.URL, jetstreamMethod) {
		query, subprotocols = url.Values{"collections": r.collections, "kinds": {"commit"}}, []string{"xrpc.v1.json"}
		// Jetstream also takes a time. A filtered stream may be quiet for so long that no number was ever stored.
		if cursor == 0 {
			cursor = r.feed.now().Add(-history).UnixMicro()
		}
	}
	if cursor > 0 {
		query.Set("cursor", strconv.FormatInt(cursor, 10))
	}
	return r.feed.source.URL + "?" + query.Encode(), subprotocols
}

// connect reads one connection to its end.
func (r *reader) connect(ctx context.Context, cursor int64) error {
	failedWhenOpen := r.opened && !r.worked
	address, subprotocols := r.request(cursor)
	conn, err := r.dialer.Socket(ctx, address, subprotocols...)
	r.opened, r.worked = err == nil, false
	if atproto.ErrorName(err) == "CursorTooOld" {
		return errCursor
	} else if err != nil {
		return err
	}
	var pinging sync.WaitGroup
	defer pinging.Wait()
	open, shut := context.WithCancel(ctx)
	defer shut()
	pinging.Go(func() {
		defer conn.Close()
		for sleep.For(open, pingEvery) {
			_ = conn.WriteControl(websocket.PingMessage, nil, time.Now().Add(pingEvery)) // the read notices a dead connection
		}
	})
	conn.SetPongHandler(func(string) error {
		r.worked = true
		r.reportReadable()
		return conn.SetReadDeadline(time.Now().Add(silence))
	})
	// A server that takes each connection and then drops it must not look well in between.
	if !failedWhenOpen {
		r.reportReadable()
	}
	return r.read(ctx, conn, cursor)
}

func (r *reader) reportReadable() {
	if r.garbled < maxGarbled {
		r.feed.report(nil)
	}
}

func (r *reader) read(ctx context.Context, conn *websocket.Conn, cursor int64) error {
	for r.frames.Wait(ctx) == nil {
		_ = conn.SetReadDeadline(time.Now().Add(silence)) // a closed connection fails the read
		kind, body, err := conn.NextReader()
		if err != nil {
			return err
		}
		// The rest of a frame that is too large is skipped. Hanging up would only bring the same frame again.
		message, err := io.ReadAll(io.LimitReader(body, maxFrame+1))
		if err != nil {
			return err
		}
		f, err := r.parse(kind, message)
		if len(f.Records) == 0 && r.feed.source.Implied && !r.unwanted.AllowN(time.Now(), len(message)) {
			return errWholeNetwork
		}
		switch {
		case err != nil:
			if r.garbled++; r.garbled >= maxGarbled {
				r.feed.report(fmt.Errorf("it sends frames that Berth does not understand: %w", err))
			}
		case f.failure == "FutureCursor":
			return errCursor
		case f.failure != "":
			return fmt.Errorf("the server ended it with %.100q", f.failure)
		case f.notice == "OutdatedCursor":
			r.feed.skip(ctx, false)
		case f.Seq > 0:
			// A server that has begun to count anew need not say so.
			if f.Seq < cursor {
				r.feed.skip(ctx, true)
			}
			if cursor = 0; r.feed.append(ctx, f.Event, min(len(message), len(f.Records)*maxValue)) {
				r.garbled, r.worked = 0, true
				r.reportReadable()
			}
		}
	}
	return ctx.Err()
}

func (r *reader) parse(kind int, message []byte) (frame, error) {
	switch {
	case len(message) > maxFrame:
		return frame{}, errors.New("one is larger than 5 MiB")
	case kind == websocket.TextMessage:
		return parseJSON(message, r.collections)
	}
	return parseCBOR(message, r.collections)
}
