package ingress

import (
	"context"
	"net"
	"net/http"
	"net/http/httputil"
	"time"
)

// maxProxied is how many requests are passed to another machine's site at a time.
const maxProxied = 64

// newTransport returns the way to a site on another machine.
func newTransport(dial func(context.Context) (net.Conn, error)) *http.Transport {
	return &http.Transport{
		MaxIdleConnsPerHost: 16, MaxConnsPerHost: maxProxied, IdleConnTimeout: time.Minute, ResponseHeaderTimeout: time.Minute,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
	}
}

// newProxy passes requests on to Site.serveForwarded.
func newProxy(down http.RoundTripper) http.Handler {
	return &httputil.ReverseProxy{
		Transport: down, ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { refuseAway(w) },
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", "link"
			r.SetXForwarded()
		},
	}
}

func refuseAway(w http.ResponseWriter) {
	refuse(w, http.StatusServiceUnavailable, "Unavailable", "the machine behind this name does not answer")
}
