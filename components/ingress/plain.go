package ingress

import (
	"log/slog"
	"net"
	"sync"
)

// Plain returns a site that speaks HTTP without TLS on a listener whose connections are encrypted already. It closes the listener.
func Plain(origin string, listener net.Listener, log *slog.Logger) *Site {
	site := &Site{Origin: origin}
	server := newServer(site.serveHTTP, log)
	go server.Serve(listener) //nolint:errcheck // it returns only when it is closed
	// Closing the server misses a listener that Serve has not reached yet.
	site.release = sync.OnceFunc(func() { _, _ = server.Close(), listener.Close() })
	return site
}
