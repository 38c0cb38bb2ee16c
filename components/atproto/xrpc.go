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
	"strings"
	"sync"
	"time"

	"github.com/bluesky-social/indigo/atproto/atclient"
	"github.com/bluesky-social/indigo/atproto/auth"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/golang-jwt/jwt/v5"
	"golang.org/x/time/rate"
	"k8s.io/utils/lru"
)

// MaxToken bounds a bearer token.
const MaxToken = 8192

// The slack that a service token's times get.
const (
	expirySlack = 5 * time.Second
	issueSlack  = 30 * time.Second
)

// Refusal returns an XRPC error.
func Refusal(status int, name, format string, args ...any) error {
	return refusal{&atclient.APIError{StatusCode: status, Name: name, Message: fmt.Sprintf(format, args...)}}
}

// A refusal is this server's own answer. What another server answered on the way is never passed on.
type refusal struct{ *atclient.APIError }

func (r refusal) Error() string { return r.Message }

func (r refusal) Unwrap() error { return r.APIError }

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
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(answer) // the caller may have gone
	})
}

func (s *Server) describe(r *http.Request, err error) (int, atclient.ErrorBody) {
	if own, ok := errors.AsType[refusal](err); ok {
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
		caller, err := s.authenticate(r, method)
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

// Bearer returns a request's token, or "" if it has none of a bearable size.
func Bearer(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") || len(token) > MaxToken {
		return ""
	}
	return token
}

// authenticate never remembers a token's id: peers use one token for many calls.
func (s *Server) authenticate(r *http.Request, method string) (string, error) {
	refuse := func(format string, args ...any) (string, error) {
		return "", Refusal(http.StatusUnauthorized, "Unauthorized", format, args...)
	}
	// indigo checks for one audience, with one slack for both times, so those are looked at first.
	var claims jwt.RegisteredClaims
	if _, _, err := jwt.NewParser().ParseUnverified(Bearer(r), &claims); err != nil {
		return refuse("send a service token as Authorization: Bearer")
	}
	ours := slices.IndexFunc(claims.Audience, func(audience string) bool { return slices.Contains(s.audiences, audience) })
	if ours < 0 {
		return refuse("the token is not for %s", s.audiences[0])
	}
	if claims.ExpiresAt == nil || time.Since(claims.ExpiresAt.Time) > expirySlack {
		return refuse("the token has expired, or does not say when it does")
	}
	// A directory that is away is no reason for the caller to give up.
	if _, err := s.network.Identity(r.Context(), claims.Issuer); !Settled(err) && strings.HasPrefix(claims.Issuer, "did:plc:") {
		return "", err
	} else if err != nil {
		return refuse("the token's issuer cannot be resolved")
	}
	validator := auth.ServiceAuthValidator{Audience: claims.Audience[ours], Dir: s.network.directory, TimestampLeeway: issueSlack}
	caller, err := validator.Validate(r.Context(), Bearer(r), new(syntax.NSID(method)))
	if err != nil {
		return refuse("the token is not its issuer's, or not valid now for %s", method)
	}
	return caller.String(), nil
}
