//go:build linux

package server

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"time"

	"github.com/berth/berth/internal/refusal"
)

// The limits of one vault.
const (
	requestRate  = 20
	requestBurst = 100
	maxInFlight  = 4
	maxBody      = 1 << 20
	// A row's path holds each segment encrypted, and must fit PostgreSQL's index.
	maxPath     = 400
	maxSegments = 16
	maxBytes    = 64 << 20
	maxRows     = 20_000
)

// An action is what a request of the owner's would do.
type action struct {
	// changes is true if it may change the secret named key, and grows if it may add to the database.
	changes, grows bool
	key            string
}

// classify admits the secrets engine and what a client asks before it uses that. Some of the rest, such as a change of the
// unseal key, needs no token, so the policy alone would not do.
func classify(method, target string) (action, error) {
	if len(target) > maxPath || strings.Count(target, "/") > maxSegments {
		return action{}, refusal.New(http.StatusRequestURITooLong, "a request's path has at most %d bytes and %d segments: choose a shorter key", maxPath, maxSegments)
	}
	reads := method == http.MethodGet || method == "LIST"
	inMount, isMount := strings.CutPrefix(target, "/v1/"+Mount+"/")
	verb, key, _ := strings.Cut(inMount, "/")
	switch {
	case path.Clean(target) != strings.TrimSuffix(target, "/"):
		return action{}, refusal.New(http.StatusBadRequest, "a key has no empty segment, and none that is . or ..")
	case isMount && !reads:
		return action{changes: true, grows: method != http.MethodDelete && verb != "delete" && verb != "destroy", key: key}, nil
	case isMount, reads && (target == "/v1/sys/seal-status" || target == "/v1/sys/leader" || strings.HasPrefix(target+"/", "/v1/sys/internal/ui/mounts/"+Mount+"/")):
		return action{}, nil
	}
	return action{}, refusal.New(http.StatusForbidden, "this vault offers only the KV mount %s/: use `bao kv put %[1]s/KEY NAME=VALUE`", Mount)
}

// Access returns what a request would do to which key, in the verbs of Kubernetes. inMount is false if it concerns none.
// The engine's own settings have the empty key.
func Access(r *http.Request) (verb, key string, inMount bool) {
	rest, inMount := strings.CutPrefix(r.URL.Path, "/v1/"+Mount+"/")
	operation, key, _ := strings.Cut(rest, "/")
	switch {
	case r.Method == "LIST" || r.Method == http.MethodGet && (r.URL.Query().Has("list") || r.URL.Query().Has("scan")):
		return "list", strings.TrimSuffix(key, "/") + "/", inMount
	case r.Method == http.MethodGet:
		return "get", key, inMount
	case r.Method == http.MethodDelete || operation == "delete" || operation == "destroy":
		return "delete", key, inMount
	}
	return "update", key, inMount
}

func (u usage) roomFor(size int) error {
	if u.bytes+int64(size) > maxBytes || u.rows >= maxRows {
		return refusal.New(http.StatusRequestEntityTooLarge, "the vault is full at %d MiB or %d entries: make room with `bao kv metadata delete` or `bao kv destroy`", maxBytes>>20, maxRows)
	}
	return nil
}

// Refuse answers as OpenBao would, so that its client shows the message.
func Refuse(w http.ResponseWriter, code int, message string) {
	if code == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "1")
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(map[string][]string{"errors": {message}}) // the client may have gone
}

// ServeHTTP passes a request on with the owner's token, which never leaves the daemon. The caller has authorised it.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	if err := s.pass(w, r.WithContext(ctx)); err != nil {
		refused := cmp.Or(refusal.As(err), &refusal.Error{Status: http.StatusServiceUnavailable, Message: "the vault did not answer: try again"})
		Refuse(w, refused.Status, refused.Message)
	}
}

func (s *Server) pass(w http.ResponseWriter, r *http.Request) (failed error) {
	ctx := r.Context()
	act, err := classify(r.Method, r.URL.Path)
	if err != nil {
		return err
	}
	if !s.requests.Allow() {
		return refusal.New(http.StatusTooManyRequests, "the vault accepts at most %d requests a second: slow down", requestRate)
	}
	select {
	case s.turns <- struct{}{}:
		defer func() { <-s.turns }()
	case <-ctx.Done():
		return ctx.Err()
	}
	body, err := readBody(w, r)
	if err != nil {
		return err
	}
	for errors.Is(s.State().Err, ErrStarting) && ctx.Err() == nil {
		time.Sleep(pollInterval)
	}
	if s.State().Err != nil {
		return refusal.New(http.StatusServiceUnavailable, "%v", errAway)
	}
	if act.grows {
		used, err := s.measure(ctx)
		if err := errors.Join(err, used.roomFor(len(body))); err != nil {
			return err
		}
	}
	if act.changes {
		// A write whose answer is lost may have been made.
		defer s.options.Written(act.key)
	}
	proxy := httputil.ReverseProxy{
		Transport: s.transport, ErrorLog: slog.NewLogLogger(s.options.Log.Handler(), slog.LevelDebug),
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL, p.Out.Host = &url.URL{Scheme: "https", Host: serverName, Path: r.URL.Path, RawQuery: p.Out.URL.RawQuery}, ""
			// Other headers could ask for a wrapped answer, which is stored, or for a namespace.
			p.Out.Header = http.Header{"X-Vault-Token": {*s.token.Load()}, "Content-Type": r.Header["Content-Type"]}
			if p.Out.Body, p.Out.ContentLength, p.Out.TransferEncoding = nil, int64(len(body)), nil; len(body) > 0 {
				p.Out.Body = io.NopCloser(bytes.NewReader(body))
			}
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) { failed = err },
	}
	proxy.ServeHTTP(w, r)
	return failed
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	// A client that stalls would keep its turn. A writer without deadlines has no client.
	stop := context.AfterFunc(r.Context(), func() { _ = http.NewResponseController(w).SetReadDeadline(time.Now()) })
	defer stop()
	body, err := io.ReadAll(io.LimitReader(r.Body, maxBody+1))
	if len(body) > maxBody {
		return nil, refusal.New(http.StatusRequestEntityTooLarge, "a secret has at most %d MiB: split it", maxBody>>20)
	}
	return body, err
}
