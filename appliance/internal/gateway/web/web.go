//go:build linux

// Package web is a gateway's HTTP face: the XRPC methods, the same for a browser, and the ways to sign in.
package web

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/lexicons"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// The limits of one request.
const (
	maxBody     = 64 << 10
	maxManifest = 1<<20 + maxBody
	// callTimeout turns a database that is away into an answer. clusterTimeout leaves time for a wake.
	callTimeout    = 20 * time.Second
	clusterTimeout = 90 * time.Second
)

// Options describe a server.
type Options struct {
	Service *service.Service
	Origin  string
	// OAuthKey is nil for a gateway that serves XRPC alone.
	OAuthKey []byte
	// SSH returns the URL of the gateway's SshGateway, or "".
	SSH func(context.Context) string
	Log *slog.Logger
}

type server struct {
	Options
	mux                         *http.ServeMux
	addresses, callers, signIns *xrpc.Limiter
	// pending has the sign-ins and logins that wait for their users.
	pending *cache.LRUExpireCache
}

// Mount adds a gateway's routes to a mux. Streams end when their requests' contexts do.
func Mount(mux *http.ServeMux, o Options) error {
	s := &server{
		Options: o, mux: mux, pending: cache.NewLRUExpireCache(maxPending),
		addresses: xrpc.NewLimiter(100, 500), callers: xrpc.NewLimiter(10, 100), signIns: xrpc.NewLimiter(0.5, 20),
	}
	s.mountMethods()
	s.route("/xrpc/", func(http.ResponseWriter, *http.Request) (any, error) {
		return nil, refusal.Named(http.StatusNotImplemented, "MethodNotImplemented", "there is no such method: /lexicons/ lists them")
	})
	mux.Handle("GET /lexicons/", http.StripPrefix("/lexicons", http.FileServerFS(lexicons.Files())))
	if o.OAuthKey == nil {
		return nil
	}
	s.route("GET /.well-known/did.json", s.document)
	s.mountAccount()
	s.mountLogin()
	return s.mountSignIn()
}

func (s *server) document(http.ResponseWriter, *http.Request) (any, error) {
	return identity.DIDDocument{
		DID: syntax.DID(atproto.WebDID(s.Origin)), AlsoKnownAs: []string{trust.AgentOf + accounts.Operator(s.Service.Gateway())},
		Service: []identity.DocService{{ID: "#gateway", Type: "ClusterGateway", ServiceEndpoint: s.Origin}},
	}, nil
}

// audiences has the origin's name without its port too, since a PDS mints no token for a did:web with one.
func (s *server) audiences() []string {
	g := s.Service.Gateway()
	if g.Spec.Profile == api.ProfileRequester {
		return []string{g.Status.DID}
	}
	origin, _ := url.Parse(s.Origin) // the site was opened under it
	web := atproto.WebDID(s.Origin)
	return []string{g.Status.DID, web, web + "#gateway", "did:web:" + origin.Hostname()}
}

func addressOf(r *http.Request) string {
	address, _, _ := net.SplitHostPort(r.RemoteAddr)
	return address
}

// A handler returns what is sent as JSON, or nil if it has written the answer itself.
type handler func(http.ResponseWriter, *http.Request) (any, error)

// route serves a pattern, within the rate of the caller's address.
func (s *server) route(pattern string, serve handler) {
	s.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cross-Origin-Resource-Policy", "same-origin")
		defer func() {
			if fault := recover(); fault != nil {
				s.Log.Error("an XRPC handler panicked", "path", r.URL.Path, "panic", fault)
				xrpc.WriteError(w, http.StatusInternalServerError, "InternalError", "internal error")
			}
		}()
		var answer any
		err := s.addresses.Admit(addressOf(r))
		if err == nil {
			answer, err = serve(w, r)
		}
		if err != nil {
			s.fail(w, r, err)
		} else if answer != nil {
			xrpc.WriteJSON(w, http.StatusOK, answer)
		}
	})
}

func (s *server) fail(w http.ResponseWriter, r *http.Request, err error) {
	w.Header().Set("Cache-Control", "no-store")
	if errors.Is(err, atproto.ErrGrantEnded) {
		err = refusal.Named(http.StatusForbidden, "GrantEnded", "your account's server has ended this gateway's grant: sign in again, which keeps your kubeconfigs")
	}
	if refused := refusal.As(err); refused != nil && refused.Status == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "5")
	}
	unavailable := &refusal.Error{Status: http.StatusServiceUnavailable, Name: "ClusterUnavailable", Message: "your identity or your cluster cannot be read now: try again"}
	xrpc.Mux{Log: s.Log, Internal: unavailable}.Fail(w, r, err)
}

// input reads the parameters of a GET, or else the body. Fields that it does not know are left for later versions.
func input[In any](r *http.Request, limit int64) (in In, err error) {
	var text []byte
	if r.Method == http.MethodGet {
		parameters := map[string]string{}
		for name, values := range r.URL.Query() {
			parameters[name] = values[0]
		}
		text, err = json.Marshal(parameters)
	} else {
		text, err = io.ReadAll(http.MaxBytesReader(nil, r.Body, limit))
	}
	if err == nil && len(text) > 0 {
		err = json.Unmarshal(text, &in)
	}
	if err != nil {
		return in, xrpc.Invalid("expected the input that /lexicons/ describes, in at most %d bytes: %.200s", limit, err)
	}
	return in, nil
}

// limited returns the handler of a route that has a caller and a typed input of at most limit bytes.
func limited[In, Out any](who authenticator, do func(context.Context, service.Caller, In) (Out, error), limit int64, timeout time.Duration) handler {
	return func(_ http.ResponseWriter, r *http.Request) (any, error) {
		// A change goes through even if its caller hangs up.
		ctx := r.Context()
		if r.Method != http.MethodGet {
			ctx = context.WithoutCancel(ctx)
		}
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		caller, err := who(r.WithContext(ctx))
		if err != nil {
			return nil, err
		}
		in, err := input[In](r, limit)
		if err != nil {
			return nil, err
		}
		return do(ctx, caller, in)
	}
}

// usual is limited with the usual limits.
func usual[In, Out any](who authenticator, do func(context.Context, service.Caller, In) (Out, error)) handler {
	return limited(who, do, maxBody, callTimeout)
}
