//go:build linux

package kube

import (
	"bytes"
	"io"
	"net/http"
	"sync/atomic"
)

const (
	// maxLanes is how many writes have a connection to themselves at once.
	maxLanes = 64
	// SmallBody is the most that is read before it is sent, so that it leaves in one piece with its headers.
	SmallBody = 32 << 10
)

// lanes picks the version of HTTP for each request. HTTP/1.1 is the only one with upgrades, and costs both ends far less
// for a small write. HTTP/2 has any number of watches and reads share one connection.
type lanes struct {
	single, shared http.RoundTripper
	taken          atomic.Int32
}

func (l *lanes) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Header.Get("Upgrade") != "" {
		return l.single.RoundTrip(r)
	}
	if r.ContentLength <= 0 || r.ContentLength > SmallBody {
		return l.shared.RoundTrip(r)
	}
	defer l.taken.Add(-1)
	if l.taken.Add(1) > maxLanes {
		return l.shared.RoundTrip(r)
	}
	defer r.Body.Close()
	body := make([]byte, r.ContentLength)
	if _, err := io.ReadFull(r.Body, body); err != nil {
		return nil, err
	}
	whole := *r
	whole.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	whole.Body, _ = whole.GetBody()
	return l.single.RoundTrip(&whole)
}
