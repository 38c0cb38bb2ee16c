package ingress

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"sync"
	"time"

	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/sleep"
)

// Dispatched returns a site whose origin a dispatcher gives to an app of this node. The origin stays the same from one
// call to the next, and is asked for again whenever the link breaks.
func Dispatched(ctx context.Context, node link.Link, dispatcher link.Peer, app string, log *slog.Logger) (*Site, error) {
	streams, err := node.Listen(siteService + app)
	if err != nil {
		return nil, fmt.Errorf("another app of this machine has the name %s at the dispatcher: give each its own", app)
	}
	held, origin, err := ask(ctx, node, dispatcher, app)
	if err != nil {
		_ = streams.Close()
		return nil, err
	}
	site := &Site{Origin: origin}
	server := newServer(func(w http.ResponseWriter, r *http.Request) {
		if r.RemoteAddr != dispatcher.Key.String() {
			refuse(w, http.StatusForbidden, "Forbidden", "only the dispatcher may send requests here")
			return
		}
		site.serveForwarded(w, r)
	}, log)
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() { _ = server.Serve(streams) })
	running.Go(func() {
		for ctx.Err() == nil {
			if held != nil {
				await(ctx, held)
			}
			if !sleep.For(ctx, time.Second/2+rand.N(time.Second)) {
				return
			}
			wasHeld := held != nil
			if held, origin, err = ask(ctx, node, dispatcher, app); err != nil && wasHeld && ctx.Err() == nil {
				log.Warn("the app cannot be reached through the dispatcher; retrying", "origin", site.Origin, "err", err)
			} else if err == nil && origin != site.Origin {
				log.Error("the dispatcher has changed its name; restart Berth to announce the new one", "was", site.Origin, "is", origin)
			}
		}
	})
	site.release = func() {
		stop()
		_ = server.Close()
		running.Wait()
		if held != nil {
			_ = held.Close()
		}
	}
	return site, nil
}

// await closes a stream when its other end or ctx ends it.
func await(ctx context.Context, conn *link.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_, _ = io.Copy(io.Discard, conn)
}

func ask(ctx context.Context, node link.Link, dispatcher link.Peer, app string) (*link.Conn, string, error) {
	ctx, cancel := context.WithTimeout(ctx, leaseTimeout)
	defer cancel()
	conn, err := node.Dial(ctx, link.Ticket{Peer: dispatcher}, dispatchService)
	if err != nil {
		return nil, "", fmt.Errorf("reach the dispatcher: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	// A dispatcher that refuses may not read the request. Its answer says why.
	request, _ := json.Marshal(leaseRequest{App: app})
	_, _ = conn.Write(request)
	var answer leaseAnswer
	if err = json.NewDecoder(io.LimitReader(conn, maxMessage)).Decode(&answer); err == nil && answer.Error != "" {
		err = errors.New(answer.Error)
	}
	if err != nil {
		_ = conn.Close()
		return nil, "", fmt.Errorf("ask the dispatcher for a host name: %w", err)
	}
	return conn, answer.Origin, nil
}
