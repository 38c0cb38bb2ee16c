//go:build linux

package iroh

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"
)

const (
	// idleTimeout is shorter than a server's, because dumbpipe does not pass on that the peer has closed an idle stream.
	idleTimeout = 20 * time.Second
	// maxWait is how long a call waits for its turn to have a process.
	maxWait = 30 * time.Second
)

func newTransport(h *Host) *http.Transport {
	return &http.Transport{
		MaxIdleConns: maxCalls / 4, MaxIdleConnsPerHost: 2, MaxConnsPerHost: 4, IdleConnTimeout: idleTimeout, MaxResponseHeaderBytes: 64 << 10,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			host, _, _ := net.SplitHostPort(address) // the transport has joined them
			ticket, err := ParseTicket(host)
			if err != nil {
				return nil, err
			}
			// The transport goes on dialling after its request has given up.
			turn, cancel := context.WithTimeout(ctx, maxWait)
			defer cancel()
			if h.calls.Acquire(turn, 1) != nil {
				return nil, fmt.Errorf("%d calls over iroh are open, which is the limit", maxCalls)
			}
			conn, err := h.dial(ctx, ticket, func() { h.calls.Release(1) })
			if err != nil {
				return nil, err
			}
			return conn, nil
		},
	}
}

// RoundTrip sends a request whose URL starts with a ticket's Origin. The stream carries plain HTTP/1.1, with the ticket as the host.
func (h *Host) RoundTrip(request *http.Request) (*http.Response, error) {
	ticket, err := ParseTicket(request.URL.Host)
	if err != nil {
		if request.Body != nil {
			request.Body.Close()
		}
		return nil, err
	}
	plain := request.Clone(request.Context())
	plain.URL.Scheme = "http"
	response, err := h.transport.RoundTrip(plain)
	if err != nil {
		return nil, unreachable(ticket, err)
	}
	response.Request = request
	return response, nil
}
