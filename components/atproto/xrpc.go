package atproto

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"

	"github.com/bluesky-social/indigo/atproto/atclient"
	"golang.org/x/time/rate"
	"k8s.io/utils/lru"
)

// Refusal returns an XRPC error.
func Refusal(status int, name, format string, args ...any) error {
	return refusal{&atclient.APIError{StatusCode: status, Name: name, Message: fmt.Sprintf(format, args...)}}
}

// A refusal is this server's own answer. What another server answered on the way is never passed on.
type refusal struct{ *atclient.APIError }

func (r refusal) Error() string { return r.Message }

func (r refusal) Unwrap() error { return r.APIError }

// AsRefusal returns what Refusal was given, or nil for any other error.
func AsRefusal(err error) *atclient.APIError {
	own, _ := errors.AsType[refusal](err)
	return own.APIError
}

// WriteJSON answers a request with a value that no cache may keep.
func WriteJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // the caller may have gone
}

// WriteError answers a request with an XRPC error.
func WriteError(w http.ResponseWriter, status int, name, message string) {
	WriteJSON(w, status, atclient.ErrorBody{Name: name, Message: message})
}

// Status returns the HTTP status of an XRPC error, or 0 if err is none.
func Status(err error) int {
	if answer, ok := errors.AsType[*atclient.APIError](err); ok {
		return answer.StatusCode
	}
	return 0
}

// ErrorName returns the name of an XRPC error, such as RecordNotFound.
func ErrorName(err error) string {
	if answer, ok := errors.AsType[*atclient.APIError](err); ok {
		return answer.Name
	}
	return ""
}

// Refused reports whether a peer's answer is one that repeating the call would not change.
func Refused(err error) bool {
	status := Status(err)
	return status/100 == 4 && !slices.Contains([]int{http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests}, status)
}

// Final reports whether an error of this side is one that trying again would not change.
func Final(err error) bool { return Settled(err) || errors.As(err, new(refusal)) }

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

// Admit counts a call, and returns an XRPC error if it is one too many.
func (l *Limiter) Admit(peer string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	bucket, ok := l.peers.Get(peer)
	if !ok {
		bucket = rate.NewLimiter(l.perSecond, l.burst)
		l.peers.Add(peer, bucket)
	}
	if !bucket.(*rate.Limiter).Allow() {
		return Refusal(http.StatusTooManyRequests, "RateLimitExceeded", "at most %g calls a second are taken from one peer", float64(l.perSecond))
	}
	return nil
}

// Server serves XRPC procedures to callers that have a service token.
type Server struct {
	*http.ServeMux

	network            *Network
	audiences          []string
	addresses, callers *Limiter
	log                *slog.Logger
}

// NewServer returns a server that takes tokens for any of the audiences.
func (n *Network) NewServer(audiences []string, log *slog.Logger) *Server {
	return &Server{
		ServeMux: http.NewServeMux(), network: n, audiences: audiences, log: log,
		addresses: NewLimiter(100, 500), callers: NewLimiter(10, 100),
	}
}

// Route serves a pattern with JSON, within the rate of the caller's address.
func (s *Server) Route(pattern string, status int, route func(*http.Request) (any, error)) {
	s.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		address, _, _ := net.SplitHostPort(r.RemoteAddr)
		var answer any
		status, err := status, s.addresses.Admit(address)
		if err == nil {
			answer, err = route(r)
		}
		if err != nil {
			status, answer = s.describe(r, err)
		}
		WriteJSON(w, status, answer)
	})
}

func (s *Server) describe(r *http.Request, err error) (int, atclient.ErrorBody) {
	if own := AsRefusal(err); own != nil {
		return own.StatusCode, atclient.ErrorBody{Name: own.Name, Message: own.Message}
	}
	if Settled(err) {
		return http.StatusBadRequest, atclient.ErrorBody{Name: "InvalidRequest", Message: err.Error()}
	}
	// The cause may name this machine's addresses.
	s.log.Warn("a call could not be answered", "path", r.URL.Path, "err", err)
	return http.StatusServiceUnavailable, atclient.ErrorBody{Name: "Unavailable", Message: "a record could not be read or written: try again"}
}

// Procedure serves a method. handle gets the DID that the caller has proved.
func Procedure[In, Out any](s *Server, method string, status int, handle func(ctx context.Context, caller string, input In) (Out, error)) {
	s.Route("POST /xrpc/"+method, status, func(r *http.Request) (any, error) {
		caller, err := s.network.Authenticate(r, method, TokenRules{Audiences: s.audiences})
		if err != nil {
			return nil, err
		}
		if err := s.callers.Admit(caller); err != nil {
			return nil, err
		}
		var input In
		body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, MaxBody))
		if err == nil {
			err = json.Unmarshal(body, &input)
		}
		if err != nil {
			return nil, Refusal(http.StatusBadRequest, "InvalidRequest", "expected a JSON object of at most %d bytes: %.200s", MaxBody, err)
		}
		return handle(r.Context(), caller, input)
	})
}
