// Package dialing keeps a crowd of requests from opening a connection each.
package dialing

import (
	"crypto/tls"
	"net/http"
	"net/url"
	"sync"
	"time"
)

// InTurn lets one request a second dial, until there is an HTTP/2 connection for all. MaxConnsPerHost would do
// the same, but net/http miscounts such connections, and then panics at a handshake that takes too long.
func InTurn(t *http.Transport) {
	upgrade := t.TLSNextProto["h2"]
	if upgrade == nil {
		return
	}
	connected, turn := make(chan struct{}), make(chan struct{}, 1)
	open := sync.OnceFunc(func() { close(connected) })
	t.TLSNextProto["h2"] = func(authority string, conn *tls.Conn) http.RoundTripper {
		defer open()
		return upgrade(authority, conn)
	}
	// This is the last call before a request looks for a connection, and no proxy is wanted.
	t.Proxy = func(r *http.Request) (*url.URL, error) {
		select {
		case <-connected:
		case turn <- struct{}{}:
			time.AfterFunc(time.Second, func() { <-turn })
		case <-r.Context().Done():
		}
		return nil, r.Context().Err()
	}
}
