//go:build linux

package web

import (
	"errors"
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/samesite"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

const (
	sessionCookie = samesite.CookiePrefix + "session"
	maxTokenLife  = 5 * time.Minute
)

// An authenticator returns a request's caller, or refuses.
type authenticator func(*http.Request) (service.Caller, error)

func unauthorized(format string, args ...any) error {
	return refusal.Named(http.StatusUnauthorized, "Unauthorized", format, args...)
}

// bearer takes a service token for one method, or a token of this gateway's. It never looks at a cookie.
func (s *server) bearer(method string) authenticator {
	return func(r *http.Request) (service.Caller, error) {
		if tenant.IsToken(atproto.Bearer(r)) {
			return s.carried(r)
		}
		did, err := s.Service.Network.Authenticate(r, method, atproto.TokenRules{Audiences: s.audiences(), MaxLifetime: maxTokenLife, AwaitWeb: true})
		switch g := s.Service.Gateway(); {
		case err != nil:
			return service.Caller{}, err
		case api.CheckDID(did) != nil:
			return service.Caller{}, unauthorized("%v", api.CheckDID(did))
		case g.Spec.Profile == api.ProfileRequester && did != g.Status.DID:
			return service.Caller{}, xrpc.Forbidden("this gateway serves only %s", g.Status.DID)
		}
		return service.Caller{DID: did}, s.callers.Admit(did)
	}
}

// carried takes the token of a command line or of a CI job.
func (s *server) carried(r *http.Request) (service.Caller, error) {
	token, err := tenant.ParseToken(atproto.Bearer(r))
	if err != nil {
		return service.Caller{}, unauthorized("%v", err)
	}
	return s.holder(r, token.Secret, records.LoginToken, records.CIToken)
}

// session takes a browser's cookie, or a token.
func (s *server) session(r *http.Request) (service.Caller, error) {
	if atproto.Bearer(r) != "" {
		return s.carried(r)
	}
	return s.browser(r)
}

// account is session for what a CI job may not do.
func (s *server) account(r *http.Request) (service.Caller, error) {
	caller, err := s.session(r)
	if err == nil && caller.Token.Kind == records.CIToken {
		err = xrpc.Forbidden("a token manages only its own clusters: unset BERTH_TOKEN, and use `berth login`")
	}
	return caller, err
}

func (s *server) browser(r *http.Request) (service.Caller, error) {
	if err := samesite.Check(r); err != nil {
		return service.Caller{}, xrpc.Forbidden("%v", err)
	}
	cookie, err := r.Cookie(sessionCookie)
	if err != nil {
		return service.Caller{}, unauthorized("sign in first")
	}
	caller, err := s.holder(r, cookie.Value, records.BrowserToken)
	caller.Means = types.UID(r.Header.Get(tenant.ClusterHeader))
	return caller, err
}

func (s *server) holder(r *http.Request, secret string, kinds ...records.TokenKind) (service.Caller, error) {
	token, err := s.Service.Records.Token(r.Context(), string(s.Service.Gateway().UID), secret)
	if errors.Is(err, records.ErrNoToken) || err == nil && !slices.Contains(kinds, token.Kind) {
		return service.Caller{}, unauthorized("the session or the token has expired, or was revoked: sign in again, or get a new token")
	} else if err != nil {
		return service.Caller{}, err
	}
	return service.Caller{DID: token.Account, Token: token}, s.callers.Admit(token.Account)
}
