package ingress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
)

const (
	// maxRequests is how many requests and WebSockets one cluster's apps have open together.
	maxRequests = 256
	// maxTries is how many pods are asked to take a connection for one request.
	maxTries = 3
	// answerTimeout runs from the end of a request to the start of its answer.
	answerTimeout = 5 * time.Minute
)

var errUnreached = errors.New("the pod took no connection")

// A proxy passes visitors' requests on to one cluster's pods.
type proxy struct {
	transport *http.Transport
	requests  chan struct{}
	timeout   time.Duration
	log       *log.Logger
}

func newProxy(dial func(context.Context, netip.AddrPort) (net.Conn, error), log *slog.Logger) *proxy {
	return &proxy{
		requests: make(chan struct{}, maxRequests), timeout: stallTimeout, log: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		transport: &http.Transport{
			DisableCompression: true, MaxIdleConns: 64, MaxIdleConnsPerHost: 64, MaxConnsPerHost: maxRequests, IdleConnTimeout: time.Minute,
			ResponseHeaderTimeout: answerTimeout, MaxResponseHeaderBytes: 64 << 10,
			DialContext: func(ctx context.Context, _, address string) (conn net.Conn, err error) {
				pod, err := netip.ParseAddrPort(address)
				if err == nil {
					conn, err = dial(ctx, pod)
				}
				if err != nil {
					return nil, fmt.Errorf("%w: %w", errUnreached, err)
				}
				return conn, nil
			},
		},
	}
}

// page answers a visitor, who may be anyone, so it names nothing inside the cluster.
func page(w http.ResponseWriter, status int, what, forOwner string) {
	text := fmt.Sprintf("%d %s\n\n%s", status, http.StatusText(status), what)
	if forOwner != "" {
		text += "\nIf the app is yours: " + forOwner
	}
	w.Header().Set("Cache-Control", "no-store")
	http.Error(w, text, status)
}

func (p *proxy) serve(w http.ResponseWriter, r *http.Request, site *routes.Site) {
	switch backend := site.Match(r.URL.Path); {
	case !routes.Plain(r.URL.Path):
		page(w, http.StatusBadRequest, `A path starts with "/", and has no "." or ".." between its slashes.`, "")
	case backend == nil:
		page(w, http.StatusNotFound, "This app has nothing at that path.", "`kubectl describe ingress` lists its paths.")
	case backend.Protected:
		page(w, http.StatusForbidden, "This part of the app is not served.", "`kubectl describe ingress` says why.")
	case len(backend.Pods) == 0:
		page(w, http.StatusServiceUnavailable, "This app is not running. Try again later.",
			"its Service has no ready pod. `kubectl describe ingress` and `kubectl get pods` say why.")
	default:
		select {
		case p.requests <- struct{}{}:
			defer func() { <-p.requests }()
			p.forward(w, r, backend.Pods)
		default:
			w.Header().Set("Retry-After", "1")
			page(w, http.StatusServiceUnavailable, "This app is busy. Try again.", fmt.Sprintf("a cluster has at most %d requests open at once.", maxRequests))
		}
	}
}

func (p *proxy) forward(w http.ResponseWriter, r *http.Request, pods []netip.AddrPort) {
	v := &exchange{ResponseWriter: w, ReadCloser: r.Body, timeout: p.timeout, control: http.NewResponseController(w)}
	defer v.end()
	v.set((*http.ResponseController).SetReadDeadline, time.Time{})
	r = r.WithContext(r.Context())
	r.Body = v
	(&httputil.ReverseProxy{
		Transport: balancer{p.transport, pods}, ErrorLog: p.log,
		Rewrite: func(r *httputil.ProxyRequest) {
			// Nothing here reads the query, so it goes as it came.
			r.Out.URL.Scheme, r.Out.URL.RawQuery = "http", r.In.URL.RawQuery
			for name := range r.Out.Header {
				// Some servers read an underscore as a dash.
				if dashed := strings.ToLower(strings.ReplaceAll(name, "_", "-")); strings.HasPrefix(dashed, "x-forwarded-") || dashed == "x-real-ip" {
					delete(r.Out.Header, name)
				}
			}
			// After an upgrade to HTTP/2, further requests would pass no rule.
			if strings.Contains(strings.ToLower(r.Out.Header.Get("Upgrade")), "h2c") {
				r.Out.Header.Del("Upgrade")
				r.Out.Header.Del("Connection")
			}
			r.SetXForwarded()
			routes.ScrubRequest(r.Out.Header)
		},
		ModifyResponse: func(answer *http.Response) error {
			routes.ScrubResponse(answer.Header)
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if p.log.Print(err); errors.Is(err, errUnreached) {
				page(w, http.StatusServiceUnavailable, "This app cannot be reached. Try again later.",
					"its pod does not listen on the Service's target port, or its node's link is down.")
			} else {
				page(w, http.StatusBadGateway, "This app gave no answer.", "it must speak HTTP/1.1 without TLS. `kubectl logs` may say more.")
			}
		},
	}).ServeHTTP(v, r)
}

// A balancer sends a request to a random pod, and on to the next if that takes no connection.
type balancer struct {
	transport http.RoundTripper
	pods      []netip.AddrPort
}

func (b balancer) RoundTrip(r *http.Request) (answer *http.Response, err error) {
	first := rand.N(len(b.pods))
	for try := range min(len(b.pods), maxTries) {
		out, url := *r, *r.URL
		out.URL, url.Host = &url, b.pods[(first+try)%len(b.pods)].String()
		if r.Body != nil {
			out.Body = io.NopCloser(r.Body) // a try that fails closes it
		}
		if answer, err = b.transport.RoundTrip(&out); !errors.Is(err, errUnreached) {
			break
		}
	}
	return answer, err
}

// stallTimeout is how long a visitor may leave an upload or an answer where it is. Either may take any time in all.
const stallTimeout = 2 * time.Minute

// An exchange is one request's two directions, each with a deadline while it waits for the visitor.
type exchange struct {
	http.ResponseWriter
	io.ReadCloser
	timeout time.Duration

	mu sync.Mutex
	// control is nil after the handler, which the transport's last read may outlast.
	control *http.ResponseController
}

func (v *exchange) set(deadline func(*http.ResponseController, time.Time) error, at time.Time) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.control != nil {
		_ = deadline(v.control, at) // the connection has ended
	}
}

func (v *exchange) Read(p []byte) (int, error) {
	v.set((*http.ResponseController).SetReadDeadline, time.Now().Add(v.timeout))
	n, err := v.ReadCloser.Read(p)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		v.set((*http.ResponseController).SetReadDeadline, time.Time{})
	}
	return n, err
}

// WriteHeader scrubs the 1xx answers, which ReverseProxy passes on without ModifyResponse.
func (v *exchange) WriteHeader(status int) {
	if status < http.StatusOK {
		routes.ScrubResponse(v.Header())
	}
	v.ResponseWriter.WriteHeader(status)
}

func (v *exchange) Write(p []byte) (int, error) {
	v.set((*http.ResponseController).SetWriteDeadline, time.Now().Add(v.timeout))
	defer v.set((*http.ResponseController).SetWriteDeadline, time.Time{})
	return v.ResponseWriter.Write(p)
}

func (v *exchange) FlushError() error {
	v.set((*http.ResponseController).SetWriteDeadline, time.Now().Add(v.timeout))
	defer v.set((*http.ResponseController).SetWriteDeadline, time.Time{})
	return http.NewResponseController(v.ResponseWriter).Flush()
}

func (v *exchange) Unwrap() http.ResponseWriter { return v.ResponseWriter }

func (v *exchange) end() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.control = nil
}
