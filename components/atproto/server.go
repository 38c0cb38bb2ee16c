package atproto

import (
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net"
	"net/http"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// Server serves XRPC procedures to callers that have a service token.
type Server struct {
	http.Handler

	mux                xrpc.Mux
	network            *Network
	audiences          []string
	addresses, callers *xrpc.Limiter
}

// NewServer returns a server that takes tokens for any of the audiences.
func (n *Network) NewServer(audiences []string, log *slog.Logger) *Server {
	mux := xrpc.Mux{ServeMux: http.NewServeMux(), Log: log, Internal: &refusal.Error{
		Status: http.StatusServiceUnavailable, Name: "Unavailable", Message: "a record could not be read or written: try again",
	}}
	return &Server{Handler: mux, mux: mux, network: n, audiences: audiences, addresses: xrpc.NewLimiter(100, 500), callers: xrpc.NewLimiter(10, 100)}
}

// Route serves a pattern with JSON, within the rate of the caller's address.
func (s *Server) Route(pattern string, status int, route func(*http.Request) (any, error)) {
	s.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		address, _, _ := net.SplitHostPort(r.RemoteAddr)
		var answer any
		err := s.addresses.Admit(address)
		if err == nil {
			answer, err = route(r)
		}
		if err == nil {
			xrpc.WriteJSON(w, status, answer)
			return
		}
		// A record that is missing or invalid is the caller's fault.
		if Settled(err) && refusal.As(err) == nil {
			err = xrpc.Invalid("%v", err)
		} else if HeldBack(err) != nil {
			err = refusal.Named(http.StatusTooManyRequests, "RateLimitExceeded", "too little is left of a PDS's rate limit: try again later")
		}
		w.Header().Set("Cache-Control", "no-store")
		s.mux.Fail(w, r, err)
	})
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
			return nil, xrpc.Invalid("expected a JSON object of at most %d bytes: %.200s", MaxBody, err)
		}
		return handle(r.Context(), caller, input)
	})
}
