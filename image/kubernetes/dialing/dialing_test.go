package dialing

import (
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"
)

func TestACrowdSharesAConnectionAfterAFailedHandshake(t *testing.T) {
	const crowd = 80
	var connections, failed atomic.Int32
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.EnableHTTP2, server.Config.ConnState = true, func(conn net.Conn, state http.ConnState) {
		if state == http.StateNew && connections.Add(1) == 1 {
			conn.Close()
		}
	}
	server.StartTLS()
	defer server.Close()
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: server.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs}}
	defer transport.CloseIdleConnections()
	if err := http2.ConfigureTransport(transport); err != nil {
		t.Fatal(err)
	}
	InTurn(transport)
	var requests sync.WaitGroup
	for range crowd {
		requests.Go(func() {
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL, nil)
			if answer, err := transport.RoundTrip(request); err != nil {
				failed.Add(1)
			} else {
				answer.Body.Close()
			}
		})
	}
	if requests.Wait(); failed.Load() != 1 || connections.Load() >= crowd {
		t.Errorf("%d of %d requests failed, on %d connections", failed.Load(), crowd, connections.Load())
	}
	t.Logf("%d connections", connections.Load())
}
