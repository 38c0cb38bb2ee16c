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
	"strings"
	"time"

	"golang.org/x/time/rate"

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
	http1, http2 *http.Transport
	requests     chan struct{}
	// passwords has room for the one that is being checked, and checks limits how many are.
	passwords chan struct{}
	checks    *rate.Limiter
	timeout   time.Duration
	log       *log.Logger
}

func newProxy(dial func(context.Context, netip.AddrPort) (net.Conn, error), log *slog.Logger) *proxy {
	p := &proxy{
		requests: make(chan struct{}, maxRequests), passwords: make(chan struct{}, 1), checks: rate.NewLimiter(2, 20),
		timeout: stallTimeout, log: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		http1: &http.Transport{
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
	p.http2 = p.http1.Clone()
	// With a limit, net/http miscounts HTTP/2 connections and panics. The requests are limited already.
	p.http2.MaxConnsPerHost = 0
	p.http2.Protocols = new(http.Protocols)
	p.http2.Protocols.SetUnencryptedHTTP2(true)
	return p
}

func (p *proxy) closeIdle() {
	p.http1.CloseIdleConnections()
	p.http2.CloseIdleConnections()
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

// admit returns the backend that a visitor may reach, or else answers.
func (p *proxy) admit(w http.ResponseWriter, r *http.Request, site *routes.Site) *routes.Backend {
	visitor, _ := netip.ParseAddrPort(r.RemoteAddr) // no guard admits one without an address
	switch backend := site.Match(r.URL.Path); {
	case !routes.Plain(r.URL.Path):
		page(w, http.StatusBadRequest, `A path starts with "/", and has no "." or ".." between its slashes.`, "")
	case backend == nil:
		page(w, http.StatusNotFound, "This app has nothing at that path.", "`kubectl describe ingress` lists its paths.")
	case backend.Protected:
		page(w, http.StatusForbidden, "This part of the app is not served.", "`kubectl describe ingress` says why.")
	case backend.Guard != nil && !backend.Guard.Admits(visitor.Addr()):
		page(w, http.StatusForbidden, "This app is not open to your address.", "")
	case backend.Guard == nil || backend.Guard.Realm == "" || p.checkPassword(w, r, backend.Guard):
		return backend
	}
	return nil
}

// checkPassword answers unless it is right.
func (p *proxy) checkPassword(w http.ResponseWriter, r *http.Request, guard *routes.Guard) bool {
	user, password, given := r.BasicAuth()
	if given && guard.Knows(user, password) {
		return true
	} else if given && !p.checks.Allow() {
		w.Header().Set("Retry-After", "1")
		page(w, http.StatusTooManyRequests, "Too many passwords are being tried. Try again.", "")
		return false
	} else if given {
		p.passwords <- struct{}{}
		defer func() { <-p.passwords }()
		if guard.Knows(user, password) || guard.Check(user, password) {
			return true
		}
	}
	w.Header().Set("WWW-Authenticate", fmt.Sprintf("Basic realm=%+.200q", guard.Realm))
	page(w, http.StatusUnauthorized, "This app needs a user name and a password.", "")
	return false
}

// try reports whether it has answered. With patient, it leaves a request unanswered that no pod takes.
func (p *proxy) try(w http.ResponseWriter, r *http.Request, site *routes.Site, patient bool) bool {
	switch backend := p.admit(w, r, site); {
	case backend == nil:
	case len(backend.Pods) == 0 && patient:
		return false
	case len(backend.Pods) == 0:
		page(w, http.StatusServiceUnavailable, "This app is not running. Try again later.",
			"its Service has no ready pod. `kubectl describe ingress` and `kubectl get pods` say why.")
	default:
		select {
		case p.requests <- struct{}{}:
			defer func() { <-p.requests }()
			return p.forward(w, r, backend, patient)
		default:
			w.Header().Set("Retry-After", "1")
			page(w, http.StatusServiceUnavailable, "This app is busy. Try again.", fmt.Sprintf("a cluster has at most %d requests open at once.", maxRequests))
		}
	}
	return true
}

// isGRPC leaves out gRPC-Web, which servers take over HTTP/1.1.
func isGRPC(r *http.Request) bool {
	kind := r.Header.Get("Content-Type")
	return r.ProtoMajor == 2 && (kind == "application/grpc" || strings.HasPrefix(kind, "application/grpc+"))
}

func (p *proxy) forward(w http.ResponseWriter, r *http.Request, backend *routes.Backend, patient bool) (answered bool) {
	// A stream of gRPC may rest for any time.
	v := &exchange{ResponseWriter: w, Reader: r.Body, timeout: p.timeout, resting: isGRPC(r), control: http.NewResponseController(w)}
	defer v.end()
	v.set((*http.ResponseController).SetReadDeadline, time.Time{})
	r = r.WithContext(r.Context())
	r.Body, answered = io.NopCloser(v), true
	transport := p.http1
	if isGRPC(r) || backend.HTTP2 && r.Header.Get("Upgrade") == "" {
		transport = p.http2
	}
	(&httputil.ReverseProxy{
		Transport: balancer{transport, backend.Pods}, ErrorLog: p.log,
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
			if p.log.Print(err); errors.Is(err, errUnreached) && patient {
				answered = false
			} else if errors.Is(err, errUnreached) {
				page(w, http.StatusServiceUnavailable, "This app cannot be reached. Try again later.",
					"its pod does not listen on the Service's target port, or its node's link is down.")
			} else {
				page(w, http.StatusBadGateway, "This app gave no answer.", "it must speak HTTP/1.1, or for gRPC HTTP/2, without TLS. `kubectl logs` may say more.")
			}
		},
	}).ServeHTTP(v, r)
	return answered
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
