package atproto

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/fxamacker/cbor/v2"
	"github.com/gorilla/websocket"
	"github.com/ipfs/go-cid"
	"github.com/ipld/go-car"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

const (
	maxFrame = 5 << 20
	// maxHandlers is how many records are handled at once. Beyond it the stream waits.
	maxHandlers = 64
	// beat is how often the cursor is saved and the relay is pinged.
	beat = 5 * time.Second
)

// Firehose follows one relay, or one PDS, for the records of some collections.
type Firehose struct {
	Origin      string
	Collections []string
	// Cursor is the last event that was handled. Zero starts at the present.
	Cursor int64
	// Save stores a cursor before which all is handled.
	Save func(ctx context.Context, cursor int64) error
	// Handle gets each record at least once, and several at a time. A record is only the relay's word,
	// and may be gone by now: whoever acts on it fetches it first.
	Handle func(context.Context, Record)
	// Connected is told of each connection, with nil, and of each failure.
	Connected func(error)
	Log       *slog.Logger

	mu       sync.Mutex
	pending  []int64
	handlers errgroup.Group
}

// Follow runs until ctx ends, and connects again whenever the stream breaks.
func (n *Network) Follow(ctx context.Context, f *Firehose) {
	f.handlers.SetLimit(maxHandlers)
	defer f.handlers.Wait() //nolint:errcheck // no handler returns an error
	pause := retry.Policy{First: 250 * time.Millisecond, Max: 30 * time.Second, Jitter: 0.3}.Backoff()
	for {
		began := time.Now()
		err := n.stream(ctx, f)
		if ctx.Err() != nil {
			return
		}
		f.Connected(fmt.Errorf("follow %s: %w", f.Origin, err))
		if time.Since(began) > pause.MaxInterval {
			pause.Reset()
		}
		sleep.For(ctx, pause.NextBackOff())
	}
}

func (n *Network) stream(ctx context.Context, f *Firehose) error {
	address := "ws" + strings.TrimPrefix(strings.TrimSuffix(f.Origin, "/"), "http") + "/xrpc/com.atproto.sync.subscribeRepos"
	if f.Cursor > 0 {
		address += "?cursor=" + strconv.FormatInt(f.Cursor, 10)
	}
	sockets := websocket.Dialer{NetDialContext: n.transport.DialContext, TLSClientConfig: n.transport.TLSClientConfig, HandshakeTimeout: callTimeout}
	conn, _, err := sockets.DialContext(ctx, address, nil) //nolint:bodyclose // the library reads it
	if err != nil {
		return err
	}
	var beating sync.WaitGroup
	defer beating.Wait()
	connected, disconnect := context.WithCancel(ctx)
	defer disconnect()
	context.AfterFunc(connected, func() { _ = conn.Close() })
	beating.Go(func() { f.keep(connected, conn) })

	alive := func(string) error { return conn.SetReadDeadline(time.Now().Add(12 * beat)) }
	conn.SetPongHandler(alive)
	conn.SetReadLimit(maxFrame)
	f.Connected(nil)
	for {
		_ = alive("") // a closed connection fails the read
		_, message, err := conn.ReadMessage()
		if err != nil {
			return err
		}
		seq, records, err := parseFrame(message, f.Collections)
		if errors.Is(err, errFutureCursor) {
			f.advance(0, 0)
			return err
		} else if err != nil {
			f.Log.Debug("skipped a firehose event that cannot be parsed", "relay", f.Origin, "err", err)
		}
		if seq > 0 {
			f.advance(seq, len(records))
			f.dispatch(ctx, seq, records)
		}
	}
}

func (f *Firehose) advance(seq int64, records int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.Cursor, f.pending = seq, append(f.pending, slices.Repeat([]int64{seq}, records)...)
}

func (f *Firehose) dispatch(ctx context.Context, seq int64, records []Record) {
	for _, record := range records {
		f.handlers.Go(func() error {
			// A handler that was cut short stays pending, so that the next start hears its record again.
			if f.Handle(ctx, record); ctx.Err() == nil {
				f.mu.Lock()
				defer f.mu.Unlock()
				at := slices.Index(f.pending, seq)
				f.pending = slices.Delete(f.pending, at, at+1)
			}
			return nil
		})
	}
}

func (f *Firehose) handled() int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.pending) > 0 {
		return f.pending[0] - 1
	}
	return f.Cursor
}

// keep saves the cursor, the first one soon, since without any a restart would skip what it missed.
func (f *Firehose) keep(ctx context.Context, conn *websocket.Conn) {
	var saved int64
	for wait := beat / 100; ; wait = min(2*wait, beat) {
		if !sleep.For(ctx, wait) {
			return
		}
		_ = conn.WriteControl(websocket.PingMessage, nil, time.Now().Add(beat)) // the reader notices a dead connection
		if cursor := f.handled(); cursor == saved {
			continue
		} else if err := f.Save(ctx, cursor); err == nil {
			saved = cursor
		} else if ctx.Err() == nil {
			f.Log.Warn("cannot save the firehose cursor", "relay", f.Origin, "err", err)
		}
	}
}

var errFutureCursor = errors.New("the relay has reset its sequence numbers")

// parseFrame returns an event's number, and the records that it writes to the collections.
// The blocks of other events, which are nearly all, are not looked into.
func parseFrame(message []byte, collections []string) (seq int64, records []Record, err error) {
	var header struct {
		Type string `cbor:"t"`
	}
	var event struct {
		Seq         int64
		Repo, Error string
		Blocks      []byte
		Ops         []struct {
			Path string
			// CID is a link: bytes under a tag, with a zero ahead of the CID. It is null in a deletion.
			CID []byte
		}
	}
	body, err := cbor.UnmarshalFirst(message, &header)
	if err == nil {
		err = cbor.Unmarshal(body, &event)
	}
	if event.Error == "FutureCursor" {
		return 0, nil, errFutureCursor
	}
	if err != nil || header.Type != "#commit" {
		return event.Seq, nil, err
	}
	wanted := map[cid.Cid][]URI{}
	for _, op := range event.Ops {
		uri := URI("at://" + event.Repo + "/" + op.Path)
		if len(op.CID) > 0 && slices.Contains(collections, uri.Collection()) && uri.Check() == nil {
			if sum, err := cid.Cast(op.CID[1:]); err == nil {
				wanted[sum] = append(wanted[sum], uri)
			}
		}
	}
	if len(wanted) > 0 {
		records, err = extract(event.Blocks, wanted)
	}
	return event.Seq, records, err
}

func extract(blocks []byte, wanted map[cid.Cid][]URI) (records []Record, err error) {
	archive, err := car.NewCarReader(bytes.NewReader(blocks))
	if err != nil {
		return nil, err
	}
	for {
		block, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return records, nil
		} else if err != nil {
			return records, err
		}
		for _, uri := range wanted[block.Cid()] {
			if value, err := atdata.UnmarshalCBOR(block.RawData()); err == nil {
				records = append(records, Record{URI: uri, CID: block.Cid().String(), Value: value})
			}
		}
		delete(wanted, block.Cid())
	}
}
