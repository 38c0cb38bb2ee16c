// Package xrpc is the server's side of XRPC, the AT Protocol's HTTP API: routes, inputs, errors and rate limits.
package xrpc

import (
	"cmp"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"strconv"
	"sync"

	"golang.org/x/time/rate"
	"k8s.io/utils/lru"

	"github.com/berth/berth/internal/refusal"
)

// MaxBody is the largest request.
const MaxBody = 2 << 20

// Refuse returns a 400 with an error's name.
func Refuse(name, format string, args ...any) error {
	return refusal.Named(http.StatusBadRequest, name, format, args...)
}

// Invalid returns the refusal of a malformed request.
func Invalid(format string, args ...any) error { return Refuse("InvalidRequest", format, args...) }

// Forbidden returns a 403.
func Forbidden(format string, args ...any) error {
	return refusal.Named(http.StatusForbidden, "Forbidden", format, args...)
}

// CAR is an answer that is a content archive, not JSON.
type CAR []byte

// Mux routes one service's requests.
type Mux struct {
	*http.ServeMux
	Log *slog.Logger
	// Internal is the answer to an error that is no refusal. Nil means a 500.
	Internal *refusal.Error
}

// NewMux returns a service that answers MethodNotImplemented until it is given methods.
func NewMux(log *slog.Logger) Mux {
	m := Mux{ServeMux: http.NewServeMux(), Log: log}
	m.Route("/xrpc/", func(r *http.Request) (any, error) {
		return nil, refusal.Named(http.StatusNotImplemented, "MethodNotImplemented", "this server does not serve %s %.100s", r.Method, r.URL.Path)
	})
	return m
}

// Query serves a method of com.atproto by GET.
func (m Mux) Query(method string, answer func(*http.Request) (any, error)) {
	m.Route("GET /xrpc/com.atproto."+method, answer)
}

// Procedure serves a method of com.atproto by POST.
func (m Mux) Procedure(method string, answer func(*http.Request) (any, error)) {
	m.Route("POST /xrpc/com.atproto."+method, answer)
}

// Route serves a pattern.
func (m Mux) Route(pattern string, answer func(*http.Request) (any, error)) {
	m.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, MaxBody)
		body, err := answer(r)
		if err != nil {
			m.Fail(w, r, err)
			return
		}
		switch body := body.(type) {
		case CAR:
			w.Header().Set("Content-Type", "application/vnd.ipld.car")
			_, _ = w.Write(body)
		case string:
			w.Header().Set("Content-Type", "text/plain")
			_, _ = w.Write([]byte(body))
		default:
			send(w, http.StatusOK, body)
		}
	})
}

// Fail answers with an error. Only a refusal with a name was written for an XRPC caller. Any other error, such as what
// a peer answered on the way, may name this machine's files and addresses, and goes only to the log.
func (m Mux) Fail(w http.ResponseWriter, r *http.Request, err error) {
	refused := refusal.As(err)
	if refused == nil || refused.Name == "" {
		if r.Context().Err() == nil {
			m.Log.Warn("cannot answer an XRPC request", "path", r.URL.Path, "err", err)
		}
		refused = cmp.Or(m.Internal, &refusal.Error{Status: http.StatusInternalServerError, Name: "InternalServerError", Message: "the daemon's log has the cause"})
	}
	send(w, refused.Status, refused)
}

// WriteJSON answers a request with a value that no cache may keep.
func WriteJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Cache-Control", "no-store")
	send(w, status, value)
}

// WriteError answers a request with an error that no cache may keep.
func WriteError(w http.ResponseWriter, status int, name, message string) {
	WriteJSON(w, status, refusal.Error{Name: name, Message: message})
}

func send(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the caller may have gone
}

// Input reads a request's JSON.
func Input[T any](r *http.Request) (input T, err error) {
	if err = json.NewDecoder(r.Body).Decode(&input); errors.As(err, new(*http.MaxBytesError)) {
		return input, refusal.Named(http.StatusRequestEntityTooLarge, "PayloadTooLarge", "a request has at most 2 MiB")
	} else if err != nil {
		return input, Invalid("the body is not the JSON that this method takes: %v", err)
	}
	return input, nil
}

// Param reads a required parameter with one of the syntax package's parsers.
func Param[T any](r *http.Request, name string, parse func(string) (T, error)) (T, error) {
	value, err := parse(r.URL.Query().Get(name))
	if err != nil {
		return value, Invalid("%s: %.200s", name, err)
	}
	return value, nil
}

// Number reads an optional parameter from least to most.
func Number(r *http.Request, name string, unset, least, most int64) (int64, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return unset, nil
	}
	value, err := strconv.ParseInt(text, 10, 64)
	if err != nil || value < least || value > most {
		return 0, Invalid("%s must be a whole number from %d to %d", name, least, most)
	}
	return value, nil
}

// A Limiter gives each peer a rate of its own. It is safe for concurrent use.
type Limiter struct {
	perSecond rate.Limit
	burst     int
	mu        sync.Mutex
	peers     *lru.Cache
}

// NewLimiter remembers the last 4,096 peers.
func NewLimiter(perSecond rate.Limit, burst int) *Limiter {
	return &Limiter{perSecond: perSecond, burst: burst, peers: lru.New(4096)}
}

// Admit counts a call, and returns a refusal if it is one too many.
func (l *Limiter) Admit(peer string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	bucket, ok := l.peers.Get(peer)
	if !ok {
		bucket = rate.NewLimiter(l.perSecond, l.burst)
		l.peers.Add(peer, bucket)
	}
	if !bucket.(*rate.Limiter).Allow() {
		return refusal.Named(http.StatusTooManyRequests, "RateLimitExceeded", "at most %g calls a second are accepted from one peer", float64(l.perSecond))
	}
	return nil
}
