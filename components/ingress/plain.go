package ingress

import (
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"

	"golang.org/x/net/netutil"
)

// Plain returns a site that speaks HTTP without TLS on a listener whose connections are encrypted already. It closes the listener.
// When the most connections are open, the one that has been idle for longest is closed, so that idle ones keep nobody out.
func Plain(origin string, listener net.Listener, most int, log *slog.Logger) *Site {
	site := &Site{Origin: origin}
	server := newServer(site.serveHTTP, log)
	server.ConnState = (&openConns{most: most}).follow
	go server.Serve(netutil.LimitListener(listener, most)) //nolint:errcheck // it returns only when it is closed
	// Closing the server misses a listener that Serve has not reached yet.
	site.release = sync.OnceFunc(func() { _, _ = server.Close(), listener.Close() })
	return site
}

type openConns struct {
	most int

	mu    sync.Mutex
	count int
	// idle are those between two requests, oldest first.
	idle []net.Conn
}

func (o *openConns) follow(conn net.Conn, state http.ConnState) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.idle = slices.DeleteFunc(o.idle, func(idle net.Conn) bool { return idle == conn })
	switch state {
	case http.StateNew:
		o.count++
	case http.StateClosed, http.StateHijacked:
		o.count--
	case http.StateIdle:
		o.idle = append(o.idle, conn)
	}
	if o.count >= o.most && len(o.idle) > 0 {
		o.idle[0].Close()
		o.idle = o.idle[1:]
	}
}
