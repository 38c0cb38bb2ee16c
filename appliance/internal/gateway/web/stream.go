//go:build linux

package web

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/atclient"
	"github.com/fxamacker/cbor/v2"
	"github.com/gorilla/websocket"

	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// pingInterval is also how long one write may take.
const pingInterval = 30 * time.Second

// A wire carries a stream's frames to one client. A frame without a type is an error.
type wire interface {
	send(service.Frame) error
	ping() error
	close()
}

// An opener answers a request with a wire, and calls gone when the client leaves.
type opener func(w http.ResponseWriter, r *http.Request, gone func()) (wire, error)

func (s *server) subscribe(who authenticator, open opener) handler {
	return func(w http.ResponseWriter, r *http.Request) (any, error) {
		identify := func() (service.Caller, error) {
			ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
			defer cancel()
			return who(r.WithContext(ctx))
		}
		caller, err := identify()
		if err != nil {
			return nil, err
		}
		ctx, end := context.WithCancelCause(r.Context())
		defer end(nil)
		stream, err := s.Service.Subscribe(ctx, caller, r.URL.Query().Get("name"))
		if err != nil {
			return nil, err
		}
		to, err := open(w, r, func() { end(nil) })
		if to == nil {
			return nil, err
		}
		defer to.close()
		pump(stream, to, func() {
			// A service token counts for the whole stream. One of the gateway's own can be revoked.
			if caller.Token.ID == "" {
				return
			}
			if _, err := identify(); atproto.Status(err) == http.StatusUnauthorized {
				end(err)
			}
		})
		return nil, nil
	}
}

func pump(stream *service.Stream, to wire, recheck func()) {
	var err error
	for i := 0; i < len(stream.Snapshot) && err == nil; i++ {
		err = to.send(stream.Snapshot[i])
	}
	for pings := time.Tick(pingInterval); err == nil; {
		select {
		case frame := <-stream.Changes:
			err = to.send(frame)
		case <-pings:
			recheck()
			err = to.ping()
		case <-stream.Context.Done():
			if refused := refusal.As(context.Cause(stream.Context)); refused != nil {
				_ = to.send(service.Frame{Body: atclient.ErrorBody{Name: refused.Name, Message: refused.Message}}) // it ends either way
			}
			return
		}
	}
}

// socket is an AT Protocol event stream: each message is a header and a body, in CBOR with its keys in DRISL's order.
type socket struct {
	*websocket.Conn
	cbor.EncMode
}

func openSocket(w http.ResponseWriter, r *http.Request, gone func()) (wire, error) {
	if !websocket.IsWebSocketUpgrade(r) {
		return nil, xrpc.Invalid("this method is a WebSocket")
	}
	encoding, err := cbor.EncOptions{Sort: cbor.SortLengthFirst}.EncMode()
	if err != nil {
		return nil, err
	}
	// No cookie counts here, so a page of another origin has nothing to borrow.
	conn, err := (&websocket.Upgrader{CheckOrigin: func(*http.Request) bool { return true }}).Upgrade(w, r, nil)
	if err != nil {
		return nil, nil //nolint:nilerr // the upgrader has answered
	}
	alive := func(string) error { return conn.SetReadDeadline(time.Now().Add(3 * pingInterval)) }
	conn.SetPongHandler(alive)
	conn.SetReadLimit(1 << 10)
	go func() {
		defer gone()
		for err := alive(""); err == nil; {
			_, _, err = conn.ReadMessage()
		}
	}()
	return socket{conn, encoding}, nil
}

func (s socket) send(frame service.Frame) error {
	header := struct {
		Op   int    `json:"op"`
		Type string `json:"t,omitempty"`
	}{1, frame.Type}
	if frame.Type == "" {
		header.Op = -1
	}
	head, _ := s.Marshal(header) // nothing in it can fail
	body, err := s.Marshal(frame.Body)
	if err != nil {
		return err
	}
	_ = s.SetWriteDeadline(time.Now().Add(pingInterval)) // the write fails too
	return s.WriteMessage(websocket.BinaryMessage, append(head, body...))
}

func (s socket) ping() error {
	return s.WriteControl(websocket.PingMessage, nil, time.Now().Add(pingInterval))
}

func (s socket) close() {
	_ = s.WriteControl(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseNormalClosure, ""), time.Now().Add(time.Second))
	_ = s.Close()
}

// events are server-sent ones, which a browser reads with no decoder of ours.
type events struct{ http.ResponseWriter }

func openEvents(w http.ResponseWriter, _ *http.Request, _ func()) (wire, error) {
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Cache-Control", "no-store")
	// The server's limit for reading a request would otherwise end its context.
	return events{w}, http.NewResponseController(w).SetReadDeadline(time.Time{})
}

func (e events) send(frame service.Frame) error {
	body, err := json.Marshal(frame.Body)
	if err != nil {
		return err
	}
	if frame.Type == "" {
		return e.write("event: failure\ndata: %s\n\n", body)
	}
	return e.write("event: %s\ndata: %s\n\n", strings.TrimPrefix(frame.Type, "#"), body)
}

func (e events) ping() error { return e.write(":\n\n") }

func (events) close() {}

func (e events) write(format string, args ...any) error {
	response := http.NewResponseController(e.ResponseWriter)
	_ = response.SetWriteDeadline(time.Now().Add(2 * pingInterval)) // the write fails too
	if _, err := fmt.Fprintf(e, format, args...); err != nil {
		return err
	}
	return response.Flush()
}
